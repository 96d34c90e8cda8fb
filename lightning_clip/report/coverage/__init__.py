"""The output of `coverage`."""
