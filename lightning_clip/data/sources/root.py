"""What lies at `data.root`: its images and tables, found once for all the readers."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath

from lightning_clip.config.run import Config, DataConfig
from lightning_clip.data.decoding import is_picture
from lightning_clip.data.locations import is_image, is_unsupported_image, suffix_of
from lightning_clip.data.pixels import dicom
from lightning_clip.data.tables import TABLE_SUFFIXES, is_frame, is_table
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError, some
from lightning_clip.utils.ownership import our_entries

DEMO = "demo"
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


@dataclass(frozen=True)
class Root:
    location: str  # a folder, a file, a pattern or a URL
    given_table: Path | None  # data.metadata, as a local file
    config: Config

    @property
    def data(self) -> DataConfig:
        return self.config.data

    @property
    def folder(self) -> Path:
        return Path(self.location)

    @property
    def is_published(self) -> bool:
        """Whether the config names a published dataset, which has a form of its own."""
        return self.data.dataset not in (None, DEMO)

    @property
    def is_working_folder(self) -> bool:
        """Whether it is only where a DataFrame's paths start, and so is not to be searched."""
        return bool(self.given_table and is_frame(self.given_table)) and self.folder == Path.cwd()

    @cached_property
    def contents(self) -> Contents:
        """Without the tables of data.more_labels, which add to a listing and make none."""
        contents, more = contents_of(self.folder), set(self.data.more_labels)
        paths = {name: self.folder / name for name in contents.tables}
        tables = [name for name, path in paths.items() if more.isdisjoint([path, path.parent])]
        return replace(contents, tables=tables)

    @cached_property
    def main_table(self) -> Path | None:
        """data.metadata, or else the folder's metadata.csv, or its one table of that stem."""
        if self.given_table or (self.folder / "metadata.csv").is_file():
            return self.given_table or self.folder / "metadata.csv"
        if len(names := list(filter(is_metadata, tables_in(self.folder)))) > 1:
            raise UserError(
                f"{self.folder} has the tables {some(names)}. Set data.metadata to one of them."
            )
        return self.folder / names[0] if names else None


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
    kind = found.unsupported
    with suppress(OSError), (found.folder / name).open("rb") as file:
        if b"\0" not in file.read(1024) or PurePosixPath(name).name.upper() == dicom.INDEX_FILE:
            return
        file.seek(0)
        kind = found.images if is_picture(file) else kind
    kind.append(name)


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


def is_metadata(name: str) -> bool:
    path = PurePosixPath(name.lower())
    return path.stem == "metadata" and path.suffix in TABLE_SUFFIXES


def tables_in(folder: Path) -> list[str]:
    paths = [path for path in folder.glob("[!.~]*") if is_table(path.name) and path.is_file()]
    names = {path.name for path in paths}
    return sorted(names - our_entries(folder, names))


def tables_beside(folder: Path) -> list[str]:
    """Tables of labels beside the folder, which are meant for it more often than not."""
    names = tables_in(folder.parent)
    return [f"../{name}" for name in names if re.match("label|metadata", name, re.IGNORECASE)]


def warn_unread(folder: Path, names: list[str], read: list[Path | None]) -> None:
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
