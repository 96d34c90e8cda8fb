"""The output of `sweep`."""
