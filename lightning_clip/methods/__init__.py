"""Tensors in, scores out. Each method's settings stand beside its maths.

`base` says what a method is, `registry` names the built-in ones, and `lineup` picks those of a run.
`running` calls a method and `storage` saves it. `parts` holds what several methods share.
"""
