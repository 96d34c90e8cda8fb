"""Embeddings and captions by content hash, in small files that any process may add."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lightning_clip.utils.console import log
from lightning_clip.utils.digests import digest, digest_json
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.save import write_parquet
from lightning_clip.utils.versions import CachePart, part_folder

CHECKSUM = "checksum:"

Values = np.ndarray | Sequence[str]
"""Vectors [N, D], or N texts."""


def write_entry(path: Path, table: pa.Table) -> None:
    checksums = {CHECKSUM + name: _checksum(table[name]) for name in table.column_names}
    write_parquet(path, [table], checksums)


def read_entry(path: Path, columns: list[str]) -> pa.Table | None:
    """A cache file's table, or None if there is none. A damaged file is removed, to be rebuilt."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            table = file.read(columns, use_threads=False)
            # Parquet's checksums cover the data, but not the headers and footer that describe it.
            if table.column_names != columns or len(table) != file.metadata.num_rows:
                raise ValueError("the footer does not match the data")
            for name in columns:
                noted = (file.metadata.metadata or {}).get(f"{CHECKSUM}{name}".encode())
                if noted and noted != _checksum(table[name]).encode():  # 0.2.0 wrote none
                    raise ValueError("the data is not what was written")
            return table
    except FileNotFoundError:
        return None
    except (PermissionError, MemoryError):
        raise
    except (pa.ArrowException, OSError, ValueError):
        log.warning("%s: this cache file is damaged, so its work is done again.", path)
        with suppress(OSError):
            path.unlink()
        return None


def _checksum(column: pa.ChunkedArray) -> str:
    """Of the values, however they lie in memory."""
    if pa.types.is_fixed_size_list(column.type):
        numbers = column.combine_chunks().flatten().to_numpy()
        return digest_json([numbers.dtype, len(column), digest(numbers.data)])
    return digest_json(column.to_pylist())


class Cache:
    """The results of one computation, which `identity` must describe in full."""

    def __init__(self, cache_dir: Path, part: CachePart, identity: Mapping[str, object]) -> None:
        self.folder = part_folder(cache_dir, part) / digest_json(identity)

    def append(self, keys: Sequence[str], values: Values) -> None:
        if isinstance(values, np.ndarray):
            numbers = values if values.dtype == np.uint8 else values.astype(np.float32)
            column = pa.FixedSizeListArray.from_arrays(numbers.ravel(), values.shape[1])
        else:
            column = pa.array(values, pa.string())
        # Named by time, and the oldest entry wins: a value once read never changes.
        path = self.folder / f"{time.time_ns()}-{uuid4().hex}.parquet"
        write_entry(path, pa.table({"key": pa.array(keys, pa.string()), "value": column}))

    def missing(self, keys: Sequence[str]) -> np.ndarray:
        """[N], True for each key that has no intact entry."""
        wanted, firsts = _first_positions(keys)
        absent = np.ones(len(keys), dtype=bool)
        for positions, _ in self._find(wanted):
            absent[positions] = False
        return absent[firsts]

    def keys(self) -> set[str]:
        """All that have an entry. Their values are not checked."""
        tables = (read_entry(path, ["key"]) for path in self.folder.glob("*.parquet"))
        return {key for table in tables if table is not None for key in table["key"].to_pylist()}

    def read_vectors(self, keys: Sequence[str]) -> np.ndarray:
        """[N, D]: uint8 if that was appended, and else float32."""
        return self._read(keys, lambda values: values.flatten().to_numpy().reshape(len(values), -1))

    def read_texts(self, keys: Sequence[str]) -> list[str]:
        return self._read(keys, lambda values: values.to_numpy(zero_copy_only=False)).tolist()

    def _read(self, keys: Sequence[str], as_array: Callable[[pa.Array], np.ndarray]) -> np.ndarray:
        wanted, firsts = _first_positions(keys)
        is_repeat = firsts != np.arange(len(keys))
        result, filled = np.empty((0, 0), np.float32), 0
        for positions, values in self._find(wanted):
            rows = as_array(values)
            if not filled:
                result = np.empty((len(keys), *rows.shape[1:]), rows.dtype)
            result[positions] = rows
            filled += len(rows)
        if filled + is_repeat.sum() < len(keys):
            raise UserError(f"{self.folder}: entries vanished during the run. Run it again.")
        result[is_repeat] = result[firsts[is_repeat]]
        return result

    def _find(self, pending: dict[str, int]) -> Iterator[tuple[np.ndarray, pa.Array]]:
        """For each file in turn: positions, which it takes out of `pending`, and their values."""
        for path in sorted(self.folder.glob("*.parquet")):
            if not pending:
                return
            if (stored := read_entry(path, ["key"])) is None:
                continue
            rows: dict[str, int] = {}
            for row, key in enumerate(stored["key"].to_pylist()):
                if key in pending:
                    rows.setdefault(key, row)
            if rows and (stored := read_entry(path, ["value"])) is not None:
                positions = np.array([pending.pop(key) for key in rows])
                yield positions, stored["value"].combine_chunks().take(list(rows.values()))


def _first_positions(keys: Sequence[str]) -> tuple[dict[str, int], np.ndarray]:
    """Where each key first occurs: by key, and as [N]. Copies of one image share a key."""
    by_key: dict[str, int] = {}
    firsts = [by_key.setdefault(key, at) for at, key in enumerate(keys)]
    return by_key, np.array(firsts, dtype=np.int64)
