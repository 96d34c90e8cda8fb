"""From a location to local files or a folder, by fetching and unpacking what has to be."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_clip.data.archives import is_archive, unpacked
from lightning_clip.data.locations import (
    SPLIT_NAMES,
    Files,
    expand,
    is_shard,
    is_url,
    is_zip,
    public,
)
from lightning_clip.data.sources.root import TOOLS_FOLDERS, sort_files
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.versions import part_folder


def open_location(
    location: str, cache_dir: Path, label: str | None = "label"
) -> Files | list[Path]:
    """Its files, or else its folder. Of an archive, each folder around the data, inner first.

    `label` is as for `is_archive`.
    """
    if is_url(location):
        from lightning_clip.data.remote.mirror import Mirror

        mirror = Mirror(location, cache_dir)
        files = Files(public(location), *mirror.files(), is_chosen=not mirror.is_folder)
    elif (path := through_archives(Path(location), cache_dir)).is_dir():
        return [path] if path == Path(location) else _unwrapped(path)
    else:
        files = Files(location, *expand(path))
    first, *others = files.paths
    if others or not is_archive(first, cache_dir, label):
        return files
    return _unwrapped(unpacked(first, cache_dir))


def _unwrapped(folder: Path) -> list[Path]:
    return [*_unwrapped(inner), folder] if (inner := _wrapped(folder)) else [folder]


def _wrapped(folder: Path) -> Path | None:
    """The one folder in it, if no data lies beside that. A lone train is no split, but test is."""
    names = [entry.name for entry in os.scandir(folder) if not entry.name.startswith(".")]
    names = [name for name in names if name.lower() not in TOOLS_FOLDERS]
    folders = [name for name in names if os.path.isdir(f"{folder}/{name}")]  # noqa: PTH112
    if len(folders) != 1 or SPLIT_NAMES.get(folders[0].lower(), "train") != "train":
        return None
    beside = sort_files(folder, set(names) - set(folders))
    holders = [name for name in names if is_shard(name) or is_zip(name)]
    is_alone = not (beside.images or beside.unsupported or beside.tables or holders)
    return folder / folders[0] if is_alone else None


def through_archives(path: Path, cache_dir: Path) -> Path:
    """Where a path such as pets.zip/labels.csv leads, once the archives on its way are unpacked."""
    for parent in path.parents:
        if os.path.isfile(parent) and is_archive(parent, cache_dir):  # noqa: PTH113
            inside = unpacked(parent, cache_dir) / path.relative_to(parent)
            return through_archives(inside, cache_dir)
    return path


def without_cache(text: object, cache_dir: Path) -> str:
    """With our copies of archives and remote files called as the user knows them."""
    homes = "|".join(
        re.escape(str(part_folder(cache_dir, part))) for part in ("unpacked", "remote")
    )
    return re.sub(rf"(?:{homes})[/\\][0-9a-f]{{32}}[/\\]", "", str(text))


@contextmanager
def own_names(cache_dir: Path) -> Iterator[None]:
    """Applies `without_cache` to notes and errors, so that no reader need know of copies."""

    def reword(record: logging.LogRecord) -> bool:
        record.msg, record.args = without_cache(record.getMessage(), cache_dir), ()
        return True

    log.addFilter(reword)
    try:
        yield
    except UserError as error:
        error.args = (without_cache(error, cache_dir),)
        raise
    finally:
        log.removeFilter(reword)
