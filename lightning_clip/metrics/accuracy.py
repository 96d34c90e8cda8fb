"""Accuracy by group: `accuracy_by_group` counts it, and `GroupAccuracy` sums it up over batches.

Nothing here imports the rest of the package, so any layer may use it.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torchmetrics import Metric

Over = Literal["groups", "attributes", "classes"]


def ratio(numerator: ArrayLike, denominator: ArrayLike) -> np.ndarray:
    """NaN where the denominator is 0."""
    return np.asarray(numerator) / np.where(np.asarray(denominator) > 0, denominator, np.nan)


class ByGroup(NamedTuple):
    """The G groups that have rows, in ascending order."""

    groups: Tensor  # [G]
    hits: Tensor  # [G]
    counts: Tensor  # [G]

    @property
    def accuracy(self) -> Tensor:  # [G], float64
        return self.hits.double() / self.counts


def accuracy_by_group(correct: Tensor | np.ndarray, groups: Tensor | np.ndarray) -> ByGroup:
    """`correct` [N] is true or false, or a share from 0 to 1. `groups` [N] are numbers from 0."""
    correct, groups = torch.as_tensor(correct), torch.as_tensor(groups)
    credit = correct if correct.is_floating_point() else correct.long()
    counts = groups.bincount()
    hits = credit.new_zeros(len(counts)).index_add_(0, groups, credit)
    filled = counts.nonzero().flatten()
    return ByGroup(filled, hits[filled], counts[filled])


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

    def summary(self, hits: np.ndarray, counts: np.ndarray, train: np.ndarray) -> dict[str, float]:
        """From three tables [C, M + 1]. A figure without images behind it is NaN."""
        ranked = ratio(self.total(hits), self.total(counts))[self.ranked]
        weights = self.total(train)[self.ranked]
        return {
            "worst_group": float(ranked.min()) if len(ranked) else np.nan,
            "mean": float(ratio(hits.sum(), counts.sum())),
            "train_weighted_mean": float(ratio(ranked @ weights, weights.sum())),
            "mean_of_groups": float(ratio(ranked.sum(), len(ranked))),
        }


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
        self.is_weighted = train_counts is not None
        self.train_counts = np.zeros((num_classes, num_attributes + 1))
        if train_counts is not None:
            known = max(num_attributes, 1)
            cells = torch.as_tensor(train_counts).reshape(num_classes, known)
            self.train_counts[:, :known] = cells.tolist()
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
        cells = labels.long() * columns + attributes.long() % columns  # -1: the last column
        found = accuracy_by_group((predictions == labels)[scored], cells[scored])
        # Not in place: a reset during `trainer.test` leaves inference tensors, which `fit` meets.
        at = (found.groups // columns, found.groups % columns)
        self.hits = self.hits.index_put(at, found.hits, accumulate=True)
        self.counts = self.counts.index_put(at, found.counts, accumulate=True)

    def compute(self) -> dict[str, Tensor]:
        hits, counts = self.hits.cpu().numpy(), self.counts.cpu().numpy()
        summary = Layout.of(counts, self.worst_over).summary(hits, counts, self.train_counts)
        dtype = torch.float32 if self.device.type == "mps" else torch.float64  # MPS has no float64
        return {
            name: torch.tensor(value, dtype=dtype, device=self.device)
            for name, value in summary.items()
            if self.is_weighted or name != "train_weighted_mean"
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
