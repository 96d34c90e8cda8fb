"""Image files that one table lists with their labels, or that several tables list in parts."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path

import pandas as pd

from lightning_clip.config.run import DataConfig
from lightning_clip.data.labels import is_storage
from lightning_clip.data.listing import (
    Listing,
    check_images,
    file_columns,
    is_file,
    mostly_missing,
    name_rows,
    paths_under,
    splits_or,
    with_keys,
    with_roles,
)
from lightning_clip.data.locations import SPLIT_NAMES, shards_in, split_in_name, suffix_of
from lightning_clip.data.one_hot import may_be_one_hot
from lightning_clip.data.sources.class_folders import named_by_folders
from lightning_clip.data.sources.root import Contents, Root, contents_of, is_metadata, warn_unread
from lightning_clip.data.tables import (
    PARQUET,
    TABLE_SUFFIXES,
    find_column,
    first_column,
    is_frame,
    key_column,
    may_hold_bytes,
    mentions_column,
    read_table,
    table_name,
)
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError, some

SUBMISSION = re.compile("sample_?submission", re.IGNORECASE)  # Kaggle's, whose labels are made up

Parts = dict[str, pd.DataFrame]
"""The rows of each table, by the table's path from the root."""


def lists_files(path: Path, data: DataConfig) -> bool:
    """Whether it is a table, and not one that holds the images themselves, as Parquet may."""
    suffix = suffix_of(path.name)
    if suffix not in TABLE_SUFFIXES or not is_file(str(path)):
        return False
    return suffix not in PARQUET or bool(data.embeddings) or not may_hold_bytes(path)


def read_files(path: Path, data: DataConfig) -> pd.DataFrame:
    """`key` and `_path` of the images that a table lists, whatever else it says."""
    rows, source = read_table(path, *file_columns(data)), table_name(path)
    rows = with_keys(rows[[]], rows[key_column(rows, file_columns(data), source)], source)
    rows = _with_paths(rows, Path.cwd() if is_frame(path) else path.parent)
    if not is_frame(path):
        rows = _found_by_name(rows, path.parent, lambda: contents_of(path.parent), source)
    check_images(Listing(rows, source), "Write the paths in full.")
    return rows.drop(columns="_row")


def read_main_table(root: Root) -> Listing | None:
    """Unless the table describes the folder's shards, or should have been an official one."""
    folder, data, table = root.folder, root.data, root.main_table
    if table is None or (root.is_published and not mentions_column(table, data.file_column)):
        return None
    # Shards may be the archive that the images came in.
    has_shards = not (data.embeddings or root.is_working_folder) and bool(shards_in(folder))
    if has_shards and not mentions_column(table, *file_columns(data)):
        return None
    rows, column = _read_rows(table, data)
    source = table_name(table)
    if column is None:
        return Listing(rows, source)
    rows = _with_paths(rows, folder)
    if not (has_shards or root.is_working_folder):
        with suppress(UserError) if data.embeddings else nullcontext():  # files are only shown
            rows = _found_by_name(rows, folder, lambda: root.contents, source)
    if column.lower() == "file_name" != data.file_column:  # Hugging Face's image folder
        rows = _with_named_splits(rows, _folder_splits(rows["key"]))
    if len(mostly_missing(rows)):
        return None if has_shards else Listing(rows, source)
    # Absolute paths need no root, and what lies around their table may be a whole disk.
    is_rootless = data.root in (None, str(table)) and rows["_path"].equals(rows["key"])
    if folder == folder.parent or is_rootless or is_frame(table):
        return Listing(rows, source)
    if not root.given_table:  # or the user has chosen
        warn_unread(folder, root.contents.tables, [table])
    return Listing(rows, table, left_out=unlisted(rows, root.contents))


def read_other_tables(root: Root) -> Listing | None:
    """Such as labels.csv, or a metadata.csv in each split. Class folders outrank the former."""
    if root.main_table or root.is_published:
        return None
    data, tables = root.data, root.contents.tables
    near = [name for name in tables if name.count("/") < 2 or is_metadata(name)]
    near = [name for name in near if not SUBMISSION.search(name)]
    near = [name for name in near if mentions_column(root.folder / name, *file_columns(data))]
    labelled = [name for name in near if mentions_column(root.folder / name, data.label_column)]
    parts = _read_parts(root, labelled)
    if near and not parts and data.label_column == "label" and not _folder_classes(root):
        found = _read_parts(root, near)
        fit = {Path(n).name for n in found if is_metadata(n) or may_be_one_hot(found[n], data)}
        parts = {name: part for name, part in found.items() if Path(name).name in fit}
    if named_metadata := {name: part for name, part in parts.items() if is_metadata(name)}:
        return _joined(named_metadata, root)
    return _joined(parts, root) if parts and not _yield_to_folders(parts, root) else None


