"""From addressed images to embeddings: fill the cache, account for every image, read it back."""

from functools import partial

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from lightning_clip.cache import Cache
from lightning_clip.config.run import Config
from lightning_clip.console import log
from lightning_clip.data.images import UnreadableImageError, decode
from lightning_clip.data.shards import addresses, read_image
from lightning_clip.errors import UserError
from lightning_clip.models.backbone import Backbone
from lightning_clip.models.clip import ClipEncoder
from lightning_clip.models.ranks import Ranks

DECODING_VERSION = 1  # of data/images.py; raise it when an image would give other pixels
NAMES_SHOWN = 20


class ImageEmbeddings:
    """The embeddings of one backbone at one precision."""

    def __init__(self, config: Config, backbone: Backbone, ranks: Ranks) -> None:
        self.config = config
        self.backbone = backbone
        self.ranks = ranks
        identity = backbone.identity | {"precision": ranks.precision, "decoding": DECODING_VERSION}
        self.cache = Cache(config.cache_dir, "embeddings", identity)

    def fill(self, table: pd.DataFrame) -> None:
        """Every rank must call this."""
        packed = table[table["_fault"] == ""]
        self.ranks.fill([self.cache], packed, partial(ClipEncoder, self.backbone), "Encoding")

    def read(self, table: pd.DataFrame) -> tuple[pd.DataFrame, Tensor, pd.DataFrame]:
        """The readable rows, their embeddings [N, D], and the rows that were skipped."""
        missing = self.cache.missing(table["_digest"].tolist())
        skipped, readable = table[missing], table[~missing].reset_index(drop=True)
        if len(skipped):
            self._report(skipped, is_fatal=readable.empty or not self.config.data.skip_unreadable)
        embeddings = self.cache.read_vectors(readable["_digest"].tolist())
        return readable, torch.from_numpy(embeddings), skipped

    def picture(self, table: pd.DataFrame, row: int) -> Image.Image:
        pixels = self.backbone.preprocessing.crop(self._decode(table.iloc[[row]]))
        return Image.fromarray(np.moveaxis(pixels.numpy(), 0, 2))

    def _report(self, skipped: pd.DataFrame, is_fatal: bool) -> None:
        # Each is tried again here: an image that merely went astray must never count as unreadable.
        reasons = [self._reason(skipped.iloc[[row]]) for row in range(len(skipped))]
        named = [f"{key!r} ({why})" for key, why in zip(skipped["key"], reasons, strict=True)]
        more = f" and {len(named) - NAMES_SHOWN:,} more" if len(named) > NAMES_SHOWN else ""
        found = (
            f"{len(named):,} of the images cannot be read: {', '.join(named[:NAMES_SHOWN])}{more}."
        )
        if is_fatal:
            raise UserError(f"{found} Replace them, or pass --data.skip_unreadable true.")
        if self.ranks.is_first:
            log.warning("%s They are skipped.", found)

    def _reason(self, row: pd.DataFrame) -> str:
        if fault := row["_fault"].iloc[0]:
            return fault
        try:
            self._decode(row)
        except UnreadableImageError as error:
            return str(error)
        raise UserError(
            f"{self.cache.folder} lacks the embedding of {row['key'].iloc[0]!r}. Run the command "
            "again. On several nodes, share cache_dir between them and set trainer.precision."
        )

    def _decode(self, row: pd.DataFrame) -> Image.Image:
        return decode(read_image(addresses(row)[0]), self.backbone.preprocessing.resolution)
