"""The frozen captioner and its files."""
