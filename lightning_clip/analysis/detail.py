"""Precision, recall, AUROC and the confusion matrix."""

import numpy as np
import torch
from torch import Tensor

from lightning_clip.analysis.groups import Groups, ratio


def margins(scores: Tensor) -> Tensor:
    """[N, C]: each class's score minus the best other's. Unlike scores, it ranks images."""
    scores = scores.nan_to_num()
    best, classes = scores.max(1, keepdim=True)
    second = scores.scatter(1, classes, -torch.inf).amax(1, keepdim=True)
    return (scores - best).scatter_(1, classes, best - second)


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
    strata = [groups.attributes == attribute for attribute in range(counts.shape[1])]
    by_cell = {
        "precision": ratio(hits, predicted),
        "recall": ratio(hits, counts),
        "auroc": np.column_stack([_aurocs(margin[rows], groups.labels[rows]) for rows in strata]),
    }
    total = groups.layout.total
    by_group = {k: ratio(total(np.nan_to_num(v)), total(~np.isnan(v))) for k, v in by_cell.items()}
    return by_class, by_group


def _aurocs(margin: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """[C], each class against the rest, from the rank sum of its images; ties count half."""
    areas = np.full(margin.shape[1], np.nan)
    for label in np.unique(labels):
        column = margin[:, label].copy()
        own = column[labels == label]
        column.sort()
        beaten = (column.searchsorted(own, "left") + column.searchsorted(own, "right")).sum() / 2
        areas[label] = ratio(beaten - len(own) ** 2 / 2, len(own) * (len(column) - len(own)))
    return areas
