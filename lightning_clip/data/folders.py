"""Image files in a folder, labelled by a table or by the folders that they lie in."""

import os
import posixpath
import unicodedata
from contextlib import suppress
from pathlib import Path

import pandas as pd

from lightning_clip.config.data import DataConfig
from lightning_clip.data.contents import UNSUPPORTED, Contents
from lightning_clip.data.listing import Listing, file_columns, under, with_keys, with_roles
from lightning_clip.data.locations import SPLIT_NAMES, split_in_name
from lightning_clip.data.tables import key_column, read_table

FILES_PROBED = 200


def read_with_table(folder: Path, path: Path, data: DataConfig) -> pd.DataFrame:
    """The rows of the one table of a folder."""
    rows, column = _rows(path, data)
    rows = _located(rows, folder)
    is_hugging_faces = column.lower() == "file_name" != data.file_column
    return with_named_splits(rows, _folder_splits(rows["key"])) if is_hugging_faces else rows


def read_part(folder: Path, name: str, data: DataConfig) -> pd.DataFrame | None:
    """The rows of a table somewhere in `folder`, if it lists files that are there.

    Its paths may start beside it, in `folder`, or as for train.csv in a folder of its name.
    `_split` is the split that its name or a file's folder tells.
    """
    rows, _ = _rows(folder / name, data)
    for start in (posixpath.dirname(name), "", posixpath.splitext(name)[0]):
        keys = rows["key"].map(lambda key: posixpath.normpath(posixpath.join(start, key)))  # noqa: B023
        part = _located(rows.assign(key=keys.astype("str")), folder)
        if len(part) and not len(mostly_missing(part)):
            return part.assign(_split=split_in_name(name) or _folder_splits(part["key"]))
    return None


def with_named_splits(rows: pd.DataFrame, named: pd.Series) -> pd.DataFrame:
    """Fill in the splits that paths tell. A train folder alone is no split, so one is drawn."""
    if set(named) <= {"", "train"}:
        return rows
    return rows.assign(
        split=rows["split"].mask(rows["split"] == "", named) if "split" in rows else named
    )


def unlisted(rows: pd.DataFrame, contents: Contents) -> dict[str, list[str]]:
    """The folder's pictures that no row names, under whatever path."""
    names = pd.Series(sorted(contents.images + contents.unsupported), dtype=object)
    paths, listed = f"{contents.folder.as_posix()}/" + names, set(rows["_path"])
    is_unlisted = ~paths.isin(listed)
    if is_unlisted.any() and (elsewhere := listed.difference(paths)):
        files = set(map(_identity, elsewhere))
        is_unlisted[is_unlisted] = [_identity(path) not in files for path in paths[is_unlisted]]
    return {"not in the table": names[is_unlisted].tolist()}


def read_class_folders(contents: Contents, data: DataConfig) -> Listing | None:
    """<split>/<class>/... or <class>/..., if that is how the images lie."""
    folder, keys = contents.folder, pd.Series(contents.all_images(), dtype="str")
    first, second = _folder_name(keys, depth=0), _folder_name(keys, depth=1)
    in_split = first.str.lower().isin(SPLIT_NAMES)
    # Beside bus/ and car/, a train/ without class folders is a class.
    is_vehicle = first[in_split].str.lower().eq("train").all() and second[in_split].eq("").all()
    is_several = first[first != ""].nunique() > 1
    if in_split.any() and not (is_vehicle and is_several):
        found, placed = pd.DataFrame({"label": second, "split": first}), in_split
    elif is_several:
        found, placed = pd.DataFrame({"label": first}), first != ""
    else:
        return None
    left_out = {
        UNSUPPORTED: contents.unsupported,
        "not in a split's or class's folder": keys[~placed].tolist(),
    }
    table = with_roles(found, data, folder).assign(key=keys, _path=under(folder, keys))
    return Listing(table[placed], folder, left_out=left_out)


def mostly_missing(table: pd.DataFrame) -> pd.DataFrame:
    """Some rows whose files are missing, if most of a sample are; otherwise none."""
    probed = table.sample(min(len(table), FILES_PROBED), random_state=0).sort_index()
    missing = probed.loc[[not is_file(path) for path in probed["_path"]]]
    return missing if 2 * len(missing) > len(probed) else missing.iloc[:0]


def is_file(path: str) -> bool:
    try:
        return Path(path).is_file()
    except OSError:  # a name too long, or a folder that may not be entered
        return False


def _rows(path: Path, data: DataConfig) -> tuple[pd.DataFrame, str]:
    """With their roles and keys, and the column that the keys came from."""
    rows = read_table(path, *file_columns(data))
    column = key_column(rows, file_columns(data), path)
    return with_keys(with_roles(rows.drop(columns=column), data, path), rows[column], path), column


def _located(rows: pd.DataFrame, folder: Path) -> pd.DataFrame:
    names = rows["key"].map(lambda key: key if key.isascii() else _as_on_disk(folder, key))
    return rows.assign(_path=under(folder, names.astype("str")))


def _folder_splits(keys: pd.Series) -> pd.Series:
    named = keys.str.lower().str.extract(rf"^(?:[^/]+/)*?({'|'.join(SPLIT_NAMES)})/")
    return named[0].map(SPLIT_NAMES).fillna("").astype("str")


def _identity(path: str) -> object:
    with suppress(OSError, ValueError):
        status = os.stat(path)  # noqa: PTH116
        return status.st_dev, status.st_ino
    return path


def _as_on_disk(folder: Path, name: str) -> str:
    """Unicode spells an accent in two ways. macOS takes either, and Linux only the file's own."""
    spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    return next((spelling for spelling in spellings if is_file(str(folder / spelling))), name)


def _folder_name(keys: pd.Series, depth: int) -> pd.Series:
    return keys.str.extract(rf"^(?:[^/]+/){{{depth}}}([^/]+)/")[0].fillna("")
