"""The command line: its flags, its commands and its error lines."""
