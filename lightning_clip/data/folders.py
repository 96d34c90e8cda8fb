"""Image files in a folder, labelled by a table or by the folders that they lie in."""

import unicodedata
from pathlib import Path

import pandas as pd

from lightning_clip.config.data import DataConfig
from lightning_clip.console import log
from lightning_clip.data.listing import Listing, under, with_keys, with_roles
from lightning_clip.data.locations import images_in
from lightning_clip.data.splits import SPLIT_NAMES
from lightning_clip.data.tables import need_column, read_table
from lightning_clip.errors import some

TABLE_NAMES = ("metadata.csv", "metadata.parquet", "metadata.tsv")
FILES_PROBED = 200


def default_table(folder: Path) -> Path | None:
    return next((folder / name for name in TABLE_NAMES if (folder / name).is_file()), None)


def read_with_table(folder: Path, path: Path, data: DataConfig) -> Listing:
    rows = read_table(path, data.file_column)
    column = need_column(rows, data.file_column, path, "Set data.file_column.")
    table = with_keys(with_roles(rows.drop(columns=column), data, path), rows[column], path)
    names = table["key"].map(lambda key: key if key.isascii() else _as_on_disk(folder, key))
    return Listing(table.assign(_path=under(folder, names)), path)


def read_class_folders(folder: Path, data: DataConfig) -> Listing | None:
    """<split>/<class>/... or <class>/..., if that is how the images lie."""
    keys = pd.Series(images_in(folder), dtype="str")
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
    if not placed.all():
        log.warning(
            f"{folder}: left out, as not in a split's or class's folder: {some(keys[~placed])}."
        )
    table = with_roles(found, data, folder).assign(key=keys, _path=under(folder, keys))
    return Listing(table[placed], folder)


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


def _as_on_disk(folder: Path, name: str) -> str:
    """Unicode spells an accent in two ways. macOS takes either, and Linux only the file's own."""
    spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    return next((spelling for spelling in spellings if is_file(str(folder / spelling))), name)


def _folder_name(keys: pd.Series, depth: int) -> pd.Series:
    return keys.str.extract(rf"^(?:[^/]+/){{{depth}}}([^/]+)/")[0].fillna("")
