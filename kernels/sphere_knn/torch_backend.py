"""The portable backend: one matrix product per block of queries and groups.

With c = <q, mean>, theta = acos c and s = theta / sin theta, a query's log map is
s (q - c mean). References v are orthogonal to the mean, so

    |log q - v|^2 = theta^2 + |v|^2 - 2 s <q, v>

and no query has to be mapped.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .bank import Bank, spans
from .estimators import Density
from .geometry import log_map, unit_rows
from .options import FAR_COSINE


def score(queries: Tensor, bank: Bank, density: Density) -> Tensor:
    """[N, G] scores."""
    scores = bank.sq_norms.new_empty(len(queries), len(bank))
    for rows, groups, distances, indices in _search(queries, bank, int(density.k.max())):
        scores[rows, groups] = density[groups].score(distances, indices)
    return scores


def neighbors(queries: Tensor, bank: Bank, k: int) -> tuple[Tensor, Tensor]:
    """Distances and indices [N, G, k], nearest first; k is at most the bank's width."""
    distances = bank.sq_norms.new_empty(len(queries), len(bank), k)
    indices = torch.empty_like(distances, dtype=torch.int64)
    for rows, groups, *found in _search(queries, bank, k):
        distances[rows, groups], indices[rows, groups] = found
    return distances, indices


def _search(queries: Tensor, bank: Bank, k: int) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    for rows in spans(len(queries), 512):
        units = unit_rows(queries[rows].float())
        for groups in spans(len(bank), 2048 // bank.width):
            squares, indices = _squared_distances(units, bank[groups]).topk(k, largest=False)
            yield rows, groups, squares.clamp_min_(0).sqrt_(), indices


def _squared_distances(units: Tensor, bank: Bank) -> Tensor:
    dots = (units @ bank.points.flatten(0, 1).T).unflatten(1, (len(bank), -1))  # [N, G, n]
    if bank.means is None:
        return torch.add(bank.sq_norms + 1, dots, alpha=-2, out=dots)
    cosine = (units @ bank.means.T).clamp_(-1, 1)
    angle = cosine.acos()
    stretch = 1 / torch.sinc(angle / torch.pi)
    for group in (cosine < FAR_COSINE).any(0).nonzero().flatten().tolist():
        far = cosine[:, group] < FAR_COSINE
        tangents, angle[far, group] = log_map(units[far], bank.means[group])
        dots[far, group] = tangents @ bank.points[group].T
        stretch[far, group] = 1
    torch.addcmul(bank.sq_norms, dots, stretch[..., None], value=-2, out=dots)
    return dots.add_(angle.square_()[..., None])
