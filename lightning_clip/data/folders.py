"""Image files in a folder, labelled by the tables beside them or by the folders that hold them."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import pandas as pd
from PIL import Image

from lightning_clip.config.run import DataConfig
from lightning_clip.data.dataset import Listing, file_columns, under, with_keys, with_roles
from lightning_clip.data.decoding import FORMATS
from lightning_clip.data.locations import (
    SPLIT_NAMES,
    is_image,
    is_unsupported_image,
    split_in_name,
    suffix_of,
)
from lightning_clip.data.tables import (
    TABLE_SUFFIXES,
    is_table,
    key_column,
    mentions_column,
    read_table,
)
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError, some
from lightning_clip.utils.ownership import our_entries

UNSUPPORTED = "not in a format that can be read"
NO_PICTURES = frozenset(
    """
    .7z .bz2 .cache .ckpt .db .doc .docx .gz .h5 .html .idx .ini .ipynb .json .lock .log .mat
    .md .npy .npz .onnx .pkl .pptx .pt .pth .py .pyc .rar .safetensors .sqlite .tar .tgz .txt .xml
    .xmp .xz .yaml .yml .zip
    """.split()  # noqa: SIM905
)
TOOLS_FOLDERS = frozenset(
    {"__macosx", "__pycache__", "$recycle.bin", "#recycle", "@eadir", "@recycle", "lost+found"}
    | {"system volume information", "lightning_logs", "mlruns", "node_modules", "wandb"}
)
TOOLS_SIGNS = frozenset({"CACHEDIR.TAG", "conda-meta", "pyvenv.cfg", "pack.json"})
"""A folder that holds one of these was filled by a program."""

FILES_PROBED = 200

DEFAULT_TABLE = "metadata.csv"


@dataclass(frozen=True)
class Contents:
    """Paths from `folder`, sorted."""

    folder: Path
    images: list[str] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)
    closed: list[str] = field(default_factory=list)  # folders that cannot be listed

    def all_images(self) -> list[str]:
        """For a caller that takes every image, and its name as its key."""
        if self.closed:
            raise UserError(f"{self.folder / self.closed[0]} cannot be listed. Check its rights.")
        try:
            "".join(self.images).encode()
        except UnicodeEncodeError as error:
            name = next(name for name in self.images if error.object[error.start] in name)
            raise UserError(
                f"{self.folder}: the name {name!a} is not UTF-8. Rename the file."
            ) from error
        return self.images


def contents_of(folder: Path) -> Contents:
    """The files at any depth, without hidden ones, our own results and the folders of tools."""
    return sort_files(folder, _walk(str(folder), "", set()))


def sort_files(folder: Path, names: Iterable[str]) -> Contents:
    found = Contents(folder)
    for name in sorted(names):
        if name.endswith("/"):
            found.closed.append(name)
        elif is_image(name):
            found.images.append(name)
        elif is_unsupported_image(name):
            found.unsupported.append(name)
        elif is_table(name):
            found.tables.append(name)
        elif suffix_of(name) not in NO_PICTURES and (folder / name).is_file():
            _sort_by_content(name, found)
    return found


def _sort_by_content(name: str, found: Contents) -> None:
    """Downloads and scanners give images any suffix, or none. Text files are no pictures."""
    path = found.folder / name
    try:
        with path.open("rb") as file:
            if b"\0" not in file.read(1024):
                return
        Image.open(path, formats=[kind for kind in FORMATS if kind != "TGA"]).close()
    except Exception:  # Pillow's readers raise many types
        found.unsupported.append(name)
    else:
        found.images.append(name)


def _walk(folder: str, prefix: str, above: set[str]) -> Iterator[str]:
    """Follows links to folders, except those that lead back up. Closed folders end in "/"."""
    if (real := os.path.realpath(folder)) in above:
        return
    try:
        entries = {entry.name: entry for entry in os.scandir(folder)}
    except OSError as error:
        if not prefix:
            raise UserError(f"{folder} cannot be listed: {error.strerror}.") from error
        yield prefix
        return
    if prefix and not TOOLS_SIGNS.isdisjoint(entries):
        return
    ours = our_entries(Path(folder), entries)
    for name, entry in entries.items():
        if name.startswith((".", "~$")) or name in ours:
            continue
        if not entry.is_dir():
            yield prefix + name
        elif name.lower() not in TOOLS_FOLDERS:
            yield from _walk(entry.path, f"{prefix}{name}/", above | {real})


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


def is_metadata(name: str) -> bool:
    path = PurePosixPath(name.lower())
    return path.stem == "metadata" and path.suffix in TABLE_SUFFIXES


def tables_in(folder: Path) -> list[str]:
    paths = [path for path in folder.glob("[!.~]*") if is_table(path.name) and path.is_file()]
    names = {path.name for path in paths}
    return sorted(names - our_entries(folder, names))


def metadata_tables(folder: Path) -> list[str]:
    return list(filter(is_metadata, tables_in(folder)))


def default_table(folder: Path) -> Path | None:
    if (folder / DEFAULT_TABLE).is_file():
        return folder / DEFAULT_TABLE
    if len(names := metadata_tables(folder)) > 1:
        raise UserError(f"{folder} has the tables {some(names)}. Set data.metadata to one of them.")
    return folder / names[0] if names else None


def candidates(contents: Contents, data: DataConfig) -> list[str]:
    """The tables with a column of files and one of labels. Deep down, only those named metadata."""
    return [
        name
        for name in contents.tables
        if (name.count("/") < 2 or is_metadata(name))
        and mentions_column(contents.folder / name, *file_columns(data))
        and mentions_column(contents.folder / name, data.label_column)
    ]


def above(folder: Path) -> list[str]:
    """Tables of labels beside the folder, which are meant for it more often than not."""
    names = tables_in(folder.parent)
    return [f"../{name}" for name in names if re.match("label|metadata", name, re.IGNORECASE)]


def name_unread(folder: Path, names: list[str], read: list[Path | None]) -> None:
    """img2dataset's 00000.parquet, beside its 00000.tar, holds nothing that the shard lacks."""
    unread = [
        name
        for name in names
        if folder / name not in read and not (folder / name).with_suffix(".tar").exists()
    ]
    if unread:
        log.warning(
            f"{folder}: {some(unread)} is not read. To take labels from a table, set "
            "data.metadata, and if need be data.file_column and data.label_column."
        )
