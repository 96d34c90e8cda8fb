"""Numbers computed from embeddings and predictions. No drawing.

`evaluate` makes the figures of `predict`. The other commands each have a module or a package of
their name.
"""
