"""The findings of `diagnose`. Start at `diagnosis`."""
