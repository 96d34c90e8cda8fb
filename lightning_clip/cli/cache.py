"""cache: measuring and clearing it, without touching what a user has put there."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from lightning_clip.config.run import Config
from lightning_clip.utils.console import log
from lightning_clip.utils.digests import is_untouched, note_beside
from lightning_clip.utils.errors import UserError, some, suggest
from lightning_clip.utils.versions import PARTS, PREFIX, CachePart

HASHED = re.compile(r"(\.|\d+-)?[0-9a-f]{32}(\.[a-z]+|\.tar\.gz)?")  # how we name what we cache
UNFINISHED = (".partial", ".download")


def run(config: Config, clear: list[str] | None) -> None:
    for part in clear or []:
        if part not in PARTS:
            raise UserError(f"The cache has no part {part!r}. {suggest(part, PARTS)}")
    cleared = [] if clear is None else [part for part in PARTS if part in (clear or PARTS)]
    folders = [folder for part in cleared for folder in _all_versions(config.cache_dir, part)]
    kept = [path for folder in folders for path in _clear(folder)]
    sizes = {str(part): _bytes_in(config.cache_dir, part) for part in PARTS}
    print(config.cache_dir)
    for name, size in (sizes | {"total": sum(sizes.values())}).items():
        print(f"  {name:<11}{tqdm.format_sizeof(size, 'B'):>8}")
    if kept:
        log.warning(
            "These may hold work of yours, so they are left for you to remove: %s.", some(kept)
        )


def _all_versions(cache_dir: Path, part: CachePart) -> list[Path]:
    found = (cache_dir / part).glob(f"{PREFIX}*/")
    return sorted(folder for folder in found if folder.name.removeprefix(PREFIX).isdigit())


def _bytes_in(cache_dir: Path, part: CachePart) -> int:
    paths = (path for folder in _all_versions(cache_dir, part) for path in folder.rglob("*"))
    return sum(path.stat().st_size for path in paths if path.is_file())


def _clear(folder: Path) -> list[Path]:
    """Remove what any release wrote in it, and return the rest."""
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
