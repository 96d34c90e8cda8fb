"""The coverage command: how well pretraining text covers the names of the classes."""
