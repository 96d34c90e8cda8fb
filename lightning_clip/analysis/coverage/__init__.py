"""How well pretraining text covers the names of the classes and of their subclasses."""
