"""Paths, patterns and URLs as users write them, and the files that they stand for."""

import glob
import os
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from braceexpand import braceexpand

from lightning_clip.console import log
from lightning_clip.data.images import IMAGE_SUFFIXES
from lightning_clip.data.labels import natural_order
from lightning_clip.errors import UserError, some

SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz")
UNSUPPORTED_IMAGES = {".cr2", ".dcm", ".dng", ".heic", ".heif", ".jp2", ".jxl", ".nef", ".svg"}
MAX_EXPANSIONS = 100_000


def is_url(location: str) -> bool:
    return "://" in location


def is_http(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def public(location: str) -> str:
    """A location without the login and query that may hold a secret."""
    if not is_url(location):
        return location
    parts = split_url(location)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def split_url(url: str) -> SplitResult:
    """In an object store, ? is a wildcard and # is part of a name."""
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise UserError("A URL's host or login is malformed. Check its brackets.") from error
    path = url.partition("://")[2].removeprefix(parts.netloc)
    return parts if is_http(url) else parts._replace(path=path, query="", fragment="")


def is_shard(name: str) -> bool:
    return name.lower().endswith(SHARD_SUFFIXES)


def is_image(name: str) -> bool:
    return _suffix(name) in IMAGE_SUFFIXES


def is_pattern(text: str) -> bool:
    return "{" in text or glob.has_magic(text)


def expand_braces(pattern: str) -> list[str]:
    try:
        names = list(islice(braceexpand(pattern, escape=False), MAX_EXPANSIONS + 1))
    except ValueError:
        raise UserError(f"{public(pattern)} has unbalanced braces. Write {{000..007}}.") from None
    if len(names) > MAX_EXPANSIONS:
        raise UserError(f"{public(pattern)} names over the limit of {MAX_EXPANSIONS:,} files.")
    return list(dict.fromkeys(names))


def expand(location: Path) -> tuple[Path, list[Path]]:
    """The folder at which a file name or pattern starts, and the files it names, in order."""
    if location.is_file():
        return location.parent, [location]
    base = next(parent for parent in location.parents if parent.is_dir())
    pattern = location.relative_to(base).as_posix()
    if not is_pattern(pattern):
        raise UserError(f"{location}: no such file or folder. Check the path.")
    found: set[str] = set()
    for alternative in expand_braces(pattern):
        names = glob.glob(alternative, root_dir=base, recursive=True)  # noqa: PTH207
        if not (files := [name for name in names if (base / name).is_file()]):
            raise UserError(f"{base / alternative} matches no file. Check the pattern.")
        found.update(files)
    return base, [base / name for name in sorted(found, key=natural_order)]


def shards_in(folder: Path) -> list[Path]:
    """The shards in a folder and one level below it."""
    names = [name for depth in ("*.*", "*/*.*") for name in glob.glob(depth, root_dir=folder)]  # noqa: PTH207
    return [folder / name for name in sorted(filter(is_shard, names), key=natural_order)]


def images_in(folder: Path) -> list[str]:
    """The images at any depth, as paths from `folder`. Hidden files and folders are left out."""
    names = list(_walk(str(folder), "", set()))
    unsupported = Counter(
        suffix for name in names if (suffix := _suffix(name)) in UNSUPPORTED_IMAGES
    )
    if unsupported:
        log.warning(
            f"{folder}: {unsupported.total():,} files ending in {some(unsupported)} are left out. "
            "Convert them to JPEG or PNG."
        )
    images = sorted(filter(is_image, names))
    check_names(folder, images)
    return images


def check_names(folder: Path, names: list[str]) -> None:
    """A file's name becomes its key, which must be text."""
    try:
        "".join(names).encode()
    except UnicodeEncodeError as error:
        name = next(name for name in names if error.object[error.start] in name)
        raise UserError(f"{folder}: the name {name!a} is not UTF-8. Rename the file.") from error


def _suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def _walk(folder: str, prefix: str, above: set[str]) -> Iterator[str]:
    """Follows links to folders, except those that lead back up."""
    if (real := os.path.realpath(folder)) in above:
        return
    try:
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
    except OSError as error:
        raise UserError(f"{folder} cannot be listed: {error.strerror}.") from error
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", above | {real})
        else:
            yield prefix + entry.name
