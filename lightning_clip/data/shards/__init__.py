"""WebDataset shards: checking and indexing them, reading their labels, and writing them."""
