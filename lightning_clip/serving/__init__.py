"""A fitted method after its run: saving it, loading it and applying it to new images."""
