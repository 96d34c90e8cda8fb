"""iCaRL herding: a few rows whose running mean follows the mean of all."""

import torch
from torch import Tensor


def herd(embeddings: Tensor, n: int) -> Tensor:
    """Indices of min(n, N) rows, in the order chosen; a smaller n gives a prefix.

    Step t takes the unused z that minimises |t * mean - (sum of those chosen) - z|. Each choice
    steers all later ones, so this runs in float64, where rounding does not decide it.
    """
    points = embeddings.double()
    points = points - points.mean(0)
    cost = points.square().sum(1)  # |z + sum of those chosen|^2, less a constant
    chosen = torch.empty(min(n, len(points)), dtype=torch.int64)
    for step in range(len(chosen)):
        chosen[step] = best = cost.argmin()
        cost.addmv_(points, points[best], alpha=2)
        cost[best] = torch.inf
    return chosen
