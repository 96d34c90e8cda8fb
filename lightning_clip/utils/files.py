"""Writing files and folders whole or not at all, and telling our output from users' data."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from lightning_clip.utils.errors import UserError
from lightning_clip.utils.versions import PREFIX

PARTIAL = ".partial"
RECORDS = ".lightning_clip"  # in an output folder: the list of what we wrote there
CONFIG_HEADER = "# The resolved config of a lightning_clip run."
STUDIES = {"diagnose": "diagnose.html", "sweep": "sweep.json", "coverage": "coverage.json"}
EARLIER = "earlier_runs"
RESULTS = (
    *("config.yaml", "predictions.parquet", "report.html", "metrics.json"),
    *("left_out.csv", "copies.csv"),
)
TABLES = ("table.csv", "table.md", "table.tex")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid4().hex}{PARTIAL}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `folder` if the block succeeds."""
    temporary = folder.with_name(f".{uuid4().hex}{PARTIAL}")
    temporary.mkdir(parents=True)
    try:
        yield temporary
        if not folder.exists():  # another run may have been quicker
            temporary.rename(folder)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def check_writable(folder: Path, option: str) -> None:
    """Fail before the work, and not after it, if `folder` cannot be made or written to."""
    parent = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise UserError(f"{parent} is not a folder that may be written to. Set another {option}.")


def would_be_lost(path: Path, option: str) -> UserError:
    what = "is a link" if path.is_symlink() else "is not a file that we wrote, or was edited since"
    return UserError(f"{path} {what}, and would be lost. Move it, or choose another {option}.")


def is_our_output(path: Path) -> bool:
    """Whether a file or folder is a result or a cache of ours, and so no part of a dataset.

    An output folder may also hold the user's images, so this is asked of its entries.
    """
    folder, name = path.parent, path.name
    if name in STUDIES:
        return (path / STUDIES[name]).is_file()
    if name in (*RESULTS, *TABLES, EARLIER, "classifiers", "wandb"):
        return (
            (folder / RECORDS).is_dir()
            or opens_with(folder / "config.yaml", CONFIG_HEADER)
            or opens_with(folder / "table.md", "<!-- format_version")
            or any(is_our_output(folder / study) for study in STUDIES)
        )
    return name.startswith(PREFIX)


def opens_with(path: Path, mark: str) -> bool:
    """Whether a file has `mark` among its first lines."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return mark.encode() in file.read(4096)
