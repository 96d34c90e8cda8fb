"""BLIP captions and their CLIP embeddings, for the methods that use them."""

from lightning_clip.captioning.job import caption, check, download

__all__ = ["caption", "check", "download"]
