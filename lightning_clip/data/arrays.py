"""Labels that a Python caller holds, as the same table that files would give."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from lightning_clip.config.data import DataConfig
from lightning_clip.config.task import Task
from lightning_clip.data.dataset import Dataset
from lightning_clip.data.listing import Listing
from lightning_clip.data.load import as_dataset, index_listing
from lightning_clip.errors import UserError


def dataset_of(count: int, columns: Mapping[str, ArrayLike | None], task: Task) -> Dataset:
    """`columns` has label, attribute, split and unit: each None, or one value for each row."""
    table = pd.DataFrame({"key": [f"row {row}" for row in range(count)], "split": "train"})
    for name, values in columns.items():
        if values is None:
            continue
        if np.shape(values) != (count,):
            raise UserError(
                f"There are {count:,} embeddings, and {name}s of shape {np.shape(values)}."
            )
        table["group" if name == "unit" else name] = _as_text(values)
    if (table["split"] == "").all():
        table["split"] = "train"
    data = DataConfig(unit="group" if "group" in table else None)
    return as_dataset(index_listing(Listing(table, "The arguments"), task, data), task)


def _as_text(values: ArrayLike) -> pd.Series:
    series = pd.Series(values.tolist() if hasattr(values, "tolist") else values, dtype=object)
    return series.mask(series.isna(), "").astype("str")
