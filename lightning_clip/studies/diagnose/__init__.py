"""The diagnose command: where a method fails, why, and what to do."""
