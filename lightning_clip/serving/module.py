"""A fitted method behind Lightning's predict loop."""

from collections.abc import Iterable
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor

from lightning_clip.methods.base import Method, Queries
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.guest import plain_float32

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
        return checked_scores(self._on_device[device], Queries(**fields))

    def predict_step(self, batch: QueryBatch) -> Tensor:
        return self(batch)


def checked_scores(method: Method, queries: Queries) -> Tensor:
    """[N, C], in float32 under a Trainer of any precision."""
    with plain_float32():
        scores = method.score(queries)
    if scores.ndim != 2 or len(scores) != len(queries.embeddings) or scores.isnan().any():
        raise UserError(f"{type(method).__name__}.score must return [N, C] scores without NaN.")
    return scores


def score(method: Method, batches: Iterable[Queries], trainer: Trainer) -> Tensor:
    """[N, C] on the CPU, computed on the trainer's device."""
    fields = ({k: v for k, v in vars(batch).items() if v is not None} for batch in batches)
    parts: Any = trainer.predict(ClassifierModule(method), fields)
    sizes = [len(part) for part in parts]
    scores = torch.empty(sum(sizes), parts[0].shape[1], dtype=parts[0].dtype)
    for rows in reversed(scores.split(sizes)):  # torch.cat would hold all scores twice
        rows.copy_(parts.pop())
    return scores
