"""The callback that carries a model's outputs into the caches."""

import time
from collections.abc import Sequence
from contextlib import suppress
from math import ceil
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor
from tqdm import tqdm

from lightning_clip.cache import Cache, Values
from lightning_clip.data.datamodule import Batch
from lightning_clip.errors import UserError
from lightning_clip.models.base import Output

FLUSH_SECONDS = 20  # all that a killed run loses
FLUSH_IMAGES = 8192


class CacheWriter(Callback):
    def __init__(self, caches: Sequence[Cache], bar: tqdm, pace: float) -> None:
        self.caches = caches
        self.bar = bar
        self.pace = pace  # the job's images for each of this rank's
        self._reset()

    def on_predict_batch_end(
        self, trainer: Trainer, module: Any, outputs: Sequence[Output], batch: Batch, *_: Any
    ) -> None:
        self.keys += batch["digests"]
        self.batches.append(outputs)  # left on the device, so that it need not wait for a copy
        self.bar.update(min(ceil(len(batch["digests"]) * self.pace), self.bar.total - self.bar.n))
        if len(self.keys) >= FLUSH_IMAGES or time.monotonic() >= self.deadline:
            self._flush()

    def on_predict_epoch_end(self, *_: Any) -> None:
        self._flush()

    def on_exception(self, *_: Any) -> None:
        with suppress(Exception):  # the first fault is the one to report
            self._flush()

    def _flush(self) -> None:
        for cache, parts in zip(self.caches, zip(*self.batches, strict=True), strict=False):
            cache.append(self.keys, _join(parts))
        self._reset()

    def _reset(self) -> None:
        self.keys: list[str] = []
        self.batches: list[Sequence[Output]] = []
        self.deadline = time.monotonic() + FLUSH_SECONDS


def _join(parts: Sequence[Any]) -> Values:
    if not isinstance(parts[0], Tensor):
        return [text for part in parts for text in part]
    vectors = torch.cat(list(parts)).float().cpu()
    if not vectors.isfinite().all():
        raise UserError("The model returned NaN or infinity. Try --trainer.precision 32-true.")
    return vectors.numpy()
