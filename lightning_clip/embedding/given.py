"""Embeddings that the user made: from `data.embeddings`, or handed to a call."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from lightning_clip.config.run import Config
from lightning_clip.data.dataset import Dataset
from lightning_clip.data.decoding import UnreadableImageError, read_file
from lightning_clip.data.vectors import VECTOR, name_broken, open_vectors, read_vectors, unit_rows
from lightning_clip.embedding.encoded import BATCH_SIZE, Encoded
from lightning_clip.embedding.images import as_encoded, as_seen
from lightning_clip.embedding.ranks import Ranks
from lightning_clip.embedding.texts import TextEmbedder
from lightning_clip.models.backbone import Backbone
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError

GIVEN = "given_embeddings"
"""In a backbone's `identity`: that it made the images' embeddings is only the user's word."""

Rows = Tensor | np.ndarray
"""The caller's embeddings [N, D] where they lie, of any type and length."""


def width_of(backbone: Backbone, cache_dir: Path) -> int:
    return TextEmbedder(backbone, cache_dir)(["a photo"]).shape[1]


def check_width(path: Path, backbone: Backbone, cache_dir: Path) -> None:
    if (given := open_vectors(path).shape[1]) != (width := width_of(backbone, cache_dir)):
        raise UserError(
            f"{path} has {given} numbers in a row, and {backbone.name} gives {width}. Set "
            "model.name and model.pretrained to the model that made the embeddings."
        )


def read_dataset(
    config: Config, dataset: Dataset, backbone: Backbone, path: Path
) -> Encoded | None:
    """As `encode_dataset`, for rows of the file at `path`. Ranks other than 0 have no work."""
    if not (ranks := Ranks(config)).is_first:
        return None
    is_broken = dataset.table["_digest"] == ""
    table, skipped = dataset.table[~is_broken].reset_index(drop=True), dataset.table[is_broken]
    if len(skipped):
        fault = name_broken(skipped[VECTOR].to_numpy(), path)
        if table.empty:
            raise UserError(f"{fault} No other is left. Compute them again.")
        log.warning(f"{fault} They are skipped.")
    embeddings = np.empty((len(table), open_vectors(path).shape[1]), np.float32)
    for positions, vectors in read_vectors(path, table[VECTOR].to_numpy()):
        embeddings[positions] = vectors
    read = table, torch.from_numpy(embeddings), skipped
    data = as_encoded(config, dataset, backbone, ranks, read)
    if "_path" in table:
        data = replace(data, picture=partial(_picture, table, backbone))
    return replace(data, backbone=data.backbone | {GIVEN: True})


def _picture(table: pd.DataFrame, backbone: Backbone, row: int) -> Image.Image:
    try:
        return as_seen(read_file(Path(table["_path"].iat[row])), backbone)
    except UnreadableImageError as error:  # no file was checked, and a page can do without one
        raise OSError(str(error)) from error


def as_rows(embeddings: ArrayLike, width: int) -> Rows:
    rows = embeddings.detach() if isinstance(embeddings, Tensor) else np.asarray(embeddings)
    if rows.ndim != 2 or rows.shape[1] != width:
        raise UserError(f"The model's embeddings are [N, {width}], and these are {[*rows.shape]}.")
    return rows


def unit_batches(rows: Rows) -> Iterator[tuple[int, Tensor]]:
    """Each batch's first row number, and its float32 unit rows."""
    for start in range(0, len(rows), BATCH_SIZE):
        part = rows[start : start + BATCH_SIZE]
        batch = unit_rows(part.cpu().double().numpy() if isinstance(part, Tensor) else part)
        if len(broken := np.flatnonzero(np.isnan(batch[:, 0]))):
            raise UserError(f"Row {start + broken[0]} of the embeddings is zero, NaN or infinite.")
        yield start, torch.from_numpy(batch)


def chosen_rows(rows: Rows, chosen: Tensor) -> Tensor:
    """The `chosen` unit rows, whose numbers ascend. All rows are checked."""
    kept = torch.empty(len(chosen), rows.shape[1])
    for start, batch in unit_batches(rows):
        first, last = torch.searchsorted(chosen, torch.tensor([start, start + len(batch)]))
        kept[first:last] = batch[chosen[first:last] - start]
    return kept
