"""Which group each image belongs to, and the accuracies that follow from counts alone."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from lightning_clip.task import Task

BLANK = "(blank)"
"""Stands for a missing attribute or audit value in a group's name."""

SUMMARY = ("worst_group", "mean", "train_weighted_mean", "mean_of_groups")

Over = Literal["groups", "attributes", "classes"]


def ratio(numerator: ArrayLike, denominator: ArrayLike) -> np.ndarray:
    """NaN where the denominator is 0."""
    return np.asarray(numerator) / np.where(np.asarray(denominator) > 0, denominator, np.nan)


def group_names(parts: Sequence[Sequence[str]]) -> list[str]:
    """The parts joined by slashes. Names that would coincide are numbered."""
    names = ["/".join(part) for part in parts]
    seen = Counter(names)
    return [name if seen[name] == 1 else f"{name} #{i}" for i, name in enumerate(names)]


@dataclass(frozen=True)
class Accuracies:
    """An empty group, and any figure without images behind it, is NaN."""

    groups: np.ndarray  # [G]
    counts: np.ndarray  # [G]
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
        sizes = self.total(counts).astype(np.int64)
        groups = ratio(self.total(hits), sizes)
        ranked, weights = groups[self.ranked], self.total(weights)[self.ranked]
        return Accuracies(
            groups=groups,
            counts=sizes,
            worst_group=float(ranked.min()) if len(ranked) else np.nan,
            mean=float(ratio(hits.sum(), counts.sum())),
            train_weighted_mean=float(ratio(ranked @ weights, weights.sum())),
            mean_of_groups=float(ratio(ranked.sum(), len(ranked))),
        )


class Groups:
    """The groups of a set of images. Make it once to score many predictions of the same images."""

    def __init__(
        self,
        labels: ArrayLike,  # [N]; -1 is not scored
        attributes: ArrayLike,  # [N]; -1 is blank
        task: Task,
        train_counts: ArrayLike | None = None,
    ) -> None:
        self.task, self.train_counts = task, train_counts
        self.shape = (len(task.classes), len(task.attributes) + 1)
        self.scored = np.flatnonzero(np.asarray(labels) >= 0)
        self.labels = np.asarray(labels)[self.scored]  # [S]
        self.attributes = np.asarray(attributes)[self.scored] % self.shape[1]  # [S]; blank is M
        self.cell_counts = self.count_cells(self.labels)
        self.layout = Layout.of(self.cell_counts, task.worst_over)
        self.index = self.layout.group_of_cell[self.labels, self.attributes]  # [S]

    @property
    def parts(self) -> list[tuple[str, ...]]:
        """[G]: each group's class and attribute, or the one of them that defines it."""
        attributes = [*self.task.attributes, BLANK]
        if self.layout.over == "groups":
            return [(y, a) for y in self.task.classes for a in attributes]
        return [(n,) for n in (self.task.classes if self.layout.over == "classes" else attributes)]

    @property
    def names(self) -> list[str]:
        return group_names(self.parts)

    @property
    def listed(self) -> np.ndarray:
        """The groups worth showing: all but the empty ones of the blank attribute."""
        cells = self.cell_counts.copy()
        cells[:, : max(self.shape[1] - 1, 1)] = 1
        return np.flatnonzero(self.layout.total(cells))

    def count_cells(self, classes: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """[C, M + 1]: scored images by the given class [S] and their own attribute."""
        cells = classes * self.shape[1] + self.attributes
        return np.bincount(cells, weights, self.shape[0] * self.shape[1]).reshape(self.shape)

    def accuracies(self, correct: ArrayLike) -> Accuracies:
        """From whether each of the N images was right."""
        hits = self.count_cells(self.labels, np.asarray(correct)[self.scored])
        return self.layout.accuracies(hits, self.cell_counts, self.train_counts)
