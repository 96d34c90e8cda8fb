"""A fitted method behind Lightning's predict loop."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor

from lightning_clip.methods.base import Method, Queries
from lightning_clip.methods.running import blamed, checked_scores

QueryBatch = Tensor | Sequence[Tensor] | Mapping[str, Tensor]
"""Unit embeddings [B, D], alone or first in a tuple or list, or else the fields of `Queries`."""


class ClassifierModule(LightningModule):
    def __init__(self, method: Method, class_count: int | None = None) -> None:
        super().__init__()
        self.method, self.class_count = method, class_count
        self._on_device: dict[torch.device, Method] = {}

    def forward(self, batch: QueryBatch) -> Tensor:  # -> scores [B, C]
        batch = batch[0] if isinstance(batch, Sequence) else batch
        fields = {"embeddings": batch} if isinstance(batch, Tensor) else batch
        fields = {name: v.float() if v.is_floating_point() else v for name, v in fields.items()}
        device = fields["embeddings"].device
        if device not in self._on_device:
            with blamed(self.method, f"moving to {device}"):
                self._on_device[device] = self.method.to(device)
        return checked_scores(self._on_device[device], Queries(**fields), self.class_count)

    def predict_step(self, batch: QueryBatch) -> Tensor:
        return self(batch)


def score(
    method: Method, batches: Iterable[Queries], trainer: Trainer, class_count: int | None = None
) -> Tensor:
    """[N, C] on the CPU, computed on the trainer's device."""
    fields = ({k: v for k, v in vars(batch).items() if v is not None} for batch in batches)
    parts: Any = trainer.predict(ClassifierModule(method, class_count), fields)
    return joined_rows(parts)


def joined_rows(parts: list[Tensor]) -> Tensor:
    """On the CPU. It empties `parts` as it goes, whereas torch.cat would hold all rows twice."""
    if len(parts) == 1:
        return parts.pop().cpu()
    sizes = [len(part) for part in parts]
    joined = torch.empty(sum(sizes), parts[0].shape[1], dtype=parts[0].dtype, device="cpu")
    for rows in reversed(joined.split(sizes)):
        rows.copy_(parts.pop())
    return joined
