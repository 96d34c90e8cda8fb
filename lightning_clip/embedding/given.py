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
from lightning_clip.models.clip import ClipEncoder
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError

GIVEN = "given_embeddings"
"""In a backbone's `identity`: that it made the images' embeddings is only the user's word."""

Rows = Tensor | np.ndarray
"""The caller's embeddings [N, D] where they lie, of any type and length."""

SAMPLED = 256  # rows that tell which model made a file
MIN_WIDTH, MIN_ROWS = 256, 16
MIN_CONE = 0.4  # the length of the mean of unit rows
NEAR_TEXT, NEAR_IMAGE = 0.16, 0.2  # cosines; at a width of 512, chance gives 0 +- 0.044


def width_of(backbone: Backbone, cache_dir: Path) -> int:
    return TextEmbedder(backbone, cache_dir)(["a photo"]).shape[1]


def check_model(rows: Rows, name: object, backbone: Backbone, cache_dir: Path) -> None:
    """Refuse embeddings that another model made.

    A model puts all its images in one narrow cone, and two models' cones are at right angles.
    """
    fix = "Set model.name and model.pretrained to the model that made the embeddings."
    (photo,) = TextEmbedder(backbone, cache_dir)(["a photo"])
    if rows.shape[1] != (width := len(photo)):
        raise UserError(
            f"{name} has {rows.shape[1]} numbers in a row, and {backbone.name} gives {width}. {fix}"
        )
    sample = _as_unit_rows(rows[:: len(rows) // SAMPLED + 1])
    mean = torch.from_numpy(sample[~np.isnan(sample[:, 0])]).mean(0)
    if width < MIN_WIDTH or len(rows) < MIN_ROWS or not mean.norm() > MIN_CONE:
        return  # chance would decide, or they were centred and have no cone
    axis = mean / mean.norm()
    # The text is in the cache and settles most cases. SigLIP's texts lie far from any image.
    if axis @ photo < NEAR_TEXT and axis @ _blank_image(backbone) < NEAR_IMAGE:
        raise UserError(f"{name} is unlike anything that {backbone.name} makes of an image. {fix}")


def _blank_image(backbone: Backbone) -> Tensor:
    encoder = ClipEncoder(backbone, fast_path=False)
    with torch.no_grad():
        return encoder(encoder.preprocess(Image.new("RGB", (256, 256), "grey"))[None])[0]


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


def _as_unit_rows(rows: Rows) -> np.ndarray:
    return unit_rows(rows.cpu().double().numpy() if isinstance(rows, Tensor) else rows)


def unit_batches(rows: Rows) -> Iterator[tuple[int, Tensor]]:
    """Each batch's first row number, and its float32 unit rows."""
    for start in range(0, len(rows), BATCH_SIZE):
        batch = _as_unit_rows(rows[start : start + BATCH_SIZE])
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
