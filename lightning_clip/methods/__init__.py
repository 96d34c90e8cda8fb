"""Tensors in, scores out: no Lightning and no I/O.

`base` says what a method is, and `prompts` gives it the task as tensors. Every other file here
holds the method that it is named after; `parts` holds their building blocks.
"""
