"""References as the backends read them: mapped, and stacked by similar size."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .geometry import log_map, unit_rows
from .options import Metric

_FIT_ELEMENTS = 2**19  # float64 values mapped at a time


@dataclass(frozen=True, eq=False)
class Bank:
    """G groups padded to a common size n, at most twice their own."""

    groups: Tensor  # [G] positions in the caller's list
    sizes: Tensor  # [G]
    points: Tensor  # [G, n, d] tangent vectors, or unit rows for the chord metric; padding is 0
    sq_norms: Tensor  # [G, n]; padding is inf, which puts it infinitely far from every query
    means: Tensor | None  # [G, d] unit; None for the chord metric

    @property
    def width(self) -> int:
        return self.points.shape[1]

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, groups: slice) -> Self:
        return type(self)(*(None if part is None else part[groups] for part in self._parts()))

    def to(self, device: torch.device | str) -> Self:
        return type(self)(*(None if part is None else part.to(device) for part in self._parts()))  # type: ignore[arg-type]

    def _parts(self) -> list:
        return [getattr(self, field.name) for field in fields(self)]


def spans(total: int, step: int) -> Iterator[slice]:
    """Cut range(total) into slices of `step`, or of 1 if `step` is less."""
    step = max(step, 1)
    return (slice(start, min(start + step, total)) for start in range(0, total, step))


def float64_device(device: torch.device) -> torch.device:
    """Where to do float64 work for tensors on `device`; Apple GPUs have no such type."""
    return torch.device("cpu") if device.type == "mps" else device


def build_banks(references: Sequence[Tensor], metric: Metric) -> list[Bank]:
    """One bank for each power of two that the group sizes round up to."""
    by_width = defaultdict(list)
    for group, rows in enumerate(references):
        by_width[(len(rows) - 1).bit_length()].append(group)
    return [_build_bank(references, groups, metric) for groups in by_width.values()]


def _build_bank(references: Sequence[Tensor], groups: list[int], metric: Metric) -> Bank:
    device = references[0].device
    members = [references[group].detach().to(device, torch.float32) for group in groups]
    points = pad_sequence(members, batch_first=True).to(float64_device(device))
    count, width, dim = points.shape
    sizes = torch.tensor([len(rows) for rows in members], device=points.device)
    real = torch.arange(width, device=points.device) < sizes[:, None]  # [G, n]
    _check_rows(points, real, groups)

    means = points.new_empty(count, dim) if metric == "tangent" else None
    sq_norms = points.new_empty(count, width)
    for some in spans(count, _FIT_ELEMENTS // (width * dim)):
        mapped = unit_rows(points[some].double()).nan_to_num_(0.0)
        if means is not None:
            mean = _mean_direction(mapped, groups[some])
            mapped, _ = log_map(mapped, mean[:, None])
            means[some] = mean
        points[some] = mapped
        sq_norms[some] = mapped.square().sum(-1)
    sq_norms.masked_fill_(~real, torch.inf)
    return Bank(torch.tensor(groups), sizes, points, sq_norms, means).to(device)


def _check_rows(points: Tensor, real: Tensor, groups: list[int]) -> None:
    peak = torch.maximum(points.amax(-1), -points.amin(-1))
    broken = real & ~(peak.isfinite() & (peak > 0))
    if broken.any():
        group, row = broken.nonzero()[0].tolist()
        raise ValueError(
            f"references[{groups[group]}] row {row} is zero or not finite, so it has no "
            "direction. Remove it."
        )


def _mean_direction(units: Tensor, groups: list[int]) -> Tensor:
    total = units.sum(1)  # [G, d]
    length = torch.linalg.vector_norm(total, dim=-1, keepdim=True)
    if length.min() < 1e-6:
        raise ValueError(
            f"The rows of references[{groups[int(length.argmin())]}] cancel out, so the group "
            "has no mean to take a tangent space at. Use metric='chord'."
        )
    return total / length
