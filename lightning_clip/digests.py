"""The hashes that cache keys are made of."""

import hashlib
import json
from pathlib import Path

import xxhash

from lightning_clip.cache_layout import part_folder
from lightning_clip.files import replacing


def digest(data: bytes) -> str:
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


def digest_file(path: Path, cache_dir: Path) -> str:
    """The hash of a large file's content, remembered while the file is unchanged."""
    note = part_folder(cache_dir, "digests") / stamp(path.resolve())
    if note.exists() and len(known := note.read_text("ascii", "ignore")) == 32:
        return known
    with path.open("rb") as file:
        found = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    with replacing(note) as temporary:
        temporary.write_text(found, "ascii")
    return found
