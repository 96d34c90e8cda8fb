"""A dataset as one table, whatever layout it came in."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from lightning_clip.config.task import Task


@dataclass(frozen=True)
class Dataset:
    """One row per image, numbered from 0.

    Columns of `table`:
        key: the user's own name for the image; unique.
        label, attribute: int64 indices into the task's lists; -1 where blank.
        split: train, val or test.
        unit: int64; rows of one `data.unit` share it, and otherwise each row has its own.
        _path: the image file, for data that is not in shards yet.
        _shard, _start, _end, _digest: the sample's byte range in a shard, and its image's hash.
        Any other column is the user's metadata, as text. `subclass` and `subattribute` hold the
        true finer names.
    """

    table: pd.DataFrame
    task: Task  # with the classes, attributes and prompts that the data supplied
    train_counts: np.ndarray  # [C, max(M, 1)], before max_per_group
