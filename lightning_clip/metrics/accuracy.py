"""Accuracy by group: its definition from counts, and the torchmetrics metric that keeps them."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torchmetrics import Metric

SUMMARY = ("worst_group", "mean", "train_weighted_mean", "mean_of_groups")

Over = Literal["groups", "attributes", "classes"]


def ratio(numerator: ArrayLike, denominator: ArrayLike) -> np.ndarray:
    """NaN where the denominator is 0."""
    return np.asarray(numerator) / np.where(np.asarray(denominator) > 0, denominator, np.nan)


@dataclass(frozen=True)
class Accuracies:
    """An empty group, and any figure without images behind it, is NaN."""

    groups: np.ndarray  # [G]
    worst_group: float
    mean: float
    train_weighted_mean: float
    mean_of_groups: float


@dataclass(frozen=True)
class Layout:
    """How cells make up groups. A cell is a class and an attribute; attribute M is the blank."""

    over: Over
    group_of_cell: np.ndarray  # [C, M + 1]
    ranked: np.ndarray  # [G], whether a group may be the worst

    @classmethod
    def of(cls, cell_counts: np.ndarray, worst_over: Over) -> Self:
        """Images with a blank attribute form groups of their own, which are listed and not ranked.

        A class that has no other images is ranked by them, so that it cannot hide.
        """
        cells = np.arange(cell_counts.size).reshape(cell_counts.shape)
        label, attribute = np.divmod(cells, cell_counts.shape[1])
        known = cell_counts[:, :-1]
        if not known.any():
            return cls("classes", label, cell_counts.sum(1) > 0)
        if worst_over == "attributes":
            return cls("attributes", attribute, np.append(known.sum(0) > 0, False))
        ranked = cell_counts > 0
        ranked[:, -1] &= ~known.any(1)
        return cls("groups", cells, ranked.ravel())

    def total(self, cells: np.ndarray) -> np.ndarray:
        """[C, M + 1] -> [G]"""
        return np.bincount(self.group_of_cell.ravel(), cells.ravel(), len(self.ranked))

    def accuracies(
        self, hits: np.ndarray, counts: np.ndarray, train_counts: ArrayLike | None
    ) -> Accuracies:
        """From hits and counts [C, M + 1], and the training set's counts [C, max(M, 1)]."""
        weights = np.zeros(counts.shape)
        if train_counts is not None:
            train = np.asarray(train_counts).reshape(len(counts), -1)
            weights[:, : train.shape[1]] = train
        groups = ratio(self.total(hits), self.total(counts))
        ranked, weights = groups[self.ranked], self.total(weights)[self.ranked]
        return Accuracies(
            groups=groups,
            worst_group=float(ranked.min()) if len(ranked) else np.nan,
            mean=float(ratio(hits.sum(), counts.sum())),
            train_weighted_mean=float(ratio(ranked @ weights, weights.sum())),
            mean_of_groups=float(ratio(ranked.sum(), len(ranked))),
        )


class GroupAccuracy(Metric):
    """Worst-group accuracy and the three averages, exact over any number of ranks.

    `compute` gives scalars, fit for `log_dict`: worst_group, mean, mean_of_groups and, with
    `train_counts` [C, max(M, 1)], train_weighted_mean. `by_group` gives the table behind them.
    """

    higher_is_better = True
    is_differentiable = False
    full_state_update = False

    # [C, M + 1]; the last column holds the images whose attribute is blank.
    hits: Tensor
    counts: Tensor

    def __init__(
        self,
        num_classes: int,
        num_attributes: int = 0,
        train_counts: ArrayLike | None = None,
        worst_over: Literal["groups", "attributes"] = "groups",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if worst_over not in ("groups", "attributes"):
            raise ValueError(f"worst_over must be groups or attributes, got {worst_over!r}.")
        self.worst_over = worst_over
        self.train_counts = None
        if train_counts is not None:
            cells = torch.as_tensor(train_counts).reshape(num_classes, max(num_attributes, 1))
            self.train_counts = cells.tolist()
        # Integers: a parent module's cast to bf16 would reach float states.
        for state in ("hits", "counts"):
            zeros = torch.zeros(num_classes, num_attributes + 1, dtype=torch.int64)
            self.add_state(state, zeros, dist_reduce_fx="sum")

    def update(self, predictions: Tensor, labels: Tensor, attributes: Tensor | None = None) -> None:
        """Class indices [N] or scores [N, C]. A label of -1 is skipped; an attribute may be -1."""
        classes, columns = self.counts.shape
        if predictions.shape == (len(labels), classes):
            predictions = predictions.argmax(1)
        if attributes is None:
            attributes = torch.full_like(labels, -1)
        _check_indices("predictions", predictions, len(labels), classes)
        _check_indices("labels", labels, len(labels), classes)
        _check_indices("attributes", attributes, len(labels), columns - 1)
        scored = labels >= 0
        cells = (labels.long().clamp(min=0), attributes.long() % columns)  # -1: the last column
        self.counts.index_put_(cells, scored.long(), accumulate=True)
        self.hits.index_put_(cells, (scored & (predictions == labels)).long(), accumulate=True)

    def accuracies(self) -> Accuracies:
        """Every figure in float64, from this rank's counts alone."""
        hits, counts = self.hits.cpu().numpy(), self.counts.cpu().numpy()
        return Layout.of(counts, self.worst_over).accuracies(hits, counts, self.train_counts)

    def compute(self) -> dict[str, Tensor]:
        result = self.accuracies()
        return {
            name: torch.tensor(getattr(result, name), dtype=torch.float32, device=self.device)
            for name in SUMMARY
            if name != "train_weighted_mean" or self.train_counts is not None
        }

    def by_group(self) -> tuple[Tensor, Tensor]:
        """Accuracy (NaN where empty) and counts, each [C, M + 1]. Every rank must call it."""
        with self.sync_context():
            return self.hits / self.counts, self.counts.clone()


def _check_indices(name: str, indices: Tensor, length: int, size: int) -> None:
    if indices.shape != (length,) or indices.is_floating_point():
        found = f"{indices.dtype} of shape {list(indices.shape)}"
        raise ValueError(f"{name} must be {length} integers, got {found}.")
    outside = indices[(indices.long() < -1) | (indices >= size)]
    if len(outside):
        raise ValueError(f"{name} must lie between -1 and {size - 1}, got {int(outside[0])}.")
