"""Figures, pages and tables of diagnose, sweep, coverage and collect."""
