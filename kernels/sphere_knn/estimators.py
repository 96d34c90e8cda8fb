"""Density estimators, from the distances to a point's nearest references."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .bank import Bank, PerGroup, float64_device, spans
from .rules import MIN_KDIST, Estimator

_FIT_ELEMENTS = 2**22  # float64 values held at a time


@dataclass(frozen=True, eq=False)
class Density(PerGroup):
    """What one estimator, at one k, needs to know about the references of a bank."""

    estimator: Estimator
    max_k: int
    k: Tensor  # [G] neighbours that count: min(k, size - 1)
    kdist: Tensor  # [G, n] each reference's own k-distance
    weight: Tensor  # [G, n] 1 / kdist for SLOF, local reachability density for LOF
    all_count: bool = False  # whether every group's k is known to be `max_k`

    def score(self, distances: Tensor, indices: Tensor) -> Tensor:
        """[N, G] scores from at least `max_k` neighbours [N, G, K], listed nearest first."""
        k = None if self.all_count and distances.shape[2] == self.max_k else self.k
        if self.estimator == "knn":
            return _kth(distances, k)
        weight = _mean_of_first(_look_up(self.weight, indices), k)
        if self.estimator == "slof":
            return weight * _kth(distances, k)
        return weight * _mean_reach(distances, indices, self.kdist, k)


def fit_density(bank: Bank, estimator: Estimator, k: int) -> Density:
    """Measure each reference against its own group, in float64. Groups need two references."""
    kdist, weight = torch.ones_like(bank.sq_norms), torch.ones_like(bank.sq_norms)
    counts = (bank.sizes - 1).clamp_max(k)
    max_k = min(k, bank.width - 1)
    density = Density(estimator, max_k, counts, kdist, weight, bool((counts == max_k).all()))
    if estimator == "knn":  # it reads neither table, so skip the n^2 work
        return density

    _, width, dim = bank.points.shape
    device = float64_device(bank.points.device)
    for groups in spans(len(bank), _FIT_ELEMENTS // (width * max(width, dim))):
        distances, indices = _own_neighbors(bank[groups].to(device), density.max_k)
        part = density_from(distances, indices, counts[groups].to(device), estimator)
        kdist[groups], weight[groups] = part.kdist, part.weight
    return density


def density_from(distances: Tensor, indices: Tensor, k: Tensor, estimator: Estimator) -> Density:
    """From each reference's nearest others [n, G, K], of which k [G] count."""
    kdist = _kth(distances, k).T  # [G, n]
    spread = _mean_reach(distances, indices, kdist, k).T if estimator == "lof" else kdist
    kdist, weight = (table.float().contiguous() for table in (kdist, spread.reciprocal()))
    return Density(estimator, distances.shape[2], k, kdist, weight)


def _own_neighbors(bank: Bank, k: int) -> tuple[Tensor, Tensor]:
    """Distances and indices [n, G, k] of each reference's nearest others."""
    points = bank.points.double()
    # Recomputed for the extra digits, except for zero vectors: padding, or a mean's antipode.
    sq_norms = torch.linalg.vector_norm(points, dim=2).square_()
    sq_norms = sq_norms.where(sq_norms > 0, bank.sq_norms)
    squares = points.new_empty(len(bank), bank.width, k)
    indices = torch.empty_like(squares, dtype=torch.int64)
    for rows in spans(bank.width, max(_FIT_ELEMENTS // bank.width, 256)):
        block = torch.baddbmm(sq_norms[:, None], points[:, rows], points.mT, alpha=-2)
        block.diagonal(rows.start, 1, 2).fill_(torch.inf)  # by index, so that a duplicate counts
        squares[:, rows], indices[:, rows] = block.topk(k, largest=False)
    distances = squares.add_(sq_norms[..., None]).clamp_min_(0).sqrt_()
    return distances.transpose(0, 1), indices.transpose(0, 1)


def _kth(distances: Tensor, k: Tensor | None) -> Tensor:
    """[N, G, K] -> [N, G] k-distances, with each group's own k [G]. None stands for K."""
    return _entry(distances, k).clamp_min(MIN_KDIST)


def _mean_reach(distances: Tensor, indices: Tensor, kdist: Tensor, k: Tensor | None) -> Tensor:
    """[N, G]: the mean of max(dist(p, o), kdist(o)) over p's k neighbours o, which is 1 / lrd."""
    return _mean_of_first(torch.maximum(distances, _look_up(kdist, indices)), k)


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    """[G, n] at `indices` [N, G, K]."""
    return table.expand(indices.shape[0], -1, -1).gather(2, indices)


def _mean_of_first(values: Tensor, k: Tensor | None) -> Tensor:
    return values.mean(2) if k is None else _entry(values.cumsum(2), k) / k


def _entry(values: Tensor, k: Tensor | None) -> Tensor:
    """values[:, g, k[g] - 1] for every group g."""
    if k is None:
        return values.select(2, -1)
    return values.gather(2, (k - 1)[:, None].expand(len(values), -1, 1)).squeeze(2)