def _read_parts(root: Root, names: list[str]) -> Parts:
    found = {name: _read_part(root, name) for name in names}
    return {name: part for name, part in found.items() if part is not None}


def _read_part(root: Root, name: str) -> pd.DataFrame | None:
    """The rows of a table somewhere in the root, if it lists files that are there.

    Its paths may start beside it, in the root, or as for train.csv in a folder of its name.
    `_split` is the split that its name or a file's folder tells.
    """
    folder = root.folder
    rows, _ = _read_rows(folder / name, root.data)
    for start in (posixpath.dirname(name), "", posixpath.splitext(name)[0]):
        keys = [posixpath.normpath(posixpath.join(start, key)) for key in rows["key"].tolist()]
        part = _with_paths(rows.assign(key=pd.array(keys, dtype="str")), folder)
        if len(part) and not len(mostly_missing(part)):
            break
    else:
        part = _with_paths(rows, folder)
        with suppress(UserError) if _folder_classes(root) else nullcontext():
            part = _found_by_name(part, folder, lambda: root.contents, folder / name)
    if part.empty or len(mostly_missing(part)):
        return None
    files = part["_path"].str.removeprefix(f"{folder.as_posix()}/")
    return part.assign(_split=SPLIT_NAMES.get(split_in_name(name)) or _folder_splits(files))


def _folder_classes(root: Root) -> set[str]:
    """The classes that the images' folders name, if they do."""
    named = named_by_folders(pd.Series(root.contents.all_images(), dtype="str"))
    classes = set() if named is None else set(named["label"]) - {""}
    are_places = all(is_storage(name) or split_in_name(name) for name in classes)
    return set() if len(classes) < 2 or are_places else classes


def _yield_to_folders(parts: Parts, root: Root) -> bool:
    """Whether the images lie in class folders. The tables must then agree with those."""
    keys = pd.Series(root.contents.all_images(), dtype="str")
    named, options = named_by_folders(keys), root.data.model_dump(exclude_defaults=True)
    if named is None or any(option.endswith("_column") for option in options):
        return False
    if not (classes := _folder_classes(root)):
        return False
    paths = paths_under(root.folder, keys)
    for name, part in parts.items():
        both = part[["_path", "label"]].merge(named[["label"]].assign(_path=paths), on="_path")
        pairs = both[both["label_x"] != ""].drop(columns="_path").drop_duplicates()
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
    for name in contents.tables:
        if Path(name).name in {Path(n).name for n in parts} and not (folder / name).stat().st_size:
            raise UserError(f"{folder / name} is empty. Copy it again, or remove it.")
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
    return Listing(rows, source, left_out=unlisted(rows, contents))


def _read_rows(path: Path, data: DataConfig) -> tuple[pd.DataFrame, str | None]:
    """With their roles and keys, and the column of files.

    Beside embeddings there need be none. The key is then the column `key`, or the row's number.
    """
    names, source = file_columns(data), table_name(path)
    rows = read_table(path, *names, *(data.columns.values() if data.embeddings else ()))
    if data.embeddings and data.file_column == "file" and not first_column(rows.columns, names):
        column, own = None, find_column(rows.columns, "key")
        keys = rows.pop(own) if own else pd.Series(range(len(rows)), rows.index).astype("str")
    else:
        keys = rows.pop(column := key_column(rows, names, source))
    return with_keys(with_roles(rows, data, source), keys, source), column


def _found_by_name(
    rows: pd.DataFrame, folder: Path, contents: Callable[[], Contents], source: Path | str
) -> pd.DataFrame:
    """Mend `_path` where a table, as Kaggle's do, leaves out the images' folder or suffix."""
    if rows["key"].str.contains("/", regex=False).any() or not len(mostly_missing(rows)):
        return rows
    wanted, found = set(rows["key"]), defaultdict(list)
    for image in contents().all_images():
        name = posixpath.basename(image)
        for spelling in wanted.intersection([name, posixpath.splitext(name)[0]]):
            found[spelling].append(image)
    if several := next((key for key, images in found.items() if len(images) > 1), None):
        raise UserError(
            f"{source}: {name_rows(rows[rows['key'] == several], 1)} may be any of "
            f"{some(found[several])}. Give the folder that is meant as data.root, and the table "
            "as data.metadata."
        )
    files = rows["key"].map({key: images[0] for key, images in found.items()}).astype("str")
    return rows.assign(_path=paths_under(folder, files).fillna(rows["_path"]))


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


def unlisted(rows: pd.DataFrame, contents: Contents) -> dict[str, list[str]]:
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
