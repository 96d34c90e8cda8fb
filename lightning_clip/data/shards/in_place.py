"""Addresses of image files that are read where they lie, and not packed."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_clip.data.decoding import UnreadableImageError, read_file
from lightning_clip.data.shards.index import WHOLE_FILE
from lightning_clip.utils.cache import Cache
from lightning_clip.utils.console import progress
from lightning_clip.utils.digests import digest, stamp

FILES_PER_NOTE = 8192  # all that a killed run has to read again

OnRead = Callable[[str, bytes, str], object]
"""Is given the key, bytes and hash of each file that is read, to spare its owner a second read."""


def file_key(path: Path) -> str:
    """Changes when the file does; "" if it cannot be found, and reading it gives the reason."""
    with suppress(OSError):
        return stamp(path)
    return ""


def addressed_in_place(
    table: pd.DataFrame, cache_dir: Path, on_read: OnRead | None = None
) -> pd.DataFrame:
    """As `with_addresses`, for files that are read where they lie: one pass is worth no copy."""
    table = table.assign(_fault="")
    if "_path" not in table:
        return table
    paths = table["_path"].dropna()
    digests, faults = _hashes(paths.tolist(), cache_dir, on_read)
    files = {"_shard": paths, "_start": 0, "_end": WHOLE_FILE, "_digest": digests, "_fault": faults}
    located = pd.DataFrame(files).combine_first(table[table.columns.intersection([*files])])
    return table.assign(**located.astype({"_start": "int64", "_end": "int64"}))


class Hashes(AbstractContextManager["Hashes"]):
    """Notes the hashes of files by their `file_key`, so that an unchanged one is read only once."""

    def __init__(self, cache_dir: Path) -> None:
        self.known = Cache(cache_dir, "digests", {"of": "image files"})
        self.unsaved: dict[str, str] = {}

    def __exit__(self, error: object, *_: object) -> None:
        if self.unsaved and not error:
            self._save()

    def add(self, key: str, _data: bytes, hashed: str) -> None:
        if key:
            self.unsaved[key] = hashed
        if len(self.unsaved) >= FILES_PER_NOTE:
            self._save()

    def _save(self) -> None:
        self.known.append([*self.unsaved], [*self.unsaved.values()])
        self.unsaved = {}


def _hashes(
    paths: list[str], cache_dir: Path, on_read: OnRead | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each file's hash, or else why it cannot be read."""
    notes = Hashes(cache_dir)
    stamps = np.array([file_key(Path(path)) for path in paths], object)
    digests, faults = np.full((2, len(paths)), "", object)
    missing = notes.known.missing(stamps.tolist())
    digests[~missing] = notes.known.read_texts(stamps[~missing].tolist()) or ""
    new = np.flatnonzero(missing)
    with notes:
        for row in progress("Reading", len(new), iterable=new, delay=1):
            try:
                digests[row] = digest(data := read_file(Path(paths[row])))
            except UnreadableImageError as error:
                faults[row] = str(error)
                continue
            notes.add(stamps[row], data, digests[row])
            if on_read:
                on_read(stamps[row], data, digests[row])
    return digests, faults
