"""The tables that lie beside the images: which may be read, and naming those that are not."""

import re
from pathlib import Path, PurePosixPath

from lightning_clip.config.data import DataConfig
from lightning_clip.console import log
from lightning_clip.data.contents import Contents
from lightning_clip.data.listing import file_columns
from lightning_clip.data.tables import TABLE_SUFFIXES, is_table, mentions_column
from lightning_clip.errors import UserError, some
from lightning_clip.files import is_our_output

DEFAULT_TABLE = "metadata.csv"


def is_metadata(name: str) -> bool:
    path = PurePosixPath(name.lower())
    return path.stem == "metadata" and path.suffix in TABLE_SUFFIXES


def tables_in(folder: Path) -> list[str]:
    paths = [path for path in folder.glob("[!.~]*") if is_table(path.name) and path.is_file()]
    return sorted(path.name for path in paths if not is_our_output(path))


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
