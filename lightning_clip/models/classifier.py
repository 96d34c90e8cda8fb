"""A fitted method behind Lightning's predict loop."""

from collections.abc import Iterable

import torch
from lightning import LightningModule, Trainer
from lightning.fabric.plugins.precision.utils import _DtypeContextManager
from torch import Tensor

from lightning_clip.errors import UserError
from lightning_clip.methods.base import Method, Queries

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
            scores = self._on_device[device].score(Queries(**fields))
        if scores.ndim != 2 or len(scores) != len(fields["embeddings"]) or scores.isnan().any():
            name = type(self.method).__name__
            raise UserError(f"{name}.score must return [N, C] scores without NaN.")
        return scores

    def predict_step(self, batch: QueryBatch) -> Tensor:
        return self(batch)


def score(method: Method, batches: Iterable[Queries], trainer: Trainer) -> Tensor:
    """[N, C] on the CPU, computed on the trainer's device."""
    fields = ({k: v for k, v in vars(batch).items() if v is not None} for batch in batches)
    return torch.cat(trainer.predict(ClassifierModule(method), fields))  # type: ignore[arg-type]
