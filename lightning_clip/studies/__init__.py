"""The commands that look beyond one run's scores. In a folder, start at its command.py."""
