"""From folders, tables and shards to one table of images, and from there to batches."""
