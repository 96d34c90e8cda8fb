"""Batches of images from shards, each image on exactly one rank and one worker."""

import multiprocessing
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import torch
from lightning import LightningDataModule
from PIL.Image import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_clip.data.decoding import UnreadableImageError, decode
from lightning_clip.data.shards.index import Address, read_image

CPU_BATCH_SIZE = 16  # keeps activations in the processor's cache
GPU_BATCH_SIZE = 128
MAX_WORKERS = 16
SHARED_MEMORY = Path("/dev/shm")  # Linux's, of which Docker gives 64 MB
SPARE_BATCHES = 8  # the room to leave in it, for other workers and programs


class Batch(TypedDict):
    digests: list[str]
    pixels: Tensor  # [B, 3, H, W], uint8: a quarter of the bytes to send to the device


def share(items: Sequence[Address], part: int, parts: int) -> Sequence[Address]:
    """One of `parts` runs whose lengths differ by at most one. Runs keep disk reads in order."""
    return items[len(items) * part // parts : len(items) * (part + 1) // parts]


@dataclass(eq=False)
class ShardBatches(IterableDataset[Batch]):
    """One rank's batches. It has no length, since Lightning refuses an empty one."""

    images: Sequence[Address]
    preprocess: Callable[[Image], Tensor]
    batch_size: int
    threads: int

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        images = share(self.images, worker.id, worker.num_workers) if worker else self.images
        with ThreadPoolExecutor(self.threads) as threads:  # Pillow releases the GIL
            for start in range(0, len(images), self.batch_size):
                batch = images[start : start + self.batch_size]
                loaded = zip(batch, threads.map(self._load, batch), strict=True)
                readable = {image.digest: pixels for image, pixels in loaded if pixels is not None}
                if readable:
                    yield Batch(digests=list(readable), pixels=torch.stack([*readable.values()]))

    def _load(self, image: Address) -> Tensor | None:
        try:
            return decode(read_image(image), self.preprocess)
        except UnreadableImageError:
            return None  # it stays out of the cache, which is how the run learns of it


class ShardDataModule(LightningDataModule):
    """Feeds `Trainer.predict` with the given images, which must be the same on every rank."""

    def __init__(
        self,
        images: Sequence[Address],
        preprocess: Callable[[Image], Tensor],
        batch_size: int | None = None,
        num_workers: int | None = None,
        cores: int = 1,
    ) -> None:
        super().__init__()
        self.images = sorted(images)
        self.preprocess = preprocess
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.cores = cores  # this rank's own

    def predict_dataloader(self) -> DataLoader[Batch]:
        assert self.trainer is not None
        device = self.trainer.strategy.root_device.type
        images = share(self.images, self.trainer.global_rank, self.trainer.world_size)
        batch_size = self.batch_size or (CPU_BATCH_SIZE if device == "cpu" else GPU_BATCH_SIZE)
        # Asked in any other way, multiprocessing would fix its start method for good.
        chosen = multiprocessing.get_start_method(allow_none=True)
        can_fork = (chosen or multiprocessing.get_all_start_methods()[0]) != "spawn"
        workers = self.num_workers
        if workers is None:
            # On a CPU, workers would only take cores from the model. Spawned ones would each import
            # torch and run the user's script again.
            spare = self.cores - 1 if device != "cpu" and can_fork else 0
            workers = max(0, min(spare, len(images) // batch_size // 2, MAX_WORKERS))
        threads = 1 if workers else min(self.cores, MAX_WORKERS)
        return DataLoader(
            ShardBatches(images, self.preprocess, batch_size, threads),
            batch_size=None,
            num_workers=workers,
            collate_fn=_ready_to_send if workers else None,
            multiprocessing_context="fork" if workers and can_fork else None,
            pin_memory=device == "cuda",
        )


def _ready_to_send(batch: Any) -> Any:
    """torch sends tensors through shared memory, and waits for ever on one that did not fit."""
    pixels = batch["pixels"]
    with suppress(RuntimeError):  # another worker was quicker
        if not SHARED_MEMORY.exists() or _free_shared_memory() > SPARE_BATCHES * pixels.nbytes:
            return batch | {"pixels": pixels.share_memory_()}
    return batch | {"pixels": _ThroughThePipe(pixels)}


def _free_shared_memory() -> int:
    return shutil.disk_usage(SHARED_MEMORY).free


@dataclass
class _ThroughThePipe:
    """Is pickled as plain bytes, and arrives as a tensor."""

    pixels: Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self.pixels.numpy(),)
