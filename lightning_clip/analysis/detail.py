"""Precision, recall, AUROC and the confusion matrix."""

import numpy as np
import torch
from torch import Tensor

from lightning_clip.analysis.auroc import auroc
from lightning_clip.analysis.groups import Groups
from lightning_clip.metrics import ratio


def margins(scores: Tensor) -> Tensor:
    """[N, C] -> [C, N]: each class's score minus the best other's, by which images are ranked."""
    scores = scores.nan_to_num()
    best, classes = scores.max(1, keepdim=True)
    second = scores.scatter_(1, classes, -torch.inf).amax(1, keepdim=True)
    return scores.sub_(best).scatter_(1, classes, best - second).T.contiguous()


def confusion(labels: np.ndarray, predictions: np.ndarray, classes: int) -> np.ndarray:
    """[true class, predicted class]"""
    return np.bincount(labels * classes + predictions, minlength=classes**2).reshape(classes, -1)


def detail(
    groups: Groups, predictions: np.ndarray, margin: np.ndarray
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Precision, recall and AUROC by class [C] and by group [G], from the scored images [S].

    A group's class is set against the other classes among the images with the group's attribute.
    A group that spans classes takes their mean.
    """
    hits = groups.count_cells(groups.labels, predictions == groups.labels)
    predicted, counts = groups.count_cells(predictions), groups.cell_counts
    by_class = {
        "precision": ratio(hits.sum(1), predicted.sum(1)),
        "recall": ratio(hits.sum(1), counts.sum(1)),
        "auroc": _aurocs(margin, groups.labels),
    }
    if groups.layout.over == "classes":
        return by_class, by_class
    strata = [np.flatnonzero(groups.attributes == a) for a in range(counts.shape[1])]
    areas = [_aurocs(margin.take(rows, 1), groups.labels[rows]) for rows in strata]
    by_cell = {
        "precision": ratio(hits, predicted),
        "recall": ratio(hits, counts),
        "auroc": np.column_stack(areas),
    }
    return by_class, {name: _mean_by_group(groups, cells) for name, cells in by_cell.items()}


def _mean_by_group(groups: Groups, cells: np.ndarray) -> np.ndarray:
    """[C, M + 1] -> [G], over the cells that are not NaN."""
    return ratio(groups.layout.total(np.nan_to_num(cells)), groups.layout.total(~np.isnan(cells)))


def _aurocs(margin: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """[C, S], [S] -> [C]: each class against the rest; NaN for a class without images."""
    areas = np.full(len(margin), np.nan)
    for label in np.unique(labels):
        areas[label] = auroc(margin[label], labels == label)
    return areas
