"""What describes a known dataset, and what their readers share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_clip.data.labels import plain_name
from lightning_clip.data.listing import Listing
from lightning_clip.data.tables import mentions_column, need_column
from lightning_clip.utils.errors import UserError, some

SPLIT_CODES = {"0": "train", "1": "val", "2": "test"}
BINARY = {"0": 0, "1": 1, "": -1}
RESTORE = "Restore the dataset's own file."


@dataclass(frozen=True)
class KnownDataset:
    title: str
    layout: str  # what a folder must hold, in words
    how_to_get: str
    markers: tuple[str, ...]  # paths from the dataset's folder, of which one must exist
    read: Callable[[Path, Path], Listing]  # takes the marker found, and the table to read
    marker_columns: tuple[str, ...] = ()  # tell this dataset's metadata.csv from any other
    columns: Mapping[str, str] = field(default_factory=dict)  # its names for file, label, ...
    url: str | None = None
    second_urls: Mapping[str, str] = field(default_factory=dict)  # to try when a URL fails
    is_recognised: bool = True  # by its markers alone, without data.dataset
    counts: Mapping[str, list[int]] = field(default_factory=dict)  # by group, or one total

    def has_own_form(self, table: Path) -> bool:
        return all(mentions_column(table, name) for name in self.marker_columns)

    def locate(self, folder: Path, nested: bool) -> Path | None:
        """The marker in `folder`, or if `nested` in the folder that an archive unpacks to."""
        for pattern in [*self.markers, *(f"*/{marker}" for marker in self.markers if nested)]:
            found = [path for path in sorted(folder.glob(pattern)) if self.has_own_form(path)]
            if len(found) > 1:
                raise UserError(f"{folder} holds {self.title} twice: {some(found)}. Name one.")
            if found:
                return found[0]
        return None

    def difference(self, listing: Listing) -> str | None:
        """The first split whose counts are not the official ones, in words."""
        table = listing.table
        for split, official in self.counts.items():
            rows = table[(table["split"] == split) & (table["label"] >= 0)]
            groups = rows["label"].to_numpy()
            if listing.attributes:
                groups = groups * len(listing.attributes) + rows["attribute"].clip(0).to_numpy()
            by_group = np.bincount(groups, minlength=len(official)).tolist()
            found = by_group if len(official) > 1 else [len(rows)]
            if found != official:
                return f"{split} has {_listed(found)} images in place of {_listed(official)}"
        return None


def _listed(counts: list[int]) -> str:
    return "/".join(map(str, counts))


def columns_of(table: pd.DataFrame, path: Path, *names: str) -> list[pd.Series]:
    return [table[need_column(table, name, path, RESTORE)] for name in names]


def meanings_of(column: pd.Series, codes: Mapping[str, Any], path: Path) -> pd.Series:
    """What each of a column's codes stands for."""
    meanings = {value: codes.get(plain_name(value)) for value in column.unique()}
    if unknown := [value for value, meaning in meanings.items() if meaning is None]:
        row = column.index[column == unknown[0]][0]
        raise UserError(
            f"{path}: row {row} has {unknown[0]!r} as its {column.name}. "
            f"Write one of {some([code for code in codes if code])}."
        )
    return column.map(meanings)


def read_large(path: Path, **options: Any) -> pd.DataFrame:
    """A table that programs wrote and that is too large to read whole as text."""
    try:
        return pd.read_csv(path, na_filter=False, **options)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else " ".join(str(error).split())
        raise UserError(f"{path} cannot be read: {cause}. {RESTORE}") from error
