"""Zip and tar archives: telling them from shards, and unpacking them safely into the cache."""

import errno
import json
import os
import posixpath
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from lzma import LZMAError
from pathlib import Path

from lightning_clip.data.locations import is_image, is_shard, is_zip, suffix_of
from lightning_clip.data.shards.index import MAX_TEXT_BYTES, check_end
from lightning_clip.data.tables import TABLE_SUFFIXES, find_column, is_table
from lightning_clip.utils.console import log, progress
from lightning_clip.utils.digests import (
    digest_file,
    digest_json,
    is_untouched,
    read_note,
    seal_folder,
    source_lock,
    stamp,
    write_note,
)
from lightning_clip.utils.errors import UserError, some
from lightning_clip.utils.files import DISK_FAULTS, building
from lightning_clip.utils.versions import part_folder

ZIP_START = b"PK\x03\x04"
# zipfile raises RuntimeError for a password or a method that it lacks, and ValueError for a name.
DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, LZMAError),
    *(EOFError, OSError, KeyError, RuntimeError, ValueError),
)
UTF8_NAME, ENCRYPTED = 0x800, 0x1  # flags of a zip's member
BLOCK = 4096  # the least room that a file takes
MEMBERS_PEEKED = 1000
MAX_CAUSE = 300  # characters; zipfile may quote a damaged header whole


def is_archive(path: Path, cache_dir: Path, label: str | None = "label") -> bool:
    """Whether it holds folders to unpack.

    A tar may instead be a shard, whose samples have the field `label`. With None, it is one.
    """
    if is_shard(path.name):
        if label is None:
            return False
        note = part_folder(cache_dir, "indexes") / digest_json([stamp(path), label])
        if (found := read_note(note)) is None:
            write_note(note, found := _holds_folders(path, label))
        return found
    # A download may have no suffix to tell. Workbooks are zips too.
    is_named = is_zip(path.name) or path.name.lower().endswith((".tar.bz2", ".tar.xz"))
    return is_named or (not is_table(path.name) and starts_as_zip(path))


def several_archives(place: object, names: list[str]) -> str:
    return (
        f"{place} holds the archives {some(names)}. Add one to the path, as in {place}/{names[0]}."
    )


def starts_as_zip(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(ZIP_START)) == ZIP_START
    return False


