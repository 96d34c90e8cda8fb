"""What a classifier may carry beside its method, and how that is saved.

A part is a frozen dataclass whose fields are tensors or plain JSON values. It knows a class by its
index, since classes may be renamed. Its maths is plain torch, so that `export` can trace it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from pkgutil import resolve_name
from typing import Any, Self

import torch
from torch import Tensor

from lightning_clip.methods.storage import Description, Tensors

KINDS: dict[str, str] = {
    "probabilities": "probabilities:Probabilities",
    "recall": "operating_points:Recall",
    "abstention": "operating_points:Abstention",
    "unfamiliar": "unfamiliar:Unfamiliar",
    "training_mix": "drift:TrainingMix",
}
"""The name under which a part is saved, and its module:Class in this package.

Saved classifiers hold these names and those of the fields, so neither may change.
"""


@dataclass(frozen=True)
class Part:
    def tensors(self) -> Tensors:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> Self:
        moved: dict[str, Any] = {name: value.to(device) for name, value in self.tensors().items()}
        return replace(self, **moved)


def pack_parts(parts: Iterable[Part]) -> tuple[Description, Tensors]:
    """Each part's plain values by its name, and all tensors, named like @unfamiliar.centres."""
    names = {f"{__package__}.{path}": name for name, path in KINDS.items()}
    values, tensors = {}, {}
    for part in parts:
        name, own = names[f"{type(part).__module__}:{type(part).__name__}"], part.tensors()
        values[name] = {f.name: getattr(part, f.name) for f in fields(part) if f.name not in own}
        for field, tensor in own.items():
            tensors[f"@{name}.{field}"] = tensor.detach().cpu().contiguous().clone()
    return values, tensors


def unpack_parts(values: Description, tensors: Tensors) -> tuple[Part, ...]:
    parts = []
    for name, plain in values.items():
        prefix = f"@{name}."
        own = {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
        parts.append(resolve_name(f"{__package__}.{KINDS[name]}")(**plain, **own))
    return tuple(parts)
