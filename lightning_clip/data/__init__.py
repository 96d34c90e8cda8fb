"""From `data.root` to one checked table of images, and from there to their pixels.

`load` has the steps in order: a reader in `sources` lists the images, `labels` turns their names
into indices, and `splits` parts them, keeping `copies` together. Then `shards` stores their bytes,
and `datamodule` reads them back through `decoding`.
"""
