"""Batches of images from shards, dealt out so that each image reaches exactly one rank."""

import multiprocessing
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from math import ceil
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from lightning import Trainer
from lightning_utilities import apply_to_collection
from PIL import Image
from torch import Tensor, distributed
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
    default_collate,
)

from lightning_clip.data.decoding import UnreadableImageError, decode, name_unreadable
from lightning_clip.data.shards.index import ADDRESS_COLUMNS, Address, addresses, read_image
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.launchers import own_cores

CPU_BATCH_SIZE = 16  # keeps activations in the processor's cache
GPU_BATCH_SIZE = 128
MAX_WORKERS = 16
SHARED_MEMORY = Path("/dev/shm")  # Linux's, of which Docker gives 64 MB
SPARE_BATCHES = 8  # the room to leave in it, for other workers and programs

Preprocess = Callable[[Image.Image], Any]
"""From an upright RGB image to a tensor, or to anything else that torch can collate."""


class Batch(TypedDict):
    images: Any  # what `preprocess` gave, stacked: [B, 3, H, W] as a rule
    labels: Tensor  # [B], int64; -1 where blank
    attributes: Tensor  # [B], likewise
    keys: list[str]


def share(items: Any, part: int, parts: int) -> Any:
    """One of `parts` runs whose lengths differ by at most one. Runs keep disk reads in order."""
    return items[len(items) * part // parts : len(items) * (part + 1) // parts]


def as_rows(table: pd.DataFrame) -> pa.Table:
    """What a loader needs of a dataset's table. Forked workers share Arrow's memory uncopied."""
    columns = table[["key", "label", "attribute", *ADDRESS_COLUMNS]]
    return pa.Table.from_pandas(columns, preserve_index=False, nthreads=1).combine_chunks()


def address_of(row: dict[str, Any]) -> Address:
    return Address._make(row[column] for column in ADDRESS_COLUMNS)


def find_faults(rows: pd.DataFrame, preprocess: Preprocess) -> dict[str, str]:
    """The reason for each row of a dataset's table that cannot be read, by key."""
    faults = {}
    for key, fault, address in zip(rows["key"], rows["_fault"], addresses(rows), strict=True):
        try:
            if fault:
                raise UnreadableImageError(fault)
            decode(read_image(address), preprocess)
        except UnreadableImageError as error:
            faults[key] = str(error)
    return faults


def skipping_note(faults: dict[str, str], total: int, may_skip: bool, how_to_skip: str) -> str:
    """The warning for a job that goes on without these images. If it cannot, this raises."""
    found = name_unreadable(faults)
    if len(faults) == total:
        raise UserError(f"{found} No other image is left. Check the path and the files.")
    if not may_skip:
        raise UserError(f"{found} {how_to_skip}")
    return f"{found} They are skipped."


@dataclass(eq=False)
class Images(Dataset[Batch]):
    """Row numbers in, a batch out."""

    rows: pa.Table
    preprocess: Preprocess
    threads: int
    drops_unreadable: bool  # for a caller that finds out for itself which keys never came

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, numbers: Sequence[int]) -> Batch:
        rows = self.rows_at(numbers)
        with ThreadPoolExecutor(self.threads) as threads:  # Pillow releases the GIL
            loaded = list((threads.map if self.threads > 1 else map)(self._load, rows))
        return self.batch_of(rows, loaded)

    def rows_at(self, numbers: Sequence[int]) -> list[dict[str, Any]]:
        return self.rows.take(np.asarray(numbers, np.int64)).to_pylist()

    def batch_of(self, rows: list[dict[str, Any]], loaded: list[Any]) -> Batch:
        """`loaded` has each row's image, or None to leave it out."""
        rows = [row for row, image in zip(rows, loaded, strict=True) if image is not None]
        return Batch(
            images=self._stack([image for image in loaded if image is not None]),
            labels=torch.tensor([row["label"] for row in rows], dtype=torch.int64),
            attributes=torch.tensor([row["attribute"] for row in rows], dtype=torch.int64),
            keys=[row["key"] for row in rows],
        )

    def _load(self, row: dict[str, Any]) -> Any:
        try:
            return decode(read_image(address_of(row)), self.preprocess)
        except UnreadableImageError as error:
            if self.drops_unreadable:
                return None
            raise UserError(f"{row['key']!r} cannot be read ({error}). Replace it.") from error

    def _stack(self, images: list[Any]) -> Any:
        if not images:  # a blank one shows the shape
            blank = self._stack([self.preprocess(Image.new("RGB", (256, 256)))])
            return apply_to_collection(blank, Tensor, lambda tensor: tensor[:0])
        # In a worker, default_collate would stack them in shared memory, fit or not.
        return torch.stack(images) if isinstance(images[0], Tensor) else default_collate(images)


