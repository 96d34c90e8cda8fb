"""WebDataset shards: checking, indexing and writing them, and the small files beside them."""
