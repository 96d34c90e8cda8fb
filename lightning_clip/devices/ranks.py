"""Running a model over images on every device of a job.

Lightning runs the whole command on each rank. The ranks share only the cache: they fill it
together, then all but rank 0 leave.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import chain
from typing import Self

import numpy as np
import pandas as pd
import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from lightning_clip.cache import Cache
from lightning_clip.config.run import Config, Precision
from lightning_clip.console import progress
from lightning_clip.data.datamodule import ShardDataModule
from lightning_clip.data.shards.addresses import addresses
from lightning_clip.devices import hardware
from lightning_clip.devices.launchers import device_count, find_launcher, job_shape
from lightning_clip.devices.trainers import quiet_trainer
from lightning_clip.devices.writer import CacheWriter
from lightning_clip.errors import UserError
from lightning_clip.models.base import ImageModule

FIRST_PASS = "LIGHTNING_CLIP_FIRST_PASS"  # tells the ranks that we start which passes are done
PATIENCE = timedelta(days=7)  # a rank may wait out another's download or slower share


class Ranks:
    """The processes of a job. Use it as a context, and call `fill` alike on every rank."""

    def __init__(self, config: Config, tolerates_bf16: bool = True) -> None:
        self.config = config
        self.precision = hardware.precision(config.trainer, tolerates_bf16)
        self.devices, self.num_nodes = job_shape(config.trainer)
        self.job = self._trainer()
        self.device = self.job.strategy.root_device
        self.passes = 0
        self.environ = os.environ.copy()

    @property
    def is_first(self) -> bool:
        return self.job.node_rank == 0 and self.job.local_rank == 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, fault: type[BaseException] | None, *_: object) -> None:
        launcher = self.job.strategy.launcher
        if fault is not None:
            for child in getattr(launcher, "procs", []):
                child.kill()
        elif self.job.world_size > 1 and distributed.is_initialized():
            distributed.destroy_process_group()
        for name in os.environ.keys() - self.environ.keys():  # so that a second run starts afresh
            del os.environ[name]

    def fill(
        self,
        caches: Sequence[Cache],
        rows: pd.DataFrame,
        load: Callable[[], ImageModule],
        description: str,
        precision: Precision | None = None,
    ) -> None:
        """Run the model on the rows that any of the caches lacks. Unreadable ones stay missing."""
        rows = rows.drop_duplicates("_digest")
        missing = np.any([cache.missing(rows["_digest"].tolist()) for cache in caches], axis=0)
        rows = rows[self._agree(missing)]
        if rows.empty:
            return
        module, data = load(), self.config.data
        _skip_weight_broadcast(module)
        images = ShardDataModule(
            addresses(rows), module.preprocess, module.resolution, data.batch_size, data.num_workers
        )
        with progress(description, len(rows)) as bar, hardware.exact_convolutions(self.device):
            trainer = self._trainer(CacheWriter(caches, bar), precision=precision)
            trainer.predict(module, datamodule=images, return_predictions=False)
        module.unload()
        with _collective():
            self.job.strategy.barrier()

    def _agree(self, missing: np.ndarray) -> np.ndarray:
        """Rank 0's view of what is missing: another run may be adding to the cache meanwhile."""
        this_pass, self.passes = self.passes, self.passes + 1
        if self.job.world_size == 1:
            return missing
        if not distributed.is_initialized():
            if self._starts_the_others():
                if not missing.any():
                    return missing  # no other rank is started until there is work for it
                os.environ[FIRST_PASS] = str(this_pass)
            if this_pass < int(os.environ.get(FIRST_PASS, 0)):
                return np.zeros_like(missing)
            strategy = self.job.strategy
            assert strategy.launcher is not None
            strategy.launcher.launch(strategy.setup_environment)
        with _collective():
            return _broadcast(missing)

    def _starts_the_others(self) -> bool:
        """Whether this is still the job's only process."""
        strategy = self.job.strategy
        assert isinstance(strategy, DDPStrategy) and strategy.cluster_environment is not None
        return self.num_nodes == 1 and not strategy.cluster_environment.creates_processes_externally

    def _trainer(self, *callbacks: Callback, precision: Precision | None = None) -> Trainer:
        is_distributed = device_count(self.devices) * self.num_nodes > 1
        # gloo also for GPUs: ranks send each other little, and NCCL would not notice a dead one.
        ddp = DDPStrategy(timeout=PATIENCE, process_group_backend="gloo")
        return quiet_trainer(
            accelerator=hardware.device_type(self.config.trainer),
            devices=self.devices,
            num_nodes=self.num_nodes,
            strategy=ddp if is_distributed else "auto",
            plugins=[find_launcher() or LightningEnvironment()],
            precision=precision or self.precision,
            callbacks=list(callbacks),
        )


def _skip_weight_broadcast(module: ImageModule) -> None:
    """Each rank has loaded the weights itself."""
    names = [name for name, _ in chain(module.named_parameters(), module.named_buffers())]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, names)


def _broadcast(mask: np.ndarray) -> np.ndarray:
    sizes = [torch.tensor(0) for _ in range(distributed.get_world_size())]
    distributed.all_gather(sizes, torch.tensor(len(mask)))
    if any(size != len(mask) for size in sizes):
        raise UserError("The ranks see different images. Put data and cache_dir on shared storage.")
    shared = torch.from_numpy(mask).to(torch.uint8)
    distributed.broadcast(shared, 0)
    return shared.bool().numpy()


@contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise UserError("Another rank stopped, and its output says why. Work is cached.") from error
