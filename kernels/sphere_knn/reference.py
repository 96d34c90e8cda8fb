"""The definitions, written out literally in float64: slow, and shared with no backend."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .rules import ANTIPODE_SINE, MIN_KDIST, Estimator, Metric

# Bounds on each mode's error in a squared distance, for queries within 90 degrees of the mean.
SQUARED_ERROR = {"accurate": 4e-6, "fast": 2e-3}
_ROUNDING = 5e-6  # relative, of the float32 arithmetic that follows the distances


def distances(queries: Tensor, group: Tensor, metric: Metric = "tangent") -> Tensor:
    """[N, n] distances from every query to every reference of one group."""
    queries, group = _unit(queries), _unit(group)
    if metric == "chord":
        return _between(queries, group)
    mean = _unit(group.mean(0))
    (query_logs, query_lost), (group_logs, group_lost) = _log(queries, mean), _log(group, mean)
    return (_between(query_logs, group_logs) ** 2 + query_lost[:, None] ** 2 + group_lost**2).sqrt()


def score(
    queries: Tensor,
    references: Sequence[Tensor],
    k: int = 10,
    metric: Metric = "tangent",
    estimator: Estimator = "slof",
) -> Tensor:
    """[N, G] scores, as `DensityIndex.score` defines them."""
    ranges = [_score_range(queries, group, k, metric, estimator, 0.0) for group in references]
    return torch.stack([low for low, _ in ranges], 1)


def admits(
    scores: Tensor,
    queries: Tensor,
    references: Sequence[Tensor],
    k: int,
    metric: Metric,
    estimator: Estimator,
    error: float,
) -> Tensor:
    """[N, G]: could each score arise from squared distances that are off by at most `error`?

    SLOF and LOF jump where the k-th and the next neighbour tie, so one tolerance on the score
    would be either wrong at ties or blind elsewhere.
    """
    ranges = [_score_range(queries, group, k, metric, estimator, error) for group in references]
    low, high = (torch.stack(bounds, 1) for bounds in zip(*ranges, strict=True))
    return (scores >= low * (1 - _ROUNDING)) & (scores <= high * (1 + _ROUNDING))


def _score_range(
    queries: Tensor, group: Tensor, k: int, metric: Metric, estimator: Estimator, error: float
) -> tuple[Tensor, Tensor]:
    """The lowest and highest scores [N] that `error` allows."""
    k = min(k, len(group) - 1)
    squares = distances(queries, group, metric) ** 2
    kth = squares.kthvalue(k, keepdim=True).values
    certain, possible = squares < kth - 2 * error, squares <= kth + 2 * error

    def extreme_mean(values: Tensor, sign: int) -> Tensor:
        """The mean over k neighbours, with ties settled to push it in the direction of `sign`."""
        values = values.expand_as(squares)
        preference = (sign * values).where(possible, -torch.inf).where(~certain, torch.inf)
        return values.gather(1, preference.topk(k).indices).mean(1)

    def kdist(sign: int) -> Tensor:
        return (kth[:, 0] + sign * error).clamp_min(MIN_KDIST**2).sqrt()

    if estimator == "knn":
        return kdist(-1), kdist(+1)
    own_kdist, own_lrd = _own_statistics(group, k, metric)

    def extreme(sign: int) -> Tensor:
        if estimator == "slof":
            return kdist(sign) * extreme_mean(1 / own_kdist, sign)
        reach = (squares + sign * error).clamp_min(0).sqrt().maximum(own_kdist)
        return extreme_mean(own_lrd, sign) * extreme_mean(reach, sign)

    return extreme(-1), extreme(+1)


def _own_statistics(group: Tensor, k: int, metric: Metric) -> tuple[Tensor, Tensor]:
    """Each reference's k-distance and local reachability density, itself excluded."""
    own, others = distances(group, group, metric).fill_diagonal_(torch.inf).topk(k, largest=False)
    kdist = own[:, -1].clamp_min(MIN_KDIST)
    return kdist, 1 / own.maximum(kdist[others]).mean(1)


def _log(points: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """Log maps, and the length lost at the antipode, which counts as orthogonal to all else."""
    cosine = points @ mean
    across = points - cosine[:, None] * mean
    sine = across.norm(dim=1)
    angle = torch.atan2(sine, cosine)
    lost = (sine <= ANTIPODE_SINE) & (cosine < 0)
    return across * (angle / sine).where(~lost & (sine != 0), 0)[:, None], angle * lost


def _unit(rows: Tensor) -> Tensor:
    return rows.double() / rows.double().norm(dim=-1, keepdim=True)


def _between(left: Tensor, right: Tensor) -> Tensor:
    return torch.cdist(left, right, compute_mode="donot_use_mm_for_euclid_dist")
