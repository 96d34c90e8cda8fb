"""From images and prompts to embeddings and captions: through the cache, on every device."""
