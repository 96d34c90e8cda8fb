"""Image files that one table lists with their labels, or that several tables list in parts."""

import os
import posixpath
import unicodedata
from contextlib import suppress
from pathlib import Path

import pandas as pd

from lightning_clip.config.run import DataConfig
from lightning_clip.data.labels import is_storage
from lightning_clip.data.listing import (
    Listing,
    file_columns,
    is_file,
    mostly_missing,
    paths_under,
    splits_or,
    with_keys,
    with_roles,
)
from lightning_clip.data.locations import SPLIT_NAMES, shards_in, split_in_name
from lightning_clip.data.sources.class_folders import named_by_folders
from lightning_clip.data.sources.root import Contents, Root, is_metadata, warn_unread
from lightning_clip.data.tables import key_column, mentions_column, read_table
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError, some

Parts = dict[str, pd.DataFrame]
"""The rows of each table, by the table's path from the root."""


def read_main_table(root: Root) -> Listing | None:
    """Unless the table describes the folder's shards, or should have been an official one."""
    folder, data, table = root.folder, root.data, root.main_table
    if table is None or (root.is_published and not mentions_column(table, data.file_column)):
        return None
    has_shards = bool(shards_in(folder))  # they may be the archive that the images came in
    if has_shards and not mentions_column(table, *file_columns(data)):
        return None
    rows, column = _read_rows(table, data)
    rows = _with_paths(rows, folder)
    if column.lower() == "file_name" != data.file_column:  # Hugging Face's image folder
        rows = _with_named_splits(rows, _folder_splits(rows["key"]))
    if len(mostly_missing(rows)):
        return None if has_shards else Listing(rows, table)
    # Absolute paths need no root, and what lies around their table may be a whole disk.
    if folder == folder.parent or (not data.root and rows["_path"].equals(rows["key"])):
        return Listing(rows, table)
    if not data.metadata:  # or the user has chosen
        warn_unread(folder, root.contents.tables, [table])
    return Listing(rows, table, left_out=_unlisted(rows, root.contents))


def read_other_tables(root: Root) -> Listing | None:
    """Such as labels.csv, or a metadata.csv in each split. Class folders outrank the former."""
    if root.main_table or root.is_published:
        return None
    found = {name: _read_part(root.folder, name, root.data) for name in root.contents.tables}
    parts = {name: part for name, part in found.items() if part is not None}
    if named_metadata := {name: part for name, part in parts.items() if is_metadata(name)}:
        return _joined(named_metadata, root)
    return _joined(parts, root) if parts and not _yield_to_folders(parts, root) else None


def _read_part(folder: Path, name: str, data: DataConfig) -> pd.DataFrame | None:
    """The rows of a table somewhere in `folder`, if it labels files that are there.

    Its paths may start beside it, in `folder`, or as for train.csv in a folder of its name.
    `_split` is the split that its name or a file's folder tells.
    """
    path, is_near = folder / name, name.count("/") < 2 or is_metadata(name)
    needed = file_columns(data), [data.label_column]
    if not (is_near and all(mentions_column(path, *names) for names in needed)):
        return None
    rows, _ = _read_rows(path, data)
    for start in (posixpath.dirname(name), "", posixpath.splitext(name)[0]):
        keys = [posixpath.normpath(posixpath.join(start, key)) for key in rows["key"].tolist()]
        part = _with_paths(rows.assign(key=pd.array(keys, dtype="str")), folder)
        if len(part) and not len(mostly_missing(part)):
            return part.assign(_split=split_in_name(name) or _folder_splits(part["key"]))
    return None


def _yield_to_folders(parts: Parts, root: Root) -> bool:
    """Whether the images lie in class folders. The tables must then agree with those."""
    keys = pd.Series(root.contents.all_images(), dtype="str")
    named, options = named_by_folders(keys), root.data.model_dump(exclude_defaults=True)
    if named is None or any(option.endswith("_column") for option in options):
        return False
    classes = set(named["label"]) - {""}
    if len(classes) < 2 or all(map(is_storage, classes)):
        return False
    for name, part in parts.items():
        both = part[["key", "label"]].merge(named[["label"]].assign(key=keys), on="key")
        pairs = both[both["label_x"] != ""].drop(columns="key").drop_duplicates()
        if not (pairs["label_x"].is_unique and pairs["label_y"].is_unique):
            raise UserError(
                f"{root.folder / name} and the folders {some(sorted(classes))} give different "
                "classes. Set data.metadata to that table, or move it away to go by the folders."
            )
    return True


