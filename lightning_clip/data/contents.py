"""What lies in a folder: images, tables, and pictures that cannot be read."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from lightning_clip.data.images import FORMATS
from lightning_clip.data.locations import is_image, is_unsupported_image, suffix_of
from lightning_clip.data.tables import is_table
from lightning_clip.errors import UserError
from lightning_clip.files import is_our_output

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
    for name, entry in entries.items():
        if name.startswith((".", "~$")) or (not is_image(name) and is_our_output(Path(entry))):
            continue
        if not entry.is_dir():
            yield prefix + name
        elif name.lower() not in TOOLS_FOLDERS:
            yield from _walk(entry.path, f"{prefix}{name}/", above | {real})
