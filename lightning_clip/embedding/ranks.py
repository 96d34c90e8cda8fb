"""Running a model over images on every device of a job.

torchrun and srun run the whole command once for each device. These ranks share only the cache: they
fill it together, then all but rank 0 leave. A plain process with several devices has Lightning
start ranks for each pass over the images, and these run nothing but that pass.

A launcher's ranks are not joined by Lightning's DDP. They must agree on the work before a model
loads, often there is none, and Lightning would leave a process group behind in the caller.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import count
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import distributed

from lightning_clip.config.run import Config, Precision, TrainerConfig
from lightning_clip.data.batches import Stream, as_rows, share
from lightning_clip.data.shards.index import ADDRESS_COLUMNS
from lightning_clip.embedding import hardware
from lightning_clip.embedding.passes import PATIENCE, Pass
from lightning_clip.models.base import ImageModule
from lightning_clip.utils.cache import Cache
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.guest import is_guest
from lightning_clip.utils.launchers import Place, launched_place, meeting_point

_meetings = count()


class Ranks:
    """The processes of a job. Use it as a context, and make the same calls on every rank."""

    def __init__(self, config: Config, precision: Precision = "32-true") -> None:
        self.config = config
        self.precision = precision
        self.place, self.devices = _job_shape(config.trainer)
        self.device = self.devices[0]
        self.is_first = self.place.rank == 0
        self._groups = ExitStack()

    def __enter__(self) -> Self:
        if self.place.size > 1:
            self._group = self._groups.enter_context(_process_group(self.place))
        return self

    def __exit__(self, *_: object) -> None:
        self._groups.close()

    def fill(
        self,
        caches: Sequence[Cache],
        rows: pd.DataFrame,
        load: Callable[[], ImageModule],
        description: str,
        precision: Precision | None = None,
    ) -> None:
        """Run the model on the rows that any of the caches lacks. Unreadable ones stay missing.

        With several devices, `load` is pickled.
        """
        rows = rows.drop_duplicates("_digest")
        missing = np.any([cache.missing(rows["_digest"].tolist()) for cache in caches], axis=0)
        self.run(caches, rows, missing, load, description, precision)

    def run(
        self,
        caches: Sequence[Cache],
        rows: pd.DataFrame,
        chosen: np.ndarray,
        load: Callable[[], ImageModule],
        description: str,
        precision: Precision | None = None,
        stream: Stream | None = None,
    ) -> None:
        """Run the model on the rows that rank 0 has `chosen` [N]."""
        rows = rows[self._agree(chosen)].sort_values(ADDRESS_COLUMNS)
        if len(own := share(rows, self.place.rank, self.place.size)):
            Pass(
                load=load,
                rows=as_rows(own.assign(key=own["_digest"])),
                caches=caches,
                devices=self.devices[: len(own)],
                precision=precision or self.precision,
                data=self.config.data,
                description=description,
                total=len(rows),
                stream=stream,
            ).run()
        if self.place.size > 1:
            with _collective():
                distributed.all_reduce(torch.zeros(1), group=self._group)  # waits for all

    def _agree(self, missing: np.ndarray) -> np.ndarray:
        """Rank 0's view of what is missing: another run may be adding to the cache meanwhile."""
        if self.place.size == 1:
            return missing
        sizes = [torch.tensor(0) for _ in range(self.place.size)]
        shared = torch.from_numpy(missing).to(torch.uint8)
        with _collective():
            distributed.all_gather(sizes, torch.tensor(len(missing)), self._group)
            if any(size != len(missing) for size in sizes):
                raise UserError(
                    "The ranks see different images. Put data and cache_dir on shared storage."
                )
            distributed.broadcast(shared, 0, self._group)
        return shared.bool().numpy()


def _job_shape(config: TrainerConfig) -> tuple[Place, list[torch.device]]:
    """This process's place, and its own devices."""
    if place := launched_place():
        _check_launched(config, place)
        return place, [hardware.launched_device(config, place.local_rank)]
    if is_guest.get() and "devices" not in config.model_fields_set:
        config = config.model_copy(update={"devices": 1})
    nodes = config.num_nodes or 1
    if nodes > 1 and not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= os.environ.keys():
        raise UserError(
            f"trainer.num_nodes is {nodes}, but no launcher started the other nodes. Use srun or "
            "torchrun, or give each node MASTER_ADDR, MASTER_PORT and NODE_RANK."
        )
    rank = int(os.environ["NODE_RANK"]) if nodes > 1 else 0
    return Place(rank, size=nodes, nodes=nodes), hardware.devices(config)


def _check_launched(config: TrainerConfig, place: Place) -> None:
    asked = len(config.devices) if isinstance(config.devices, list) else config.devices
    if asked not in ("auto", place.per_node) or config.num_nodes not in (None, place.nodes):
        raise UserError(
            f"The launcher started {place.size} ranks on {place.nodes} node(s), but "
            "trainer.devices and trainer.num_nodes ask for another shape. Leave both out."
        )


@contextmanager
def _process_group(place: Place) -> Iterator[distributed.ProcessGroup | None]:
    """For one call of the API, or one command."""
    group: Any = None  # the default one
    with _collective():
        if distributed.is_initialized():  # by the caller, whose group stays as it is
            group = distributed.new_group(timeout=PATIENCE, backend="gloo")
        else:
            store = distributed.PrefixStore(f"lightning_clip/{next(_meetings)}", _store(place))
            distributed.init_process_group(
                "gloo", timeout=PATIENCE, world_size=place.size, rank=place.rank, store=store
            )
    try:
        yield group
    finally:
        distributed.destroy_process_group(group)


@cache
def _store(place: Place) -> distributed.Store:
    """Where ranks find each other. It stays open, since one may reach a second call early."""
    host, port = meeting_point()
    url = f"tcp://{f'[{host}]' if ':' in host else host}:{port}"
    return next(distributed.rendezvous(url, place.rank, place.size, timeout=PATIENCE))[0]


@contextmanager
def _collective() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise UserError("Another rank stopped, and its output says why. Work is cached.") from error
