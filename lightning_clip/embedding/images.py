"""From addressed images to embeddings: fill the cache, account for every image, read it back."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from lightning_clip.config.run import Config
from lightning_clip.data.batches import find_faults, skipping_note
from lightning_clip.data.dataset import Dataset
from lightning_clip.data.decoding import HOW_TO_SKIP, decode
from lightning_clip.data.predictions import refuse_blanks
from lightning_clip.data.shards.index import addresses, read_image
from lightning_clip.embedding import captions, hardware
from lightning_clip.embedding.encoded import Encoded
from lightning_clip.embedding.ranks import Ranks
from lightning_clip.embedding.texts import TextEmbedder
from lightning_clip.methods.base import UNKNOWN, Prompts
from lightning_clip.models import int8
from lightning_clip.models.backbone import Backbone
from lightning_clip.models.clip import ClipEncoder
from lightning_clip.utils.cache import Cache
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError

Read = tuple[pd.DataFrame, Tensor, pd.DataFrame]
"""The readable rows, their embeddings [N, D], and the rows that were skipped."""


def encode_dataset(
    config: Config, dataset: Dataset, backbone: Backbone, captioned: Collection[str] = ()
) -> Encoded | None:
    """Embed every row, and caption the `captioned` splits. Ranks other than 0 get None."""
    with Ranks(config, hardware.precision(config.trainer, backbone)) as ranks:
        images = ImageEmbeddings(config, backbone, ranks)
        images.fill(dataset.table)
        if not (ranks.is_first or captioned):
            return None
        data = as_encoded(config, dataset, backbone, ranks, images.read(dataset.table))
        data = replace(data, picture=partial(images.picture, data.table))
        if captioned:
            rows = _rows_to_caption(data, captioned, config.data.evaluate)
            data = replace(data, captions=captions.caption(config, data, rows, ranks))
        return data if ranks.is_first else None


def as_encoded(
    config: Config, dataset: Dataset, backbone: Backbone, ranks: Ranks, read: Read
) -> Encoded:
    table, embeddings, skipped = read
    refuse_blanks(table, config.data.evaluate, dataset.source)
    left_out = dataset.left_out | {"unreadable": skipped["key"].tolist()}
    embedder = TextEmbedder(backbone, config.cache_dir, ranks.device, dataset.task)
    return Encoded(
        table,
        embeddings,
        Prompts(dataset.task, embedder),
        dataset.train_counts,
        skipped=skipped,
        left_out={reason: keys for reason, keys in left_out.items() if keys},
        copies=dataset.copies,
        seed=config.seed,
        backbone=backbone.identity,
        precision=ranks.precision,
        audit_bins=dataset.audit_bins,
    )


def as_seen(image: bytes, backbone: Backbone) -> Image.Image:
    pixels = decode(image, backbone.preprocessing.crop)
    return Image.fromarray(np.moveaxis(pixels.numpy(), 0, 2))


def _rows_to_caption(data: Encoded, splits: Collection[str], evaluated: str) -> Tensor:
    """A pool's images without a label never vote, so they need no caption."""
    rows = data.rows(splits)
    is_scored = torch.isin(rows, data.rows([evaluated]))
    return rows[is_scored | (data.column("label", rows) != UNKNOWN)]


class ImageEmbeddings:
    """The embeddings of one backbone at one precision."""

    def __init__(self, config: Config, backbone: Backbone, ranks: Ranks) -> None:
        self.config = config
        self.backbone = backbone
        self.ranks = ranks
        identity = backbone.identity | {"precision": ranks.precision, "decoding": backbone.decoding}
        if not config.trainer.fast_path:
            identity["fast_path"] = False
        elif ranks.precision == "int8":
            identity["int8"] = int8.arithmetic()
        elif backbone.float32_layers and ranks.precision != "32-true":
            identity["float32_layers"] = backbone.float32_layers
        self.cache = Cache(config.cache_dir, "embeddings", identity)
        is_int8 = ranks.precision == "int8"
        self.load = partial(ClipEncoder, backbone, config.trainer.fast_path, is_int8)

    def fill(self, table: pd.DataFrame) -> None:
        """Every rank must call this."""
        self.ranks.fill([self.cache], table[table["_fault"] == ""], self.load, "Encoding")

    def read(self, table: pd.DataFrame) -> Read:
        missing = self.cache.missing(table["_digest"].tolist())
        skipped, readable = table[missing], table[~missing].reset_index(drop=True)
        if len(skipped):
            self._report(skipped, len(table))
        embeddings = self.cache.read_vectors(readable["_digest"].tolist())
        return readable, torch.from_numpy(embeddings), skipped

    def picture(self, table: pd.DataFrame, row: int) -> Image.Image:
        (address,) = addresses(table.iloc[[row]])
        return as_seen(read_image(address), self.backbone)

    def _report(self, skipped: pd.DataFrame, total: int) -> None:
        # Each is tried again here: an image that merely went astray must never count as unreadable.
        faults = find_faults(skipped, self.backbone.preprocessing.crop)
        if astray := [key for key in skipped["key"] if key not in faults]:
            raise UserError(
                f"{self.cache.folder} lacks the embedding of {astray[0]!r}. Run the command again. "
                "On several nodes, share cache_dir between them and set trainer.precision."
            )
        note = skipping_note(faults, total, self.config.data.skip_unreadable, HOW_TO_SKIP)
        if self.ranks.is_first:
            log.warning(note)
