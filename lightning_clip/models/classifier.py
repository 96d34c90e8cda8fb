"""A fitted method behind Lightning's predict loop."""

from collections.abc import Iterator

import torch
from lightning import LightningModule, Trainer
from lightning.fabric.plugins.precision.utils import _DtypeContextManager
from torch import Tensor

from lightning_clip.errors import UserError
from lightning_clip.methods.base import Method, Queries

BATCH_SIZE = 8192

QueryBatch = Tensor | dict[str, Tensor]
"""Unit embeddings [B, D], or the fields of `Queries`."""


class ClassifierModule(LightningModule):
    def __init__(self, method: Method) -> None:
        super().__init__()
        self.method = method
        self._on_device: dict[torch.device, Method] = {}

    def forward(self, batch: QueryBatch) -> Tensor:  # -> scores [B, C]
        fields = {"embeddings": batch} if isinstance(batch, Tensor) else batch
        fields = {name: v.float() if v.is_floating_point() else v for name, v in fields.items()}
        device = fields["embeddings"].device
        if device not in self._on_device:
            self._on_device[device] = self.method.to(device)
        # Scores stay in float32 under a Trainer of any precision.
        with torch.autocast(device.type, enabled=False), _DtypeContextManager(torch.float32):
            return self._on_device[device].score(Queries(**fields))

    def predict_step(self, batch: QueryBatch) -> Tensor:
        return self(batch)


def score(method: Method, queries: Queries, trainer: Trainer) -> Tensor:
    """[N, C] on the CPU, computed on the trainer's device."""
    scores = torch.cat(trainer.predict(ClassifierModule(method), _batches(queries)))  # type: ignore[arg-type]
    if scores.ndim != 2 or len(scores) != len(queries.embeddings) or scores.isnan().any():
        raise UserError(f"{type(method).__name__}.score must return [N, C] scores without NaN.")
    return scores


def _batches(queries: Queries) -> Iterator[QueryBatch]:
    fields = {name: value for name, value in vars(queries).items() if value is not None}
    for start in range(0, len(queries.embeddings), BATCH_SIZE):
        yield {name: value[start : start + BATCH_SIZE] for name, value in fields.items()}
