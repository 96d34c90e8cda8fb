"""Measures of embeddings on the unit sphere."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sphere_knn.geometry import log_map

SHRINKAGE = 0.1
MIN_RIDGE = 1e-12  # a group of identical images has no spread at all
BLOCK = 8192  # rows held in float64 at a time


def principal_axes(points: Tensor, count: int = 2) -> tuple[Tensor, Tensor]:
    """Axes [count, D] of the centred points, and the share of the variance along each."""
    mean = points.mean(0)
    scatter = sum(_scatter(block - mean) for block in points.split(BLOCK))
    variances, vectors = torch.linalg.eigh(scatter)
    axes = vectors[:, -count:].T.flip(0)
    signs = axes.gather(1, axes.abs().argmax(1, keepdim=True)).sign()  # eigh leaves them open
    shares = (variances[-count:].flip(0) / variances.sum()).nan_to_num()
    return (axes * signs).to(points), shares


def explained_by(values: Tensor, labels: Tensor) -> float:
    """The share of the variance of `values` [N, K] that lies between the labels' means.

    Less the share that as many random labels would get, which is large for many small classes.
    """
    centred = values.double() - values.double().mean(0)
    _, index, counts = labels.unique(return_inverse=True, return_counts=True)
    sums = centred.new_zeros(len(counts), centred.shape[1]).index_add_(0, index, centred)
    between = (sums.square().sum(1) / counts).sum() / centred.square().sum()
    spare = len(labels) - len(counts)
    adjusted = 1 - (1 - between) * (len(labels) - 1) / spare
    return float(adjusted.nan_to_num().clamp_min(0)) if spare else 0.0


def degrees_from(points: Tensor, centre: Tensor) -> Tensor:
    """[N]: the angle between each unit row and the direction of `centre`."""
    return (points @ normalize(centre, dim=0)).clamp(-1, 1).acos().rad2deg()


def mean_cosine_within(points: Tensor) -> float:
    """Over all pairs of different rows, without forming the pairs."""
    pairs = max(len(points) * (len(points) - 1), 1)
    return float((points.sum(0).double().square().sum() - len(points)) / pairs)


def mahalanobis(points: Tensor, targets: Tensor) -> Tensor:
    """[T]: the distance from a group to each target, in the tangent space at the group's mean."""
    count, dim = points.shape
    mean = normalize(points.mean(0).double(), dim=0)
    tangents = (log_map(block.double(), mean)[0] for block in points.split(BLOCK))
    covariance = torch.as_tensor(sum(map(_scatter, tangents))) / count
    covariance.diagonal().add_((SHRINKAGE * covariance.trace() / dim).clamp_min(MIN_RIDGE))
    root = torch.linalg.cholesky(covariance)
    offsets = log_map(targets.double(), mean)[0]
    return torch.linalg.solve_triangular(root, offsets.T, upper=False).norm(dim=0)


def _scatter(rows: Tensor) -> Tensor:
    rows = rows.double()
    return rows.T @ rows
