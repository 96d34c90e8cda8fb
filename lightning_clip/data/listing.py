"""The images as a reader lists them, and the steps that readers share."""

import posixpath
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from lightning_clip.config.run import DataConfig
from lightning_clip.data.dataset import OWN_COLUMNS, PLACE
from lightning_clip.data.pixels import dicom
from lightning_clip.data.shards.index import ADDRESS_COLUMNS
from lightning_clip.data.tables import find_column, need_column
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError, some

RESERVED = {*OWN_COLUMNS, "_path", "_row", "_split", "_fault", "_vector", PLACE, *ADDRESS_COLUMNS}
FILES_PROBED = 200
FILE_COLUMNS = (
    *("file", "file_name", "filename", "file_path", "filepath", "image_path", "path"),
    *("image", "image_name", "image_id", "file name", "file path", "image name", "image path"),
)


@dataclass(frozen=True)
class Listing:
    """One row per image.

    `table` has `key`, the location columns of `Dataset`, the user's further columns, and whichever
    of `label`, `attribute` and `split` the data has. Labels are text as the user wrote it, or
    integers where the format defines them as indices. `_row` is the row in a metadata file.
    An attribute of several columns has those of `DataConfig.attribute_parts` in its place.
    """

    table: pd.DataFrame
    source: Path | str  # what messages point to
    classes: list[str] = field(default_factory=list)  # the names that the data itself declares
    attributes: list[str] = field(default_factory=list)
    bins: dict[str, list[float]] = field(default_factory=dict)  # as `Task.bins`
    phrases: dict[str, str] = field(default_factory=dict)
    class_prompts: list[str] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=dict)  # a plain reason -> keys

    @property
    def is_by_folders(self) -> bool:
        """Whether the labels are the names of folders."""
        return "_path" in self.table and "_row" not in self.table


def file_columns(data: DataConfig) -> tuple[str, ...]:
    """The names that a table's column of files may have. The first that it has counts."""
    return FILE_COLUMNS if data.file_column == "file" else (data.file_column,)


def unreserved(column: str) -> str:
    """The name under which a user's further column travels, clear of ours."""
    return f"{column.lstrip('_')}_original" if column in RESERVED else column


def with_roles(table: pd.DataFrame, data: DataConfig, source: Path | str) -> pd.DataFrame:
    """A user's columns, with those that the config names as `label`, `attribute` and `split`."""
    chosen = {}
    # DICOM headers may give these, once the files are known.
    later = [name for name in dicom.COLUMN_NAMES if not find_column(table.columns, name)]
    for role, name in data.columns.items():
        if role == "attribute" and find_column(later, name):
            continue
        if name != role:
            chosen[role] = need_column(table, name, source, f"Set data.{role}_column.")
        elif found := find_column(table.columns, name):
            chosen[role] = found
    used = [column for column in chosen.values() if column != data.unit]
    for part, name in data.attribute_parts.items():
        if not find_column(later, name):
            chosen[part] = need_column(table, name, source, "Set data.attribute_column.")
    further = table.drop(columns=used).rename(columns=unreserved)
    return further.assign(**{role: table[column] for role, column in chosen.items()})


def with_keys(table: pd.DataFrame, files: pd.Series, source: Path | str) -> pd.DataFrame:
    """Add `key` and `_row`. One file has one key, however its path was spelled."""
    if len(blank := files.index[files == ""]):
        raise UserError(f"{source}: row {blank[0]} names no file. Fill it in or delete the row.")
    keys = [posixpath.normpath(file.replace("\\", "/")) for file in files.tolist()]
    return table.assign(key=pd.array(keys, dtype="str"), _row=table.index)


def distinct_names(names: list[str]) -> tuple[list[str], dict[str, str]]:
    """ImageNet's list has "missile" twice. Such classes stay apart, and share their phrase."""
    uses = Counter(names)
    own = [name if uses[name] == 1 else f"{name} ({at})" for at, name in enumerate(names)]
    return own, {new: name for new, name in zip(own, names, strict=True) if new != name}


def splits_or(table: pd.DataFrame, fallback: pd.Series) -> pd.Series:
    """Each row's split, or where it has none, its `fallback`."""
    return table["split"].where(table["split"] != "", fallback) if "split" in table else fallback


def paths_under(folder: Path, files: pd.Series) -> pd.Series:
    """The path of each file, which is either absolute or relative to `folder`."""
    is_absolute = files.str.match(r"/|[A-Za-z]:/")
    return files.where(is_absolute, f"{folder.as_posix()}/" + files)


def is_file(path: str) -> bool:
    try:
        return Path(path).is_file()
    except OSError:  # a name too long, or a folder that may not be entered
        return False


def mostly_missing(table: pd.DataFrame) -> pd.DataFrame:
    """Some rows whose files are missing, if most of a sample are; otherwise none."""
    probed = table.sample(min(len(table), FILES_PROBED), random_state=0).sort_index()
    missing = probed.loc[[not is_file(path) for path in probed["_path"]]]
    return missing if 2 * len(missing) > len(probed) else missing.iloc[:0]


def check_images(listing: Listing, how_to_find: str) -> None:
    """A few missing files are reported with the unreadable ones; most means a wrong folder."""
    table = listing.table
    if table.empty:
        raise UserError(f"{listing.source} lists no images. Check data.root.")
    refuse_repeats(table, "_path" if "_path" in table else "key", listing.source)
    if "_path" not in table:
        return
    if len(missing := mostly_missing(table)):
        raise UserError(
            f"{listing.source}: most of the listed images are missing, such as "
            f"{name_rows(missing.head(1))}, sought at {missing['_path'].iloc[0]}. {how_to_find}"
        )


def refuse_repeats(table: pd.DataFrame, column: str, source: Path | str) -> None:
    repeated = table[table[column].duplicated(keep=False)]
    if len(repeated):
        rows = name_rows(repeated.sort_values(column, kind="stable"), limit=6)
        raise UserError(f"{source} lists an image twice: {rows}. Keep one row for each image.")


def name_rows(rows: pd.DataFrame, limit: int = 5) -> str:
    """The first few rows, each by its key and, if it came from a table, its number."""
    first = rows.head(limit)
    numbers = first["_row"].fillna(0) if "_row" in first else [0] * len(first)
    shown = ", ".join(
        f"row {int(number)} ({key!r})" if number else repr(key)
        for key, number in zip(first["key"], numbers, strict=True)
    )
    return shown if len(rows) <= limit else f"{shown} and {len(rows) - limit:,} more"


def warn_left_out(source: Path | str, left_out: dict[str, list[str]]) -> dict[str, list[str]]:
    """Warn of each reason that has keys, and return those, as text that any file can hold."""
    named = {
        reason: [key.encode(errors="backslashreplace").decode() for key in keys]
        for reason, keys in left_out.items()
        if keys
    }
    for reason, keys in named.items():
        log.warning(f"{source}: {len(keys):,} left out ({reason}): {some(keys)}.")
    return named
