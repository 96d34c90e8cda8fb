"""Density estimators, from the distances to a point's nearest references."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .bank import Bank, float64_device, spans
from .options import MIN_KDIST, Estimator

_FIT_ELEMENTS = 2**22  # float64 distances held at a time


@dataclass(frozen=True, eq=False)
class Density:
    """What one estimator, at one k, needs to know about the references of a bank."""

    estimator: Estimator
    k: Tensor  # [G] neighbours that count: min(k, size - 1)
    kdist: Tensor  # [G, n] each reference's own k-distance
    weight: Tensor  # [G, n] 1 / kdist for SLOF, local reachability density for LOF

    def __getitem__(self, groups: slice) -> Self:
        return type(self)(self.estimator, self.k[groups], self.kdist[groups], self.weight[groups])

    def score(self, distances: Tensor, indices: Tensor) -> Tensor:
        """[N, G] scores from neighbours [N, G, K] listed nearest first, K >= k."""
        if self.estimator == "knn":
            return _kth(distances, self.k)
        weight = _mean_of_first(_look_up(self.weight, indices), self.k)
        if self.estimator == "slof":
            return weight * _kth(distances, self.k)
        return weight * _mean_reach(distances, indices, self.kdist, self.k)


def fit_density(
    bank: Bank, estimator: Estimator, k: int, own: tuple[Tensor, Tensor] | None
) -> Density:
    """`own` is `own_neighbors` at this k or a larger one. The k-NN distance needs none."""
    counts = (bank.sizes - 1).clamp_max(k)
    if own is None:
        unused = torch.ones_like(bank.sq_norms)
        return Density(estimator, counts, unused, unused)
    distances, indices = own
    own_counts = counts.to(distances.device)
    kdist = _kth(distances, own_counts).T  # [G, n]
    spread = kdist if estimator == "slof" else _mean_reach(distances, indices, kdist, own_counts).T
    tables = (table.float().contiguous().to(counts.device) for table in (kdist, 1 / spread))
    return Density(estimator, counts, *tables)


def own_neighbors(bank: Bank, k: int) -> tuple[Tensor, Tensor]:
    """Each reference's nearest others in its group: float64 distances and indices, [n, G, K]."""
    count, width, dim = bank.points.shape
    device = float64_device(bank.points.device)
    shape = (count, width, min(k, width - 1))
    squares = torch.empty(shape, dtype=torch.float64, device=device)
    indices = torch.empty(shape, dtype=torch.int64, device=device)
    for groups in spans(count, _FIT_ELEMENTS // (width * max(width, dim))):
        points = bank.points[groups].to(device).double()
        sq_norms = points.square().sum(-1)
        columns = sq_norms.masked_fill(bank.sq_norms[groups].isinf().to(device), torch.inf)
        for rows in spans(width, max(_FIT_ELEMENTS // width, 128)):
            block = torch.baddbmm(columns[:, None], points[:, rows], points.mT, alpha=-2)
            block.diagonal(rows.start, 1, 2).fill_(torch.inf)  # by index: a duplicate does count
            nearest, indices[groups, rows] = block.topk(shape[2], largest=False)
            squares[groups, rows] = nearest + sq_norms[:, rows, None]
    return squares.clamp_min_(0).sqrt_().transpose(0, 1), indices.transpose(0, 1)


def _kth(distances: Tensor, k: Tensor) -> Tensor:
    last = (k - 1)[:, None].expand(len(distances), -1, 1)
    return distances.gather(2, last).squeeze(2).clamp_min(MIN_KDIST)


def _mean_reach(distances: Tensor, indices: Tensor, kdist: Tensor, k: Tensor) -> Tensor:
    return _mean_of_first(torch.maximum(distances, _look_up(kdist, indices)), k)


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    return table.expand(len(indices), -1, -1).gather(2, indices)


def _mean_of_first(values: Tensor, k: Tensor) -> Tensor:
    counted = torch.arange(values.shape[2], device=k.device) < k[:, None]  # [G, K]
    return values.where(counted, 0).sum(2) / k