def _joined(parts: Parts, root: Root) -> Listing:
    """Tables that each list some of the images, such as one for each split."""
    folder, contents = root.folder, root.contents
    owners = pd.concat(
        part[["_path"]].drop_duplicates().assign(table=n) for n, part in parts.items()
    )
    if len(rivals := owners["table"][owners["_path"].duplicated(keep=False)].unique()):
        raise UserError(
            f"{folder}: {some(rivals)} list the same images. Set data.metadata to one of them."
        )
    # Beside train.csv may lie a sample_submission.csv, whose labels are made up.
    odd = [name for name in parts if not (split_in_name(name) or is_metadata(name))]
    if odd and len({Path(name).name for name in parts}) > 1:
        raise UserError(
            f"{folder}: {some(parts)} each list some images. Set data.metadata to one of them, "
            "or name each after its split, as in train.csv and test.csv."
        )
    rows = pd.concat(parts.values(), ignore_index=True).fillna("")
    rows = _with_named_splits(rows.drop(columns="_split"), rows["_split"])
    log.info(f"{folder}: the labels are read from {some(parts)}.")
    warn_unread(folder, contents.tables, [folder / name for name in parts])
    source = folder / next(iter(parts)) if len(parts) == 1 else folder
    return Listing(rows, source, left_out=_unlisted(rows, contents))


def _read_rows(path: Path, data: DataConfig) -> tuple[pd.DataFrame, str]:
    """With their roles and keys, and the column that the keys came from."""
    rows = read_table(path, *file_columns(data))
    column = key_column(rows, file_columns(data), path)
    return with_keys(with_roles(rows.drop(columns=column), data, path), rows[column], path), column


def _with_paths(rows: pd.DataFrame, folder: Path) -> pd.DataFrame:
    names = rows["key"].map(lambda key: key if key.isascii() else _as_on_disk(folder, key))
    return rows.assign(_path=paths_under(folder, names.astype("str")))


def _as_on_disk(folder: Path, name: str) -> str:
    """Unicode spells an accent in two ways. macOS takes either, and Linux only the file's own."""
    spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    return next((spelling for spelling in spellings if is_file(str(folder / spelling))), name)


def _folder_splits(keys: pd.Series) -> pd.Series:
    named = keys.str.lower().str.extract(rf"^(?:[^/]+/)*?({'|'.join(SPLIT_NAMES)})/")
    return named[0].map(SPLIT_NAMES).fillna("").astype("str")


def _with_named_splits(rows: pd.DataFrame, named: pd.Series) -> pd.DataFrame:
    """Fill in the splits that paths tell. A train folder alone is no split, so one is drawn."""
    return rows if set(named) <= {"", "train"} else rows.assign(split=splits_or(rows, named))


def _unlisted(rows: pd.DataFrame, contents: Contents) -> dict[str, list[str]]:
    """The folder's pictures that no row names, under whatever path."""
    names = pd.Series(sorted(contents.images + contents.unsupported), dtype=object)
    paths, listed = f"{contents.folder.as_posix()}/" + names, set(rows["_path"])
    is_unlisted = ~paths.isin(listed)
    if is_unlisted.any() and (elsewhere := listed.difference(paths)):
        files = set(map(_inode, elsewhere))
        is_unlisted[is_unlisted] = [_inode(path) not in files for path in paths[is_unlisted]]
    return {"not in the table": names[is_unlisted].tolist()}


def _inode(path: str) -> object:
    with suppress(OSError, ValueError):
        status = os.stat(path)  # noqa: PTH116
        return status.st_dev, status.st_ino
    return path
