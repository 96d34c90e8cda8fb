"""The sweep command: a grid over one method's settings."""
