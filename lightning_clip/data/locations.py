"""Paths, patterns and URLs as users write them, and the files that they stand for."""

import glob
import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePath, PurePosixPath
from urllib.parse import SplitResult, urlsplit

from braceexpand import braceexpand

from lightning_clip.config.section import SPLITS
from lightning_clip.data.decoding import IMAGE_SUFFIXES
from lightning_clip.utils.errors import UserError

SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz")
# Pillow would open many of the raw ones as TIFF, and give their thumbnails.
UNSUPPORTED_IMAGES = frozenset(
    """
    .3fr .arw .cr2 .cr3 .dng .erf .iiq .nef .nrw .orf .pef .raf .raw .rw2 .sr2 .srw
    .eps .exr .jxl .nii .pdf .svg
    """.split()  # noqa: SIM905
)
MAX_EXPANSIONS = 100_000
SPLIT_NAMES: dict[str, str] = {split: split for split in SPLITS} | {
    "training": "train",
    "valid": "val",
    "validation": "val",
    "testing": "test",
}


@dataclass(frozen=True)
class Files:
    """The local files that a location stands for."""

    name: str  # the location, fit to be shown
    folder: Path  # where it starts
    paths: list[Path]
    is_chosen: bool = True  # by name or pattern, and not as all that a folder holds

    def names(self) -> list[str]:
        return [path.relative_to(self.folder).as_posix() for path in self.paths]


def natural_order(text: str) -> list[str | int]:
    """A sort key that puts "9" before "10"."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", text))]


def is_shard(name: str) -> bool:
    return name.lower().endswith(SHARD_SUFFIXES)


def is_zip(name: str) -> bool:
    return suffix_of(name) == ".zip"


def is_image(name: str) -> bool:
    return suffix_of(name) in IMAGE_SUFFIXES


def is_unsupported_image(name: str) -> bool:
    return suffix_of(name.removesuffix(".gz")) in UNSUPPORTED_IMAGES


def suffix_of(name: str) -> str:
    return name[name.rfind(".") :].lower()


def split_in_name(name: str) -> str:
    """The one word of a file's own name that is a split, as in birds-test-0.tar."""
    words = set(re.findall("[a-z]+", PurePosixPath(name).name.lower())) & set(SPLIT_NAMES)
    return words.pop() if len(words) == 1 else ""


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


def last_part(location: str) -> str:
    """A name that may be shared: no folders, logins or tokens."""
    parts = PurePath(urlsplit(location).path if is_url(location) else location).parts
    names = [part for part in parts if not (is_shard(part) or re.fullmatch(r"\*+|\{.*\}", part))]
    return names[-1] if names else "data"


def split_url(url: str) -> SplitResult:
    """In an object store, ? is a wildcard and # is part of a name."""
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise UserError("A URL's host or login is malformed. Check its brackets.") from error
    path = url.partition("://")[2].removeprefix(parts.netloc)
    return parts if is_http(url) else parts._replace(path=path, query="", fragment="")
