"""Embeddings and captions by content hash, in small files that any process may add."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from lightning_clip.cache_layout import Part, part_folder
from lightning_clip.console import log
from lightning_clip.digests import digest_json
from lightning_clip.errors import UserError
from lightning_clip.files import replacing

Values = np.ndarray | Sequence[str]
"""Vectors [N, D], or N texts."""


def write_entry(path: Path, table: pa.Table) -> None:
    with replacing(path) as temporary:
        pq.write_table(
            table, temporary, compression="none", use_dictionary=False, write_page_checksum=True
        )


def read_entry(path: Path, columns: list[str]) -> pa.Table | None:
    """A cache file's table, or None if there is none. A damaged file is removed, to be rebuilt."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            table = file.read(columns, use_threads=False)
            # Checksums cover the data, but not the footer that describes it.
            if table.column_names != columns or len(table) != file.metadata.num_rows:
                raise ValueError("the footer does not match the data")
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


class Cache:
    """The results of one computation, which `identity` must describe in full."""

    def __init__(self, cache_dir: Path, part: Part, identity: Mapping[str, object]) -> None:
        self.folder = part_folder(cache_dir, part) / digest_json(identity)

    def append(self, keys: Sequence[str], values: Values) -> None:
        if isinstance(values, np.ndarray):
            column = pa.FixedSizeListArray.from_arrays(
                values.astype(np.float32).ravel(), values.shape[1]
            )
        else:
            column = pa.array(values, pa.string())
        # Named by time, and the oldest entry wins: a value once read never changes.
        path = self.folder / f"{time.time_ns()}-{uuid4().hex}.parquet"
        write_entry(path, pa.table({"key": pa.array(keys, pa.string()), "value": column}))

    def missing(self, keys: Sequence[str]) -> np.ndarray:
        """[N], True for each key that has no intact entry."""
        absent = np.ones(len(keys), dtype=bool)
        for positions, _ in self._find(keys):
            absent[positions] = False
        return absent

    def read_vectors(self, keys: Sequence[str]) -> np.ndarray:
        """[N, D], float32."""
        vectors = np.empty((0, 0), np.float32)
        for positions, values in self._find_all(keys):
            rows = values.flatten().to_numpy().reshape(len(positions), -1)
            if not vectors.size:
                vectors = np.empty((len(keys), rows.shape[1]), np.float32)
            vectors[positions] = rows
        return vectors

    def read_texts(self, keys: Sequence[str]) -> list[str]:
        texts = np.empty(len(keys), dtype=object)
        for positions, values in self._find_all(keys):
            texts[positions] = values.to_pylist()
        return texts.tolist()

    def _find_all(self, keys: Sequence[str]) -> Iterator[tuple[np.ndarray, pa.Array]]:
        found = 0
        for positions, values in self._find(keys):
            found += len(positions)
            yield positions, values
        if found < len(keys):
            raise UserError(f"{self.folder}: entries vanished during the run. Run it again.")

    def _find(self, keys: Sequence[str]) -> Iterator[tuple[np.ndarray, pa.Array]]:
        """For each file in turn: the positions in `keys` that it answers, and their values."""
        wanted = pd.Index(np.asarray(keys, dtype=object), dtype=object)  # may repeat a key
        pending = np.ones(len(wanted), dtype=bool)
        for path in sorted(self.folder.glob("*.parquet")):
            if not pending.any():
                return
            if (stored := read_entry(path, ["key"])) is None:
                continue
            positions, rows = _match(wanted, stored["key"].to_numpy())
            new = pending[positions]
            if new.any() and (stored := read_entry(path, ["value"])) is not None:
                pending[positions] = False
                yield positions[new], stored["value"].combine_chunks().take(rows[new])


def _match(wanted: pd.Index, stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a position in `wanted` and the first row of `stored` with the same key."""
    first = pd.Series(stored, dtype=object).drop_duplicates()
    positions = wanted.get_indexer_for(pd.Index(first))
    positions = positions[positions >= 0]
    return positions, first.index.to_numpy()[pd.Index(first).get_indexer(wanted[positions])]