def _holds_folders(path: Path, label: str) -> bool:
    """A tar whose samples carry labels is a shard. Otherwise a folder's own entry decides, which
    `tar` writes and shard writers do not. Failing that, it is a shard if it looks like one.
    """
    samples: dict[str, set[str]] = defaultdict(set)  # as WebDataset groups them: key -> suffixes
    has_folders = has_labels = False
    with suppress(*DAMAGE), tarfile.open(path) as tar:  # damage is named when it is read
        for number, member in enumerate(_members(tar), 1):
            folder, name = posixpath.split(posixpath.normpath(member.name))
            stem, _, suffix = name.partition(".")
            has_folders |= member.isdir()
            if stem and not member.isdir():
                samples[f"{folder}/{stem}"].add(f".{suffix}")
                has_labels = suffix in ("cls", label) or (
                    suffix == "json" and _has(tar, member, label)
                )
            if has_labels:
                return False
            # Looked at ever more rarely, since bare images may go on to the end.
            is_due = number % MEMBERS_PEEKED == 0 and (number // MEMBERS_PEEKED).bit_count() == 1
            if is_due and (has_folders or _has_companions(samples) or _is_no_shard(samples)):
                break
    return has_folders or (not _has_companions(samples) and _is_no_shard(samples))


def _has(tar: tarfile.TarFile, member: tarfile.TarInfo, field: str) -> bool:
    with suppress(ValueError, AttributeError, RecursionError):
        record = json.loads(tar.extractfile(member).read(MAX_TEXT_BYTES))  # type: ignore[union-attr]
        return find_column(record.keys(), field) is not None
    return False


def _has_companions(samples: dict[str, set[str]]) -> bool:
    """Whether images come with a .json or .txt of their name, and no table comes with them."""
    bare = [suffixes for suffixes in samples.values() if not any(map(is_image, suffixes))]
    if any(suffix_of(suffix) in TABLE_SUFFIXES for suffixes in bare for suffix in suffixes):
        return False
    return any(len(suffixes) > 1 and suffixes & {".json", ".txt"} for suffixes in samples.values())


def _is_no_shard(samples: dict[str, set[str]]) -> bool:
    is_odd = any(sum(map(is_image, suffixes)) != 1 for suffixes in samples.values())
    return is_odd or len(set(map(posixpath.dirname, samples))) > 1


def unpacked(archive: Path, cache_dir: Path) -> Path:
    """A folder in the cache with the archive's name and files. They are unpacked only once."""
    content, home = digest_file(archive, cache_dir), part_folder(cache_dir, "unpacked")
    with source_lock(["unpack", content], cache_dir):
        # A copy that was changed since may hold a user's work, so it is passed over and kept.
        folders = (home / digest_json([content, number]) / archive.name for number in count())
        folder = next(path for path in folders if not path.exists() or is_untouched(path))
        if folder.exists():
            return folder
        try:
            with building(folder) as staged:
                extract(archive, staged, str(archive))
                seal_folder(staged)
        except UserError as error:
            raise UserError(f"{error} Download or copy it again, or unpack it yourself.") from error
        except OSError as error:
            raise UserError(
                f"Cannot unpack {archive} into {home}: {error.strerror}. Make room, or set "
                "another cache_dir."
            ) from error
    log.info(f"Unpacked {archive.name} into {home}")
    return folder


def extract(archive: Path, folder: Path, source: str) -> None:
    """Plain files alone, so that no link can lead out. Debian 12's tarfile has no filter for it.

    An `OSError` is a fault of our own disk.
    """
    folder.mkdir(exist_ok=True)
    target = _Target(folder)
    is_zipped = is_zip(archive.name) or starts_as_zip(archive)
    try:
        (_extract_zip if is_zipped else _extract_tar)(archive, target)
        target.copy_links()
    except DAMAGE as error:
        if isinstance(error, OSError) and error.errno in DISK_FAULTS:
            raise
        cause = getattr(error, "strerror", None) or str(error).partition(":\n")[0][:MAX_CAUSE]
        cause = {"File is not a zip file": "it is cut short, or no zip"}.get(cause, cause)
        place = f" at {target.member!r}" if target.member and target.member not in cause else ""
        raise UserError(
            f"{source} cannot be unpacked{place}: {cause or 'it is cut short'}."
        ) from error


class _Target:
    """A folder that is being filled, and the room that its disk has left."""

    def __init__(self, folder: Path) -> None:
        self.folder = str(folder.resolve())
        self.room = shutil.disk_usage(folder).free
        self.made: set[str] = set()
        self.links: dict[str, str] = {}  # a member -> the one that it stands for
        self.member = ""  # the one at hand, for messages

    def place(self, member: str, size: int) -> str:
        """The path for a member's bytes."""
        self.member = member
        if (path := self._path(member)) is None:
            raise ValueError(f"{member!r} is outside the destination")
        self.room -= max(size, BLOCK)
        if self.room < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if (parent := path.rpartition(os.sep)[0]) not in self.made:
            Path(parent).mkdir(parents=True, exist_ok=True)
            self.made.add(parent)
        return path

    def copy_links(self) -> None:
        """A link to a file of the archive becomes a copy. No image or folder is lost in silence."""
        for link, original in self.links.items():
            if (path := self._path(original)) and Path(path).is_file():
                shutil.copyfile(path, self.place(link, Path(path).stat().st_size))
            elif is_image(link) or "." not in posixpath.basename(link):
                raise ValueError(f"{link!r} is a link to no file in it")

    def _path(self, member: str) -> str | None:
        path = os.path.normpath(os.path.join(self.folder, member))  # noqa: PTH118
        return path if path.startswith(self.folder + os.sep) else None


def _members(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while (member := tar.next()) is not None:
        tar.members.clear()  # type: ignore[attr-defined]
        yield member


def _extract_tar(archive: Path, target: _Target) -> None:
    with tarfile.open(archive) as tar:
        for member in progress("Unpacking", None, "file", iterable=_members(tar), delay=1):
            if member.isreg():
                tar.makefile(member, target.place(member.name, member.size))
            elif member.islnk() or member.issym():
                start = posixpath.dirname(member.name) if member.issym() else ""
                target.links[member.name] = posixpath.join(start, member.linkname)
        target.member = ""
        # From where it stands, as gzip cannot go back. This also reaches gzip's checksum.
        check_end(tar.fileobj, tar.fileobj.tell(), blocks=1)  # type: ignore[arg-type]


def _extract_zip(archive: Path, target: _Target) -> None:
    with zipfile.ZipFile(archive) as zipped:
        members = zipped.infolist()
        for member in progress("Unpacking", len(members), "file", iterable=members, delay=1):
            if (name := _name_of(member)).endswith("/"):
                continue
            if member.flag_bits & ENCRYPTED:
                raise ValueError("it needs a password")
            path = target.place(name, member.file_size)  # zipfile yields no more than that
            with zipped.open(member) as content:
                if stat.S_ISLNK(member.external_attr >> 16):
                    original = os.fsdecode(content.read(BLOCK))
                    target.links[name] = posixpath.join(posixpath.dirname(name), original)
                    continue
                with open(path, "wb") as file:  # noqa: PTH123
                    shutil.copyfileobj(content, file)
        target.member = ""


def _name_of(member: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 without saying so, and PowerShell writes backslashes."""
    name = member.filename
    if not (name.isascii() or member.flag_bits & UTF8_NAME):
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")
