"""The hashes that cache keys are made of, and that show damage to what the cache holds."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout

from lightning_clip.utils.console import log
from lightning_clip.utils.files import check_writable, replacing
from lightning_clip.utils.versions import part_folder

SEAL = ".digest"
LISTING = ".lightning_clip.listing"
SILENT_SECONDS = 3  # of waiting for a lock


def digest(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest_json(value: object) -> str:
    return digest(json.dumps(value, sort_keys=True, default=str).encode())


def stamp(path: Path) -> str:
    """Changes when the file does, without reading it.

    The change time catches a same-sized replacement whose modification time was preserved.
    """
    status = path.stat()
    return digest(
        repr((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()
    )


def digest_content(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def digest_file(path: Path, cache_dir: Path) -> str:
    """The hash of a large file's content, remembered while the file is unchanged."""
    note = part_folder(cache_dir, "digests") / stamp(path.resolve())
    if (found := read_note(note)) is None:
        write_note(note, found := digest_content(path))
    return found


@contextmanager
def source_lock(source: object, cache_dir: Path) -> Iterator[None]:
    """Whichever rank or run comes first downloads and packs; the others wait, then find it done."""
    check_writable(cache_dir / "locks", "cache_dir")
    (cache_dir / "locks").mkdir(parents=True, exist_ok=True)
    lock = FileLock(cache_dir / "locks" / f"{digest_json(source)}.lock")
    try:
        held = lock.acquire(SILENT_SECONDS)
    except Timeout:
        log.info(f"Waiting for another process, which is bringing the same data into {cache_dir}.")
        held = lock.acquire()
    with held:
        yield


def note_beside(path: Path) -> Path:
    return path.with_name(f".{digest_json(path.name)}.note")


def write_note(note: Path, value: object) -> None:
    """Store a JSON value with a checksum."""
    with replacing(note) as temporary:
        temporary.write_text(json.dumps([value, digest_json([note.name, value])]), "ascii")


def read_note(note: Path) -> Any:
    """The value, or None if the note is missing or damaged."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        value, checksum = json.loads(note.read_bytes())
        if checksum == digest_json([note.name, value]):
            return value
    return None


def seal(shard: Path, cache_dir: Path) -> None:
    """Note the hash of a shard that was just written: tar has no checksum for content."""
    with replacing(shard.with_suffix(SEAL)) as temporary:
        temporary.write_text(digest_file(shard, cache_dir), "ascii")


def is_intact(shard: Path, cache_dir: Path) -> bool:
    """Whether a shard is there, and as it was when sealed."""
    with suppress(FileNotFoundError):
        return shard.with_suffix(SEAL).read_bytes() == digest_file(shard, cache_dir).encode()
    return False


def seal_folder(folder: Path) -> None:
    """Note what a folder holds that was just made, so that a user's changes to it will show."""
    write_note(folder / LISTING, _digest_listing(folder))


def is_untouched(folder: Path) -> bool:
    return (noted := read_note(folder / LISTING)) is not None and noted == _digest_listing(folder)


def _digest_listing(folder: Path) -> str:
    return digest_json({name: facts for name, facts in _files(folder, "") if name != LISTING})


def _files(folder: Path | str, prefix: str) -> Iterator[tuple[str, tuple[int, int]]]:
    """Each one's path from the top, its size and its time."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _files(entry.path, prefix + entry.name + os.sep)
            else:
                status = entry.stat(follow_symlinks=False)
                yield prefix + entry.name, (status.st_size, status.st_mtime_ns)
