"""Measuring and clearing the cache, without touching what a user has put there."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from lightning_clip.utils.digests import is_untouched, note_beside
from lightning_clip.utils.versions import PREFIX, Part, all_versions

HASHED = re.compile(r"(\.|\d+-)?[0-9a-f]{32}(\.[a-z]+|\.tar\.gz)?")  # how we name what we cache
UNFINISHED = (".partial", ".download")


def size_of_part(cache_dir: Path, part: Part) -> int:
    """In bytes."""
    paths = (path for folder in all_versions(cache_dir, part) for path in folder.rglob("*"))
    return sum(path.stat().st_size for path in paths if path.is_file())


def clear_part(cache_dir: Path, part: Part) -> list[Path]:
    """Remove what any release wrote in it, and return the rest."""
    return [path for folder in all_versions(cache_dir, part) for path in _clear(folder)]


def _clear(folder: Path) -> list[Path]:
    kept = []
    for path in sorted(folder.iterdir(), key=lambda path: path.name.startswith(".")):  # notes last
        if path.is_symlink():
            kept.append(path)
        elif not path.is_dir():
            if HASHED.fullmatch(path.name) or note_beside(path).exists():
                path.unlink()
            else:
                kept.append(path)
        elif _is_wholly_ours(path):
            shutil.rmtree(path)
        elif folder.parent.name == "datasets":  # a dataset is of use only if it is whole
            kept.append(path)
        else:
            kept += _clear(path)
    with suppress(OSError):  # it is not empty, or is the user's link to another disk
        folder.rmdir()
    return kept


def _is_wholly_ours(folder: Path) -> bool:
    if not HASHED.fullmatch(folder.name):
        return is_untouched(folder)
    is_old_mirror = folder.parent.match(f"remote/{PREFIX}1")  # whose copies had no notes
    return is_old_mirror or folder.suffix in UNFINISHED
