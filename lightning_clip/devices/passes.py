"""One pass of a model over images, on the devices of one machine."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from lightning_clip.apart import run_apart
from lightning_clip.cache import Cache
from lightning_clip.config.data import DataConfig
from lightning_clip.config.run import Precision
from lightning_clip.console import log, progress, quiet_lightning
from lightning_clip.data.datamodule import ShardDataModule, share
from lightning_clip.data.shards.addresses import Address
from lightning_clip.devices.trainers import quiet_trainer
from lightning_clip.devices.writer import CacheWriter
from lightning_clip.errors import UserError
from lightning_clip.guest import exact_convolutions, plain_float32
from lightning_clip.models.base import ImageModule

PATIENCE = timedelta(days=7)  # a rank may wait out another's download or slower share
OUTER_JOB = (
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_", "SLURM_"),
)
"""How the variables start by which Lightning would take our ranks for those of another job."""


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
