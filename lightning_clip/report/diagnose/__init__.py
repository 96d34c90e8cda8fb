"""The output of `diagnose`."""
