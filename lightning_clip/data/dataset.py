"""A dataset as one checked table."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from lightning_clip.config.task import Task

OWN_COLUMNS = ("key", "label", "attribute", "split", "unit")
UNDRAWN = ""  # every row's split, where the data gives none and none is drawn yet

PATIENT, NO_ID = "_patient", "none"
PLACE = "_place"

Copies = list[list[tuple[str, str]]]
"""For each picture that occurs more than once, the key and split of each copy."""


@dataclass(frozen=True)
class Dataset:
    """One row per image, numbered from 0.

    Columns of `table`:
        key: the user's own name for the image; unique.
        label, attribute: int64 indices into the task's lists; -1 where blank.
        split: train, val or test; or `UNDRAWN`.
        unit: int64; shared by the rows of one `data.unit` or patient, and by copies of one picture.
        _path: the image file, for data that is not in shards yet.
        _shard, _start, _end, _digest: the sample's byte range in a shard, and its image's hash.
            For a file that is read where it lies, `_shard` is its path and `_end` is `WHOLE_FILE`.
        _vector: the image's row of `data.embeddings`. `_digest` is then that row's hash, or "" if
            it cannot be used, and no other location column is needed.
        _patient: for a DICOM file, what stands for its patient's id, or `NO_ID`; else "".
        _place: int64; the order in which methods get the rows. See `order.py`.
        _predicted NAME: int64; the class that a prediction column gives, -1 where blank.
        _own_label, _answered, _spare: see `more_labels.py`.
        Any other column is the user's metadata, as text. `subclass` and `subattribute` hold the
        true finer names.
    """

    table: pd.DataFrame
    task: Task  # with the classes, attributes and prompts that the data supplied
    train_counts: np.ndarray  # [C, max(M, 1)], before max_per_group
    source: str = ""  # what messages point to
    left_out: dict[str, list[str]] = field(default_factory=dict)  # a plain reason -> keys
    copies: Copies = field(default_factory=list)
    audit_bins: dict[str, list[float]] = field(
        default_factory=dict
    )  # task.bins has the attribute's

    @property
    def has_splits(self) -> bool:
        return bool((self.table["split"] != UNDRAWN).all())


def has_patients(table: pd.DataFrame) -> bool:
    """Whether some images are DICOM files, whose pixels and names may show a patient."""
    return PATIENT in table and bool((table[PATIENT].fillna("") != "").any())


def patients_of(table: pd.DataFrame) -> pd.Series:
    """Each row's patient, or "". An id that all files share is an anonymiser's."""
    patients = table.get(PATIENT, pd.Series("", table.index, dtype="str"))
    patients = patients.fillna("").replace(NO_ID, "")
    return patients if patients[patients != ""].nunique() > 1 else patients.str[:0]


def fitting_order(table: pd.DataFrame) -> np.ndarray:
    """The rows' positions by `PLACE`. Arrays that a caller gave keep their own order."""
    return np.argsort(table[PLACE].to_numpy()) if PLACE in table else np.arange(len(table))


def further_columns(table: pd.DataFrame) -> list[str]:
    """Those of a `Dataset.table` that are the user's own metadata."""
    return [name for name in table if name not in OWN_COLUMNS and not name.startswith("_")]


def copies_in(table: pd.DataFrame, pictures: pd.Series) -> Copies:
    """`pictures` has a name for each row, which copies share; "" where there is no picture."""
    found: dict[str, list[tuple[str, str]]] = {}
    rows = table[["key", "split"]].assign(picture=pictures)[pictures != ""]
    for key, split, picture in rows[rows.duplicated("picture", keep=False)].to_numpy().tolist():
        found.setdefault(picture, []).append((key, split))
    return list(found.values())


def is_parted(copies: list[tuple[str, str]]) -> bool:
    return len({split for _, split in copies}) > 1
