"""Accuracy by group with its intervals, in the form that metrics.json holds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from lightning_clip.analysis.groups import Groups
from lightning_clip.analysis.intervals import Estimate, Sample
from lightning_clip.analysis.schema import SMALL, Json, number
from lightning_clip.metrics import SUMMARY, Accuracies, GroupAccuracy


class Part:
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
        self.all = Part(index, units, np.ones_like(ranked))
        self.ranked = self.all if ranked[index].all() else Part(index, units, ranked)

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
        accuracies = self._accuracies(correct)
        worst, mean = self.breakdown.ranked.estimate(correct), self.whole.estimate(correct)
        summary = {name: number(getattr(accuracies, name)) for name in SUMMARY}
        rest = {
            "mean_interval": list(mean.worst_interval()),
            "gap": accuracies.mean - accuracies.worst_group,
        }
        return Score(summary | self.breakdown.worst(worst) | rest, worst, mean)

    def _accuracies(self, correct: np.ndarray) -> Accuracies:
        groups, task = self.groups, self.groups.task
        metric = GroupAccuracy(
            len(task.classes), len(task.attributes), groups.train_counts, task.worst_over
        )
        answers = np.where(correct, groups.labels, -1)
        attributes = np.where(groups.attributes < len(task.attributes), groups.attributes, -1)
        metric.update(*map(torch.tensor, (answers, groups.labels, attributes)))
        return metric.accuracies()
