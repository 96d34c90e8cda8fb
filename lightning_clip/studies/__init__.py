"""The commands that look beyond one run's scores. Each folder starts at its command.py."""
