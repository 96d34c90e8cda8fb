"""Encoding new images while they are packed, so that a GPU need not wait for that.

It is for runs with workers. On a CPU, the model leaves no core to pack with.
"""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import partial

import numpy as np

from lightning_clip.config.run import Config
from lightning_clip.data.batches import GPU_BATCH_SIZE, suits_workers
from lightning_clip.data.dataset import Dataset
from lightning_clip.data.first_reading import FirstReading, NewImages
from lightning_clip.data.load import rows_needed, split_without_looking
from lightning_clip.embedding import hardware
from lightning_clip.embedding.images import ImageEmbeddings
from lightning_clip.embedding.ranks import Ranks
from lightning_clip.models.backbone import Backbone
from lightning_clip.utils.digests import source_lock
from lightning_clip.utils.errors import UserError


def encode_ahead(
    config: Config,
    listed: Dataset,
    splits: Collection[str],
    backbone: Backbone,
    check: Callable[[Dataset], object],
) -> None:
    """Fill the cache for the images of `splits` that no run has read. Every rank must call this.

    Nothing is done if `check` objects to the rows: the usual steps then decide, and say why.
    """
    if not _has_workers(config) or (rows := rows_needed(listed, config, splits)) is None:
        return

    def is_worth_it(count: int) -> bool:
        if count <= (config.data.batch_size or GPU_BATCH_SIZE):
            return False
        try:
            check(split_without_looking(listed, rows, config))
        except UserError:
            return False
        return True

    source, cache_dir = config.data.source, config.cache_dir
    new, chosen = NewImages(rows, source, cache_dir), np.zeros(len(rows), bool)
    with (
        Ranks(config, hardware.precision(config.trainer, backbone)) as ranks,
        source_lock(source, cache_dir) if new.packs and ranks.is_first else nullcontext(),
    ):
        if ranks.is_first and is_worth_it((is_new := new.find()).sum()):
            chosen = is_new
        images = ImageEmbeddings(config, backbone, ranks)
        stream = partial(FirstReading, new.keepers, images.cache)
        ranks.run([images.cache], new.table, chosen, images.load, "Encoding", stream=stream)
        if chosen.any():
            new.tell_packed()


def _has_workers(config: Config) -> bool:
    if config.data.num_workers is None:
        return suits_workers(hardware.device_type(config.trainer))
    return config.data.num_workers > 0
