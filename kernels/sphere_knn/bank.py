"""References as the backends read them: mapped, and stacked by similar size."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .geometry import log_map
from .rules import Metric

_MAP_ELEMENTS = 2**19  # float64 values mapped at a time


class PerGroup:
    """A dataclass whose tensors all have one entry per group."""

    def __getitem__(self, groups: slice) -> Self:
        return self._apply(lambda tensor: tensor[groups])

    def to(self, device: torch.device) -> Self:
        return self._apply(lambda tensor: tensor.to(device))

    def _apply(self, change: Callable[[Tensor], Tensor]) -> Self:
        parts = vars(self).values()
        return type(self)(*(change(part) if torch.is_tensor(part) else part for part in parts))


@dataclass(frozen=True, eq=False)
class Bank(PerGroup):
    """G groups padded to a common width n, less than twice their own size."""

    metric: Metric
    groups: Tensor  # [G] positions in the caller's list
    sizes: Tensor  # [G]
    means: Tensor  # [G, d] unit; zero for the chord metric
    points: Tensor  # [G, n, d] tangent vectors, or unit rows for the chord metric; padding is 0
    sq_norms: Tensor  # [G, n]; padding is inf, which puts it last for every query

    @property
    def width(self) -> int:
        return self.points.shape[1]

    def __len__(self) -> int:
        return self.points.shape[0]


def spans(total: int, step: int) -> Iterator[slice]:
    """Cut range(total) into slices of `step`, or of 1 if `step` is less."""
    step = max(step, 1)
    return (slice(start, min(start + step, total)) for start in range(0, total, step))


def float64_device(device: torch.device) -> torch.device:
    """Where to do float64 work for tensors on `device`; Apple GPUs have no such type."""
    return torch.device("cpu") if device.type == "mps" else device


def build_banks(references: Sequence[Tensor], metric: Metric) -> list[Bank]:
    """One bank for each power of two that the group sizes round up to."""
    by_power = defaultdict(list)
    for group, rows in enumerate(references):
        by_power[(len(rows) - 1).bit_length()].append(group)
    return [_build_bank(references, groups, metric) for groups in by_power.values()]


def _build_bank(references: Sequence[Tensor], groups: list[int], metric: Metric) -> Bank:
    home = references[0].device
    device = float64_device(home)
    members = [references[group].detach().to(device, torch.float32) for group in groups]
    points = pad_sequence(members, batch_first=True)
    count, width, dim = points.shape
    sizes = torch.tensor([len(rows) for rows in members], device=device)
    positions = torch.tensor(groups, device=device)
    means, sq_norms = points.new_zeros(count, dim), points.new_ones(count, width)
    bank = Bank(metric, positions, sizes, means, points, sq_norms)

    real = torch.arange(width, device=device) < sizes[:, None]  # [G, n]
    _reject_broken_rows(bank, real)
    for some in spans(count, _MAP_ELEMENTS // (width * dim)):
        _map_in_place(bank[some])
    sq_norms.masked_fill_(~real, torch.inf)
    return bank.to(home)


def _reject_broken_rows(bank: Bank, real: Tensor) -> None:
    peak = torch.maximum(bank.points.amax(2), -bank.points.amin(2))
    broken = real & ~(peak.isfinite() & (peak > 0))
    if broken.any():
        group, row = broken.nonzero()[0].tolist()
        raise ValueError(
            f"Row {row} of references[{bank.groups[group]}] is zero or not finite, so it has no "
            "direction. Remove it."
        )


def _map_in_place(bank: Bank) -> None:
    """Turn raw rows into unit rows or tangent vectors, working in float64."""
    pieces = list(spans(bank.width, _MAP_ELEMENTS // bank.means.shape[1]))

    def units(rows: slice) -> Tensor:
        points = bank.points[:, rows].double()  # whose squares neither overflow nor vanish
        lengths = torch.linalg.vector_norm(points, dim=2, keepdim=True)
        return points.div_(lengths.clamp_min_(1e-300))  # padding stays zero

    if bank.metric == "chord":
        for rows in pieces:
            bank.points[:, rows] = units(rows)
        return

    totals = torch.stack([units(rows).sum(1) for rows in pieces]).sum(0)  # [G, d]
    lengths = torch.linalg.vector_norm(totals, dim=1)
    if lengths.min() < 1e-6:
        raise ValueError(
            f"The rows of references[{bank.groups[lengths.argmin()]}] cancel out, so there is no "
            "mean to take a tangent space at. Use metric='chord'."
        )
    means = totals / lengths[:, None]
    bank.means.copy_(means)
    for rows in pieces:
        bank.points[:, rows], angles = log_map(units(rows), means[:, None])
        bank.sq_norms[:, rows] = angles.square()
