"""Logistic regressions that weigh images by class, by group, or by the errors of a first fit."""

from dataclasses import dataclass, replace
from typing import Annotated, Self

import torch
from pydantic import Field
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from lightning_clip.config.task import Task
from lightning_clip.methods.base import UNKNOWN, Mix, Pool, Positive, Prompts, Splits, Stored
from lightning_clip.methods.parts.rows import even_rows, stratified_folds
from lightning_clip.methods.probes import FOLDS, MAX_LOGITS, MAX_STEPS, Probe, coefficients_of
from lightning_clip.methods.registry import method_name
from lightning_clip.utils.errors import UserError


class WeightedProbe(Probe):
    def mix(self, task: Task) -> Mix:
        return "classes"

    def prepared(self, pool: Pool, groups: Tensor) -> tuple[Tensor, Tensor]:
        """The rows to fit on, and their features. A huge pool is thinned in its big `groups`."""
        limit = MAX_LOGITS // len(self.classes_to_learn(pool.labels))
        rows = even_rows(groups, limit, pool.seed)
        self.standardise_on(pool.embeddings)
        return rows, self.standardised(pool.embeddings[rows])


@dataclass
class ClassWeightedProbe(WeightedProbe):
    """All classes weigh alike, and cross-validation chooses the penalty."""

    uses = frozenset({"class"})

    pool: Splits = ("train", "val")
    cs: Annotated[tuple[Positive, ...], Field(min_length=1)] = (1e-4, 1e-3, 0.01, 0.1, 1)
    """Inverse strengths of the L2 penalty to choose from."""

    chosen_c = Stored[float]("chosen_c")

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self.check_pool(pool.labels)
        pool, groups = self.grouped(prompts, pool.labelled())
        rows, features = self.prepared(pool, groups)
        labels, groups = pool.labels[rows], groups[rows]
        folds = stratified_folds(groups, pool.units[rows], FOLDS, pool.seed)

        def held_out_accuracy(c: float) -> float:
            """The mean over groups, times a constant."""
            correct = torch.zeros(len(labels))
            for held in (folds == fold for fold in folds.unique()):
                if len(labels[~held].unique()) > 1:
                    model = _regression(features[~held], labels[~held], _alike(groups[~held]), c)
                    correct[held] = _is_right(model, features[held], labels[held]).float()
            return float(correct @ _alike(groups))

        self.chosen_c = max(self.cs, key=held_out_accuracy) if len(self.cs) > 1 else self.cs[0]
        model = _regression(features, labels, _alike(groups), self.chosen_c)
        self.adopt(coefficients_of(model), labels.unique(), len(prompts.task.classes))
        return self

    def trial(self) -> Self:
        return replace(self, cs=(self.chosen_c,))

    def grouped(self, prompts: Prompts, pool: Pool) -> tuple[Pool, Tensor]:
        """The labelled rows that are in a group, and their groups [N]."""
        return pool, pool.labels


@dataclass
class GroupWeightedProbe(ClassWeightedProbe):
    """All groups weigh alike, and cross-validation chooses the penalty."""

    uses = frozenset({"class", "attribute"})

    def mix(self, task: Task) -> Mix:
        return "groups" if task.attributes else "classes"

    def grouped(self, prompts: Prompts, pool: Pool) -> tuple[Pool, Tensor]:
        if not prompts.task.attributes:
            return super().grouped(prompts, pool)
        pool = pool[pool.attributes != UNKNOWN]
        if not len(pool):
            raise UserError(
                f"{method_name(self)} needs images with both a class and an attribute label, and "
                "found none. Fill in the attributes, or use balanced, which infers them."
            )
        return pool, pool.groups()


@dataclass
class Jtt(WeightedProbe):
    """Just Train Twice (Liu et al. 2021): fit, then fit again with more weight on the errors."""

    uses = frozenset({"class"})

    pool: Splits = ("train", "val")
    first_c: Positive = 1e-4
    """Inverse strength of the first fit's L2 penalty. It is small, so that the fit makes errors."""
    c: Positive = 1e-3
    """That of the second fit."""
    upweight: Positive | None = None
    """How many images an error counts as. By default, the errors weigh as much as the rest."""

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self.check_pool(pool.labels)
        pool = pool.labelled()
        rows, features = self.prepared(pool, pool.labels)
        labels = pool.labels[rows]
        first = _regression(features, labels, _alike(labels), self.first_c)
        wrong = ~_is_right(first, features, labels)
        errors = max(int(wrong.sum()), 1)
        upweight = self.upweight or max((len(labels) - errors) / errors, 1)
        weights = torch.where(wrong, float(upweight), 1.0)
        second = _regression(features, labels, weights / labels.bincount(weights)[labels], self.c)
        self.adopt(coefficients_of(second), labels.unique(), len(prompts.task.classes))
        return self


def _alike(groups: Tensor) -> Tensor:
    """[N] weights with the same sum in every group."""
    return 1 / groups.bincount()[groups]


def _regression(features: Tensor, labels: Tensor, weights: Tensor, c: float) -> LogisticRegression:
    """The weights are scaled to a mean of 1, so that `c` keeps its meaning."""
    model = LogisticRegression(C=c, max_iter=MAX_STEPS)
    return model.fit(features.numpy(), labels.numpy(), (weights / weights.mean()).numpy())


def _is_right(model: LogisticRegression, features: Tensor, labels: Tensor) -> Tensor:
    return torch.from_numpy(model.predict(features.numpy())) == labels
