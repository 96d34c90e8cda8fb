"""Writing files and folders whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from lightning_clip.utils.errors import UserError

PARTIAL = ".partial"
DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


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
