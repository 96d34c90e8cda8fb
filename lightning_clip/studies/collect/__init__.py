"""The collect command: many runs as one paper's table."""
