"""Class labels from `data.more_labels`: small tables that add to the data's own, or correct them.

They never move a labelled image. A split is drawn, and a sample taken, by the data's own labels.
"""

import posixpath
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_clip.config.run import DataConfig
from lightning_clip.data.labels import label_indices
from lightning_clip.data.listing import Listing, file_columns, name_rows
from lightning_clip.data.locations import natural_order
from lightning_clip.data.sources.root import tables_in
from lightning_clip.data.tables import find_column, first_column, need_column, read_table
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError

# Columns of `Dataset.table`.
OWN_LABEL = "_own_label"  # int64: the label before `data.more_labels`
ANSWERED = "_answered"  # bool: someone filled in its cell, if only with a question mark
SPARE = "_spare"  # bool: in a drawn test split only because nothing in its unit has a label


def as_key_cell(key: str) -> str:
    """A key that spreadsheets leave alone. They would change 007, 3-4 and =a.jpg."""
    return key if key.startswith("/") else f"./{key}"


def with_more_labels(table: pd.DataFrame, classes: list[str], data: DataConfig) -> pd.DataFrame:
    """For a table of class indices. A later file overrules an earlier one."""
    if not data.more_labels:
        return table
    if not classes:
        raise UserError("data.more_labels needs the names of the classes. Set task.classes.")
    own = table["label"].to_numpy()
    labels, answered = own.copy(), np.zeros(len(table), dtype=bool)
    for path in label_files(data.more_labels):
        answers = _read_answers(path, data)
        rows = _rows_of(answers, table["key"])
        given, _ = label_indices(answers, "label", classes)
        _refuse_contradictions(answers, rows, given)
        labels[rows[given >= 0]] = given[given >= 0]
        answered[rows] = True
    _describe(own, labels)
    return table.assign(label=labels, **{OWN_LABEL: own, ANSWERED: answered})


def with_own_labels(table: pd.DataFrame) -> pd.DataFrame:
    """Undoes `with_more_labels`."""
    return table.assign(label=table[OWN_LABEL]) if OWN_LABEL in table else table


def warn_if_scored(table: pd.DataFrame, split: str) -> None:
    is_changed = table["label"] != with_own_labels(table)["label"]
    if len(rows := table[is_changed & (table["split"] == split)]):
        log.warning(
            f"data.more_labels changes the labels of scored images, {name_rows(rows, 3)}, so the "
            "figures cannot be compared with earlier ones."
        )


def flagged(table: pd.DataFrame, column: str) -> np.ndarray:
    """[N]: `ANSWERED` or `SPARE`, which a table has only where they can be true."""
    return table[column].to_numpy() if column in table else np.zeros(len(table), dtype=bool)


def label_files(locations: Sequence[Path]) -> Iterator[Path]:
    """A folder stands for its tables, in the order of their names."""
    for path in locations:
        if path.is_dir():
            yield from (path / name for name in sorted(tables_in(path), key=natural_order))
        elif path.is_file():
            yield path
        else:
            raise UserError(f"{path}: no such file or folder. Correct data.more_labels.")


def has_answers(path: Path, data: DataConfig) -> bool:
    return not _read_answers(path, data).table.empty


def _read_answers(path: Path, data: DataConfig) -> Listing:
    """The rows whose label is filled in."""
    names = ("key", *file_columns(data))
    cells = read_table(path, *names)
    fix = "A table in data.more_labels has the columns key and label."
    keys = first_column(cells.columns, names) or "key"
    labels = find_column(cells.columns, data.label_column) or "label"
    keys, labels = (cells[need_column(cells, name, path, fix)] for name in (keys, labels))
    labels = labels.str.replace(r"^'([-=+@])", r"\1", regex=True)  # as copied from our own cells
    answers = pd.DataFrame({"key": keys, "label": labels, "_row": cells.index})
    return Listing(answers[answers["label"] != ""], path)


def _rows_of(answers: Listing, keys: pd.Series) -> np.ndarray:
    """The row of each answer among the data's `keys`."""
    cells = answers.table["key"]
    rows = pd.Index(keys).get_indexer(cells.str.removeprefix("./"))
    if (rows < 0).any():
        plain = keys.map(_plain_key).drop_duplicates(keep=False)
        loosely = np.append(plain.index, -1)[pd.Index(plain).get_indexer(cells.map(_plain_key))]
        rows = np.where(rows < 0, loosely, rows)
    if (rows < 0).any():
        raise UserError(
            f"{answers.source}: the data has no image for {name_rows(answers.table[rows < 0], 3)}. "
            f"Write each key as in {as_key_cell(keys.iloc[0])!r}, or delete the row."
        )
    return rows


def _plain_key(key: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", key).replace("\\", "/").strip())


def _refuse_contradictions(answers: Listing, rows: np.ndarray, given: np.ndarray) -> None:
    labels = answers.table.assign(image=rows, label=given)[given >= 0]
    differing = labels[labels.groupby("image")["label"].transform("nunique") > 1]
    if len(differing):
        raise UserError(
            f"{answers.source} gives one image different labels: "
            f"{name_rows(differing.sort_values('image', kind='stable'), 4)}. Keep one row for it."
        )


def _describe(own: np.ndarray, labels: np.ndarray) -> None:
    changed = labels != own
    added, corrected = (changed & (own < 0)).sum(), (changed & (own >= 0)).sum()
    if not changed.any():
        log.warning("data.more_labels changes no label. Fill in the column label, and save.")
        return
    log.info(f"data.more_labels: {added:,} labels added, {corrected:,} corrected.")
