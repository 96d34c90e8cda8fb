"""Tensors in, scores out. Each method's settings stand beside its maths.

`base` says what a method is, `registry` names the built-in ones, and `storage` saves a fitted one.
`parts` holds the building blocks that several methods share.
"""
