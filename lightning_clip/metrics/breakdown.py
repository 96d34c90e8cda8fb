"""One method's figures as metrics.json holds them: by group with intervals, and by class."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lightning_clip.config.task import Task
from lightning_clip.methods.parts.rows import join_names
from lightning_clip.metrics.accuracy import GroupAccuracy, Layout, accuracy_by_group, ratio
from lightning_clip.metrics.intervals import Estimate, Sample
from lightning_clip.metrics.schema import SMALL, SUMMARY, Json, number

BLANK = "(blank)"
"""Stands for a missing attribute or audit value in a group's name."""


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
    def names(self) -> list[str]:
        """[G]"""
        classes, attributes = self.task.classes, [*self.task.attributes, BLANK]
        axes = {"groups": [classes, attributes], "classes": [classes], "attributes": [attributes]}
        return join_names(product(*axes[self.layout.over]))

    @property
    def listed(self) -> np.ndarray:
        """The groups worth showing: all but the empty ones of the blank attribute."""
        cells = self.cell_counts.copy()
        cells[:, : max(len(self.task.attributes), 1)] = 1  # shown even when empty
        return np.flatnonzero(self.layout.total(cells))

    def count_cells(self, classes: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """[C, M + 1]: scored images by the given class [S] and their own attribute."""
        cells = classes * self.shape[1] + self.attributes
        return np.bincount(cells, weights, self.shape[0] * self.shape[1]).reshape(self.shape)

    def summary(self, correct: np.ndarray) -> dict[str, float]:
        """The figures of SUMMARY, from whether each scored image [S] was right."""
        task = self.task
        metric = GroupAccuracy(
            len(task.classes), len(task.attributes), self.train_counts, task.worst_over
        )
        answers = np.where(correct, self.labels, -1)
        attributes = np.where(self.attributes < len(task.attributes), self.attributes, -1)
        metric.update(*map(torch.tensor, (answers, self.labels, attributes)))
        found = metric.compute()
        return {name: float(found.get(name, np.nan)) for name in SUMMARY}

    def accuracies(self, correct: np.ndarray) -> dict[str, float]:
        """Of each group that has images, from whether each scored image [S] was right."""
        found, names = accuracy_by_group(correct, self.index), self.names
        return dict(zip([names[g] for g in found.groups], found.accuracy.tolist(), strict=True))


class Subset:
    """The images of the `chosen` groups [G], as a `Sample`. `index` [S] is each image's group."""

    def __init__(self, index: np.ndarray, units: np.ndarray, chosen: np.ndarray) -> None:
        self.rows = np.flatnonzero(chosen[index])
        self.groups, renumbered = np.unique(index[self.rows], return_inverse=True)
        self.sample = Sample(renumbered, units[self.rows])

    def estimate(self, correct: np.ndarray) -> Estimate:
        return self.sample.estimate(correct[self.rows])


class Breakdown:
    """Images in named groups, of which the ranked ones may be the worst."""

    def __init__(
        self, index: np.ndarray, units: np.ndarray, names: Sequence[str], ranked: np.ndarray
    ) -> None:
        self.names = names
        self.all = Subset(index, units, np.ones_like(ranked))
        self.ranked = self.all if ranked[index].all() else Subset(index, units, ranked)

    def sizes(self, listed: Iterable[int]) -> dict[str, Json]:
        sample = self.all.sample
        counts, units = np.zeros((2, len(self.names)), dtype=int)
        counts[self.all.groups], units[self.all.groups] = sample.counts, sample.units
        ranked = set(self.ranked.groups)
        return {
            self.names[g]: {
                "count": int(counts[g]),
                "units": int(units[g]),
                "small": bool(0 < units[g] < SMALL),
                "ranked": g in ranked,
            }
            for g in listed
        }

    def groups(self, correct: np.ndarray) -> dict[str, Json]:
        """Those that have images."""
        found = self.all.estimate(correct)
        lower, upper = found.lower(), found.upper()
        return {
            self.names[group]: {
                "accuracy": float(found.accuracy[i]),
                "count": int(found.sample.counts[i]),
                "interval": [float(lower[i]), float(upper[i])],
            }
            for i, group in enumerate(self.all.groups)
        }

    def worst(self, ranked: Estimate) -> Json:
        contenders = [self.names[g] for g in self.ranked.groups[ranked.contenders]]
        return {
            "worst_group": float(ranked.accuracy.min()),
            "worst_group_interval": list(ranked.worst_interval()),
            "worst_group_name": contenders[0],
            "worst_group_contenders": contenders,
        }


@dataclass(frozen=True)
class Score:
    """One method's summary figures, and the estimates that pair it with another."""

    summary: Json
    worst: Estimate  # of the ranked groups
    mean: Estimate  # of all images as one group

    def minus(self, other: Self) -> Json:
        """Paired differences."""
        return {
            "worst_group": self.summary["worst_group"] - other.summary["worst_group"],
            "worst_group_interval": list(self.worst.difference_interval(other.worst)),
            "mean": self.summary["mean"] - other.summary["mean"],
            "mean_interval": list(self.mean.difference_interval(other.mean)),
        }


class Scorer:
    """Scores answers on the task's own groups. At least one image must have a label."""

    def __init__(self, groups: Groups, units: np.ndarray) -> None:
        self.groups, self.units = groups, units[groups.scored]
        self.breakdown = Breakdown(groups.index, self.units, groups.names, groups.layout.ranked)
        self.whole = Sample(np.zeros_like(groups.index), self.units)

    def score(self, correct: np.ndarray) -> Score:
        """From whether each image, labelled or not, was right."""
        correct = correct[self.groups.scored]
        figures = self.groups.summary(correct)
        worst, mean = self.breakdown.ranked.estimate(correct), self.whole.estimate(correct)
        summary = {name: number(value) for name, value in figures.items()}
        rest = {
            "mean_interval": list(mean.worst_interval()),
            "gap": figures["mean"] - figures["worst_group"],
        }
        return Score(summary | self.breakdown.worst(worst) | rest, worst, mean)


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


def auroc(values: np.ndarray, marked: np.ndarray) -> float:
    """[N], [N] -> the chance that a marked image has a higher value than an unmarked one.

    Ties count half. NaN unless there are images of both kinds.
    """
    own, others = values[marked], np.sort(values[~marked])
    beaten = (others.searchsorted(own, "left") + others.searchsorted(own, "right")).sum() / 2
    return float(ratio(beaten, len(own) * len(others)))
