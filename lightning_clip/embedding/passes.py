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
from itertools import chain
from math import ceil
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from lightning_clip.config.run import DataConfig, Precision, TrainerConfig
from lightning_clip.data.datamodule import Batch, ShardDataModule, share
from lightning_clip.data.shards.index import Address
from lightning_clip.embedding import hardware
from lightning_clip.models.base import ImageModule, Output
from lightning_clip.utils.apart import run_apart
from lightning_clip.utils.cache import Cache, Values
from lightning_clip.utils.console import log, progress, quiet_lightning
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.guest import exact_convolutions, plain_float32

PATIENCE = timedelta(days=7)  # a rank may wait out another's download or slower share
OUTER_JOB = (
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_", "SLURM_"),
)
"""How the variables start by which Lightning would take our ranks for those of another job."""

FLUSH_SECONDS = 20  # all that a killed run loses
FLUSH_IMAGES = 8192


@dataclass(frozen=True)
class Pass:
    load: Callable[[], ImageModule]
    images: Sequence[Address]
    caches: Sequence[Cache]
    devices: list[torch.device]
    cores: int  # for all the devices together
    precision: Precision
    data: DataConfig
    description: str
    total: int  # the images of the whole job, for the progress bar

    def run(self) -> None:
        if len(self.devices) == 1:
            self._predict(quiet_trainer(self.devices, precision=self.precision))
            return
        # Lightning starts a rank by running the program again, so the pass gets one of its own.
        environment = {k: v for k, v in os.environ.items() if not k.startswith(OUTER_JOB)}
        if status := run_apart(self._run_rank, environment, __name__):
            raise UserError(
                f"A rank was stopped (status {status}), perhaps for lack of memory. Lower "
                "trainer.devices or data.batch_size, and run again: finished work is kept."
            )

    @quiet_lightning()
    def _run_rank(self) -> None:
        # gloo also for GPUs: ranks send each other little, and NCCL would not notice a dead one.
        ddp = DDPStrategy(timeout=PATIENCE, process_group_backend="gloo")
        trainer = quiet_trainer(self.devices, strategy=ddp, precision=self.precision)
        if trainer.local_rank:
            log.setLevel(logging.ERROR)
        launcher: Any = ddp.launcher
        launcher.launch(lambda: None)  # now, so that all ranks load the model at the same time
        self._predict(trainer)
        for other in launcher.procs:
            other.wait()

    def _predict(self, trainer: Trainer) -> None:
        """One device's share."""
        cores = max(self.cores // len(self.devices), 1)
        with plain_float32(), exact_convolutions(), _threads_within(cores):
            module = self.load()
            _skip_weight_broadcast(module)
            images = ShardDataModule(
                self.images,
                module.preprocess,
                self.data.batch_size,
                self.data.num_workers,
                cores,
            )
            with progress(self.description, self.total) as bar:
                own = share(self.images, trainer.global_rank, trainer.world_size)
                pace = self.total / max(len(own), 1)
                trainer.callbacks.append(CacheWriter(self.caches, bar, pace))  # type: ignore[attr-defined]
                trainer.predict(module, datamodule=images, return_predictions=False)
        module.unload()


@contextmanager
def _threads_within(cores: int) -> Iterator[None]:
    """torch counts the machine's cores, whatever a container or other ranks leave of them."""
    with ExitStack() as undo:
        if (before := torch.get_num_threads()) > cores:
            undo.callback(torch.set_num_threads, before)
            torch.set_num_threads(cores)
        yield


def _skip_weight_broadcast(module: ImageModule) -> None:
    """Each rank has loaded the weights itself."""
    names = [name for name, _ in chain(module.named_parameters(), module.named_buffers())]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, names)


def quiet_trainer(devices: list[torch.device], **options: Any) -> Trainer:
    """It writes no logs, checkpoints or bars, and knows of no torchrun or SLURM around it."""
    kind = devices[0].type
    return Trainer(
        accelerator=kind,
        devices=[device.index for device in devices] if kind == "cuda" else len(devices),
        plugins=[LightningEnvironment()],
        callbacks=[_StopAtSigterm()],
        barebones=True,
        use_distributed_sampler=False,
        **options,
    )


def single_device_trainer(config: TrainerConfig) -> Trainer:
    """The first device alone, in float32, even inside a job of many ranks."""
    return quiet_trainer([hardware.launched_device(config, local_rank=0)])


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
        # Left on the device, so that it need not wait for a copy.
        self.batches.append([outputs] if isinstance(outputs, Tensor) else outputs)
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
