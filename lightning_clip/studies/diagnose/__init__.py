"""The diagnose command: why zero-shot fails on a group."""
