"""One pass of a model over images: its Trainer, and the writer that fills the cache."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import pyarrow as pa
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from lightning_clip.config.run import DataConfig, Precision, TrainerConfig
from lightning_clip.data.batches import CPU_BATCH_SIZE, GPU_BATCH_SIZE, Batch, Stream, image_loader
from lightning_clip.embedding import hardware
from lightning_clip.models.base import ImageModule, Output
from lightning_clip.utils.apart import run_apart
from lightning_clip.utils.cache import Cache, Values
from lightning_clip.utils.console import log, progress, quiet_lightning
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.guest import exact_convolutions, plain_float32
from lightning_clip.utils.launchers import own_cores

PATIENCE = timedelta(days=7)  # a rank may wait out another's download or slower share
OUTER_JOB = {"LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT"}
"""The variables by which Lightning would take our ranks for those of another job."""
AFTER_A_STOP = (
    "perhaps for lack of memory. Lower trainer.devices or data.batch_size, and run again: "
    "finished work is kept."
)

FLUSH_SECONDS = 20  # all that a killed run loses
FLUSH_IMAGES = 8192


@dataclass(frozen=True)
class Pass:
    load: Callable[[], ImageModule]
    rows: pa.Table  # of `as_rows`, with the caches' keys
    caches: Sequence[Cache]
    devices: list[torch.device]
    precision: Precision
    data: DataConfig
    description: str
    total: int  # the images of the whole job, for the progress bar
    stream: Stream | None = None

    def run(self) -> None:
        cores = own_cores(len(self.devices))
        if len(self.devices) == 1:
            with _threads_within(cores):
                self._predict()
            return
        # Lightning starts a rank by running the program again, so the pass gets one of its own.
        environment = {name: os.environ[name] for name in os.environ.keys() - OUTER_JOB}
        environment["OMP_NUM_THREADS"] = str(min(cores, torch.get_num_threads()))
        if status := run_apart(self._run_rank, environment, __name__):
            raise UserError(f"A rank was stopped (status {status}), {AFTER_A_STOP}")

    @quiet_lightning()
    def _run_rank(self) -> None:
        if LightningEnvironment().local_rank():
            log.setLevel(logging.ERROR)
        # gloo also for GPUs: ranks send each other little, and NCCL would not notice a dead one.
        ddp = DDPStrategy(timeout=PATIENCE, process_group_backend="gloo")
        self._predict(ddp)
        try:
            ddp.barrier()  # the others are stopped once rank 0 has left
        except RuntimeError as error:
            raise UserError(f"A rank was stopped, {AFTER_A_STOP}") from error

    def _predict(self, strategy: DDPStrategy | str = "auto") -> None:
        writer = CacheWriter(self.caches, self.description, self.total)
        precision = hardware.of_floats(self.precision)
        trainer = quiet_trainer(self.devices, writer, strategy=strategy, precision=precision)
        with plain_float32(), exact_convolutions():
            module = self.load()
            sizes = self.data.batch_size or self._batch_size(), self.data.num_workers
            # An unreadable image stays out of the cache, which is how the run learns of it.
            loader = image_loader(
                self.rows,
                module.preprocess,
                trainer,
                *sizes,
                drops_unreadable=True,
                stream=self.stream,
            )
            trainer.predict(module, loader, return_predictions=False)
        module.unload()

    def _batch_size(self) -> int | None:
        """In int8, each thread encodes a part of the batch by itself."""
        if self.precision == "int8":
            return min(CPU_BATCH_SIZE * torch.get_num_threads(), GPU_BATCH_SIZE)
        return None


@contextmanager
def _threads_within(cores: int) -> Iterator[None]:
    """torch counts the machine's cores, whatever a container or other ranks leave of them."""
    with ExitStack() as undo:
        if (before := torch.get_num_threads()) > cores:
            undo.callback(torch.set_num_threads, before)
            torch.set_num_threads(cores)
        yield


def quiet_trainer(devices: list[torch.device], *callbacks: Callback, **options: Any) -> Trainer:
    """It writes no logs, checkpoints or bars, and knows of no torchrun or SLURM around it."""
    kind = devices[0].type
    return Trainer(
        accelerator=kind,
        devices=[device.index for device in devices] if kind == "cuda" else len(devices),
        plugins=[LightningEnvironment()],
        callbacks=[_StopAtSigterm(), *callbacks],
        barebones=True,
        use_distributed_sampler=False,
        **options,
    )


def single_device_trainer(config: TrainerConfig) -> Trainer:
    """The first device alone, in float32, even inside a job of many ranks."""
    device = hardware.launched_device(config, local_rank=0)
    return quiet_trainer([device], inference_mode=False)  # so a method may turn gradients on


class _StopAtSigterm(Callback):
    """Lightning's handler never stops a predict loop. It restores the earlier one at the end."""

    def setup(self, *_: Any, **__: Any) -> None:
        self.earlier = signal.getsignal(signal.SIGTERM)

    def on_predict_start(self, *_: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            is_callers = self.earlier not in (signal.SIG_DFL, None)
            signal.signal(signal.SIGTERM, self.earlier if is_callers else _exit)


def _exit(number: int, _: object) -> None:
    sys.exit(128 + number)


class CacheWriter(BasePredictionWriter):
    """Each rank adds its own files to the caches, every few seconds and when it is stopped."""

    def __init__(self, caches: Sequence[Cache], description: str, total: int) -> None:
        super().__init__("batch")  # with "epoch", Lightning would keep every output until the end
        self.caches = caches
        self.new_bar = partial(progress, description, total)
        self.open = ExitStack()

    def on_predict_start(self, *_: Any) -> None:
        self._reset()
        self.bar = self.open.enter_context(self.new_bar())
        self.open.callback(self._flush)

    def write_on_batch_end(
        self, trainer: Trainer, _: Any, outputs: Any, __: Any, batch: Batch, number: int, *___: Any
    ) -> None:
        if batch["keys"]:
            self.keys += batch["keys"]
            # Left on the device, so that it need not wait for a copy.
            self.batches.append([outputs] if isinstance(outputs, Tensor) else outputs)
        done = self.bar.total * (number + 1) // trainer.num_predict_batches[0]
        self.bar.update(done - self.bar.n)
        if len(self.keys) >= FLUSH_IMAGES or time.monotonic() >= self.deadline:
            self._flush()

    def on_predict_end(self, *_: Any) -> None:
        self.open.close()

    def on_exception(self, *_: Any) -> None:
        with suppress(Exception):  # the first fault is the one to report
            self.open.close()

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
    return refuse_nan(torch.cat(list(parts)).float().cpu()).numpy()


def refuse_nan(vectors: Tensor) -> Tensor:
    if not vectors.isfinite().all():
        raise UserError("The model returned NaN or infinity. Try --trainer.precision 32-true.")
    return vectors
