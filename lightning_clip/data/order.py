"""One order for the same images, whichever form they come in.

Methods draw their folds and samples by position, so the order of a pool is part of its result.
Folders, rows and keys differ from form to form. A file's name and its bytes do not.
"""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from lightning_clip.config.run import DataConfig
from lightning_clip.data.dataset import PLACE, Dataset
from lightning_clip.data.decoding import IMAGE_SUFFIXES
from lightning_clip.data.splits import number_units, unit_names

ROW_OF_A_FILE = r"(?i).*\.(parquet|arrow)/\d+"  # the key of a dataset's image that has no name
SUFFIX = f"(?i)({'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})$"  # a shard's keys have none


def with_places(dataset: Dataset, listed: Dataset, data: DataConfig) -> Dataset:
    """With each row's `PLACE`, and the units numbered to match. No row moves.

    `listed` has all rows, so that no image's name depends on which splits a run needs.
    """
    table = dataset.table
    rows = pd.Index(listed.table["key"]).get_indexer(table["key"])
    names = _file_names(listed.table["key"]).iloc[rows].set_axis(table.index)
    images = names + " " + table["_digest"]
    units = unit_names(listed.table, listed.source, data).iloc[rows].set_axis(table.index)
    numbers = pd.Series(number_units(units, images), table.index)
    places = np.argsort(images.argsort(kind="stable").to_numpy())
    table = table.assign(unit=numbers.groupby(table["unit"]).transform("min"), **{PLACE: places})
    return replace(dataset, table=table)


def _file_names(keys: pd.Series) -> pd.Series:
    """Without folders and suffix. "" for a name that several have, as a dataset keeps no such."""
    names = keys.str.replace(r"(?s).*/", "", regex=True).mask(keys.str.fullmatch(ROW_OF_A_FILE), "")
    return names.str.replace(SUFFIX, "", regex=True).mask(names.duplicated(keep=False), "")