@dataclass(eq=False)
class Batches(DistributedSampler[Any], SequentialSampler):
    """A rank's row numbers, batch by batch. All ranks get equally many, so none waits in vain.

    Its base classes are only there to keep Lightning from bringing samplers of its own, which
    would repeat images to make the ranks even, or give single images under `overfit_batches`.
    """

    size: int
    batch_size: int
    place: tuple[int, int] | None  # the rank and the number of ranks; by default torch's
    shuffle_seed: int | None = None
    start: tuple[int, int] = (0, 0)  # the epoch and the batch at which the next pass begins
    reshuffles: bool = True

    def set_epoch(self, epoch: int) -> None:
        self.start = (epoch, 0)

    def __len__(self) -> int:
        _, ranks = self._place()
        # No batch is empty, if need be at the price of two images in a batch of one.
        return max(min(ceil(self.size / ranks / self.batch_size), self.size // ranks), 1)

    def __iter__(self) -> Iterator[Any]:
        # Lightning starts a resumed pass before it calls set_epoch, so `start` is read right now.
        return self._pass(*self.start)

    def _pass(self, epoch: int, first: int) -> Iterator[np.ndarray]:
        (rank, ranks), count = self._place(), len(self)
        order, fewest = np.arange(self.size), 1
        if self.shuffle_seed is not None:
            seed = [self.shuffle_seed, epoch if self.reshuffles else 0]
            order = np.random.default_rng(seed).permutation(self.size)
            order = np.resize(order, max(self.size, ranks))  # no rank can train on nothing
            fewest = min(2, len(order) // ranks // count)  # batch norm needs two
        own = share(order, rank, ranks)
        starts = [
            min(at * self.batch_size, len(own) - (count - at) * fewest) for at in range(count)
        ]
        batches = [own[start:end] for start, end in pairwise([*starts, len(own)])]
        yield from batches[first:] + batches[:first]
        self.set_epoch(epoch + 1)  # for loops that never call it

    def _place(self) -> tuple[int, int]:
        if self.place is None and distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        return self.place or (0, 1)


Stream = Callable[[Images, Batches], IterableDataset[Batch]]
"""Makes a dataset that goes through the batches by itself, and so knows when it has finished."""


def image_loader(
    rows: pa.Table,
    preprocess: Preprocess,
    trainer: Trainer | None,
    batch_size: int | None = None,
    workers: int | None = None,
    *,
    shuffle_seed: int | None = None,
    start: tuple[int, int] = (0, 0),
    drops_unreadable: bool = False,
    stream: Stream | None = None,
) -> DataLoader[Batch]:
    """This rank's loader. `rows` must be the same on every rank."""
    device = trainer.strategy.root_device.type if trainer else "cpu"
    place = (trainer.global_rank, trainer.world_size) if trainer else None
    cores = own_cores(trainer.num_devices if trainer else 1)
    batch_size = batch_size or (CPU_BATCH_SIZE if device == "cpu" else GPU_BATCH_SIZE)
    reshuffles = not getattr(trainer, "overfit_batches", 0)
    batches = Batches(len(rows), batch_size, place, shuffle_seed, start, reshuffles)
    if workers is None:
        workers = min(cores - 1, len(batches) // 2, MAX_WORKERS) if suits_workers(device) else 0
    # In training, threads would draw a preprocess's random numbers in no fixed order.
    threads = 1 if workers or shuffle_seed is not None else min(cores, MAX_WORKERS)
    images = Images(rows, preprocess, threads, drops_unreadable)
    return DataLoader(
        stream(images, batches) if stream else images,
        batch_size=None,
        sampler=None if stream else batches,
        num_workers=workers,
        collate_fn=_ready_to_send if workers else None,
        multiprocessing_context="fork" if workers and _can_fork() else None,
        pin_memory=device == "cuda",
    )


def suits_workers(device: str) -> bool:
    """On a CPU they would only take cores from the model. Spawned ones would rerun the script."""
    return device != "cpu" and _can_fork()


def _can_fork() -> bool:
    """Asked in any other way, multiprocessing would fix its start method for good."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return (chosen or multiprocessing.get_all_start_methods()[0]) != "spawn"


def _ready_to_send(batch: Any) -> Any:
    """torch sends tensors through shared memory, and waits for ever on one that did not fit."""

    def ready(tensor: Tensor) -> Any:
        with suppress(RuntimeError):  # another worker was quicker
            if not SHARED_MEMORY.exists() or _free_shared_memory() > SPARE_BATCHES * tensor.nbytes:
                return tensor.share_memory_()
        return _ThroughThePipe(tensor)

    return apply_to_collection(batch, Tensor, ready)


def _free_shared_memory() -> int:
    return shutil.disk_usage(SHARED_MEMORY).free


@dataclass
class _ThroughThePipe:
    """Is pickled as plain bytes, and arrives as a tensor."""

    tensor: Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self.tensor.numpy(),)
