"""New images, read once by the workers that feed a model, who also pack and sketch them.

That only fills the cache. The usual steps follow, find their work done, and do what was left.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch.utils.data import IterableDataset, get_worker_info

from lightning_clip.data.batches import Batch, Batches, Images, address_of, share
from lightning_clip.data.copies import Sketcher, known_sketches
from lightning_clip.data.decoding import UnreadableImageError, decode, read_file
from lightning_clip.data.shards.in_place import Hashes, file_key
from lightning_clip.data.shards.index import WHOLE_FILE, read_image
from lightning_clip.data.shards.packing import (
    Packer,
    are_our_copies,
    drop_unfinished,
    packed_images,
    tell_copied,
)
from lightning_clip.utils.cache import Cache
from lightning_clip.utils.digests import digest

Keeper = Packer | Hashes | Sketcher


class NewImages:
    """The rows of a table that no run has read yet, and what is to be kept of them."""

    def __init__(self, table: pd.DataFrame, source: object, cache_dir: Path) -> None:
        self.source, self.cache_dir, self.are_files = source, cache_dir, "_path" in table
        self.packs = self.are_files and not are_our_copies(table["_path"], cache_dir)
        self.keepers: list[Callable[[], Keeper]] = [partial(Sketcher, cache_dir, threads=1)]
        if self.are_files:
            table = table.assign(_shard=table["_path"], _start=0, _end=WHOLE_FILE, _digest="")
            self.keepers.append(
                partial(Packer, source, cache_dir) if self.packs else partial(Hashes, cache_dir)
            )
        self.table = table
        self._unpacked = pd.Index([])

    def find(self) -> np.ndarray:
        """[N], True for the new rows."""
        if not self.are_files:
            return known_sketches(self.cache_dir).missing(self.table["_digest"].tolist())
        keys = pd.Index([file_key(Path(path)) for path in self.table["_path"].tolist()])
        exists = keys != ""
        if not self.packs:
            return exists & Hashes(self.cache_dir).known.missing(keys.tolist())
        drop_unfinished(self.source, self.cache_dir)
        is_new = exists & ~keys.isin(packed_images(self.source, self.cache_dir).index)
        self._unpacked = keys[is_new]
        return is_new

    def tell_packed(self) -> None:
        if len(self._unpacked):
            packed = packed_images(self.source, self.cache_dir)
            packed = packed[packed.index.isin(self._unpacked)]
            tell_copied((packed["_end"] - packed["_start"]).tolist(), self.cache_dir)


class FirstReading(IterableDataset[Batch]):
    """Batches whose keys are hashes. They lack unreadable images, and those that `results` has."""

    def __init__(
        self,
        keepers: Sequence[Callable[[], Keeper]],
        results: Cache,
        images: Images,
        batches: Batches,
    ) -> None:
        self.keepers, self.done = keepers, results.keys()
        self.images, self.batches = images, list(batches)

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        own = share(self.batches, worker.id, worker.num_workers) if worker else self.batches
        with ExitStack() as unfinished:
            keepers: list[Any] = [unfinished.enter_context(make()) for make in self.keepers]
            for numbers in own:
                rows = self.images.rows_at(numbers)
                batch = self.images.batch_of(rows, [self._load(row, keepers) for row in rows])
                if numbers is own[-1]:  # after the last batch, a worker may be stopped at any time
                    unfinished.close()
                yield batch

    def _load(self, row: dict[str, Any], keepers: list[Keeper]) -> Any:
        with suppress(UnreadableImageError):  # a later step names it
            if (address := address_of(row)).digest:
                key, data = address.digest, read_image(address)
            else:
                key, data = file_key(path := Path(address.shard)), read_file(path)
            row["key"] = hashed = address.digest or digest(data)
            for keeper in keepers:
                keeper.add(key, data, hashed)
            if hashed not in self.done:
                self.done.add(hashed)
                return decode(data, self.images.preprocess)
        return None
