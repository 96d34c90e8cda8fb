"""Labels that are kept as one column for each class, with a 1 in the image's own.

Other columns may hold 0 and 1 too. So the columns are those that `task.classes` names, or else
all such columns, provided that no other reading is possible.
"""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from lightning_clip.config.run import DataConfig
from lightning_clip.data.dataset import OWN_COLUMNS, further_columns
from lightning_clip.data.labels import BLANKS, as_names
from lightning_clip.data.listing import Listing, name_rows, unreserved
from lightning_clip.data.tables import as_numbers
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError, some

EMPTY, NO, YES, OTHER = range(4)
MARKS = (
    dict.fromkeys({"", *BLANKS} - {"-1"}, EMPTY)  # some tables mean "no" by -1, and some "unsure"
    | dict.fromkeys(["false", "no"], NO)
    | dict.fromkeys(["true", "yes"], YES)
)
PREFIX = re.compile(r"^(label|class)_(?=.)", re.IGNORECASE)  # as pandas.get_dummies writes
LIKE_A_LABEL = re.compile(r"(label|class)(e?s|[ _]?(name|id))?|category|target|diagnosis|dx|y")
OWN_NAMES = {unreserved(name): name for name in OWN_COLUMNS}  # a class may be named key
LIST_THEM = "list the columns that are classes in task.classes"


def with_one_hot_labels(listing: Listing, classes: list[str], data: DataConfig) -> Listing:
    """With `label` in place of such columns, if the listing has them and no labels."""
    table = listing.table
    if "label" in table:
        return listing
    columns = _named(listing, classes, data) if classes else _evident(listing, data)
    if not columns:
        return listing
    marks = np.stack([_marks(table[column]) for column in columns], axis=1)  # [N, C]
    _check_marks(marks, list(columns), listing)
    is_marked = (marks == YES).any(axis=1)
    if (has_none := ~is_marked & (marks == NO).any(axis=1)).any():
        fault = f"{listing.source}: {name_rows(table[has_none], 3)} has no 1 in {some(columns)}"
        if not classes:
            raise UserError(
                f"{fault}, so it may be of a class without a column. Give it a 1, or "
                f"{LIST_THEM} to leave it without a label."
            )
        log.warning(f"{fault}, and so no label.")
    log.info(f"{listing.source}: the classes are the 0/1 columns {some(columns)}.")
    names = pd.array([*columns.values(), ""], dtype="str")
    labels = names[np.where(is_marked, (marks == YES).argmax(axis=1), -1)]
    return replace(listing, table=table.drop(columns=list(columns)).assign(label=labels))


def may_be_one_hot(table: pd.DataFrame, data: DataConfig) -> bool:
    """For one of several tables, whose rows may all be of one class."""
    columns = list(_marked(table, data).values())
    return len(columns) > 1 and any(YES in marks for marks in columns)


def _spare(table: pd.DataFrame, data: DataConfig) -> dict[str, str]:
    """The columns that the config has no use for, each with the class that it would stand for."""
    used = [data.unit, data.row_column, *data.prediction_columns, *data.attribute_parts.values()]
    taken = {unreserved(name).casefold() for name in used if name}
    columns = [column for column in further_columns(table) if column.casefold() not in taken]
    return {column: PREFIX.sub("", OWN_NAMES.get(column, column)) for column in columns}


def _marked(table: pd.DataFrame, data: DataConfig) -> dict[str, set[int]]:
    """Those of `_spare` that hold marks, and which ones. A few slips are allowed, to be named."""
    found, slips = {}, max(len(table) // 100, len(table) > 5)
    for column in _spare(table, data):
        if (_marks(table[column].head(20)) == OTHER).sum() <= 2:  # which rules out most at once
            counts = np.bincount(_marks(table[column]), minlength=OTHER + 1)
            if counts[OTHER] <= slips:
                found[column] = set(np.flatnonzero(counts[:OTHER]).tolist())
    return found


def _flags(table: pd.DataFrame, data: DataConfig) -> dict[str, str]:
    """Those of `_spare` that have a 1 in some rows, and not in all."""
    spare, marked = _spare(table, data), _marked(table, data)
    flags = {column: spare[column] for column, marks in marked.items() if marks > {YES}}
    return {column: name for column, name in flags.items() if PREFIX.match(column)} or flags


def _evident(listing: Listing, data: DataConfig) -> dict[str, str]:
    if len(flags := _flags(listing.table, data)) < 2:
        return {}
    for column in _spare(listing.table, data):
        if column not in flags and LIKE_A_LABEL.fullmatch(column.lower()):
            raise UserError(
                f"{listing.source}: the class may be in the column {column!r}, or in the 0/1 "
                f"columns {some(flags)}. Set data.label_column, or {LIST_THEM}."
            )
    return flags


def _named(listing: Listing, classes: list[str], data: DataConfig) -> dict[str, str]:
    """One column with a class's name is no sign of anything: smiling, for smiling or not."""
    spare = _spare(listing.table, data)
    index = as_names(list(spare.values()), classes)
    columns = {column: classes[index[name]] for column, name in spare.items() if name in index}
    if len(columns) < 2:
        if len(flags := _flags(listing.table, data)) > 1:
            log.warning(
                f"{listing.source}: the 0/1 columns {some(flags)} are not read as labels. If they "
                "should be, list them in task.classes, and give them your words in task.phrases."
            )
        return {}
    found = set(columns.values())
    if missing := [name for name in classes if name not in found]:
        raise UserError(
            f"{listing.source} has the columns {some(columns)} for its classes, and none for "
            f"{some(missing)}. Add a column of 0 and 1 for each class, or correct task.classes."
        )
    return columns


def _marks(cells: pd.Series) -> np.ndarray:
    codes, values = pd.factorize(cells.astype("str").fillna(""))
    numbers = as_numbers(pd.Series(values))
    words = [MARKS.get(value.casefold(), OTHER) for value in values]
    return np.select([numbers == 0, numbers == 1], [NO, YES], words).astype(np.int8)[codes]


def _check_marks(marks: np.ndarray, columns: list[str], listing: Listing) -> None:
    table = listing.table
    if (is_other := marks == OTHER).any():
        row, at = np.unravel_index(is_other.argmax(), marks.shape)
        raise UserError(
            f"{listing.source}: {name_rows(table.iloc[[row]])} has "
            f"{table[columns[at]].iloc[row]!r} for the class {columns[at]!r}. Write 0 or 1, "
            f"or {LIST_THEM}."
        )
    if len(rows := np.flatnonzero((marks == YES).sum(axis=1) > 1)):
        marked = [columns[at] for at in np.flatnonzero(marks[rows[0]] == YES)]
        others = f", and {len(rows) - 1:,} more rows have several" if len(rows) > 1 else ""
        raise UserError(
            f"{listing.source}: {name_rows(table.iloc[rows[:1]])} has a 1 in each of "
            f"{some(marked)}{others}. An image can have only one class: keep one 1 in each row, "
            f"or {LIST_THEM}."
        )
