"""iCaRL herding: a few rows whose running mean follows the mean of all."""

import torch
from torch import Tensor

from lightning_clip.methods.parts.blocks import by_blocks

MAX_GRAM_ROWS = 4096  # up to which all herdings read one table of the rows' products


def herd(embeddings: Tensor, n: int) -> Tensor:
    """Indices of min(n, N) rows, in the order chosen; a smaller n gives a prefix.

    Step t takes the unused z that minimises |t * mean - (sum of those chosen) - z|. Each choice
    steers all later ones, so this runs in float64, where rounding does not decide it.
    """
    points = embeddings.to(torch.float64, copy=True)
    points -= points.mean(0)
    # |z + sum of those chosen|^2, less a constant
    cost = by_blocks(lambda rows: rows.square().sum(1), points, width=points.shape[1])
    chosen = torch.empty(min(n, len(points)), dtype=torch.int64)
    for step in range(len(chosen)):
        chosen[step] = best = cost.argmin()
        cost.addmv_(points, points[best], alpha=2)
        cost[best] = torch.inf
    return chosen


def herd_from(embeddings: Tensor, n: int, starts: Tensor) -> Tensor:
    """[H, n]: a herding of more than n rows from each list of first rows in `starts` [H, S].

    They are averaged, so no single choice matters, and float32 will do.
    """
    points = embeddings - embeddings.mean(0)
    gram = points @ points.T if len(points) <= min(len(starts) * n, MAX_GRAM_ROWS) else None
    costs = points.norm(dim=1).square_().repeat(len(starts), 1)  # [H, N]
    chosen = list(starts.unbind(1))
    for step in range(1, n):
        last = chosen[step - 1]
        costs.add_(points[last] @ points.T if gram is None else gram.index_select(0, last), alpha=2)
        costs.scatter_(1, last[:, None], torch.inf)
        if step == len(chosen):
            chosen.append(torch.from_numpy(costs.numpy().argmin(1)))  # far quicker than torch's
    return torch.stack(chosen, 1)
