"""A linear discriminant that weighs all groups alike, with `label_free` as its prior.

Its features are the embedding and the prior's class logits. Held-out scores choose the shrinkage,
how much of the prior to add on top, and the class offsets.
"""

from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from lightning_clip.config.methods import BalancedSettings
from lightning_clip.methods.base import UNKNOWN, Input, Method, Pool, Queries
from lightning_clip.methods.label_free import LabelFree
from lightning_clip.methods.parts.attributes import completed_attributes
from lightning_clip.methods.parts.calibration import blend, equalising_offsets
from lightning_clip.methods.parts.effects import Effects, Moments
from lightning_clip.methods.parts.sampling import CHUNK, FOLDS, even_rows, stratified_folds
from lightning_clip.methods.prompts import Prompts

SHRINKAGES = (3, 0.03, 0.15, 0.7, 15)  # the first wins a tie
SUPPRESSION = 1
HALF_WEIGHT_SIZE = 8  # a group of n rows weighs n / (n + 8), so that a few rows cannot dominate
ATTRIBUTE_RIDGE = 0.05  # where class and attribute always go together, the class gets the credit
HELD_OUT = 8_000  # rows that the choices are made on


class HeldOut(NamedTuple):
    """Labelled rows, and what a fit without each row's fold predicts for it."""

    pool: Pool  # with completed attributes
    folds: Tensor
    predictions: Tensor


@dataclass
class Balanced(BalancedSettings, Method):
    uses: ClassVar[frozenset[Input]] = frozenset({"class", "attribute"})

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self.cross_fit(prompts, pool)
        return self

    def cross_fit(self, prompts: Prompts, pool: Pool) -> HeldOut:
        """Fit, and return the held-out predictions that come with it."""
        self.check_pool(pool.labels)
        has_label = pool.labels != UNKNOWN
        labelled = pool[has_label]
        labelled = replace(labelled, attributes=completed_attributes(prompts, labelled))
        attributes = pool.attributes.masked_scatter(has_label, labelled.attributes)
        self.prior = LabelFree()
        prior = self.prior.cross_fit(prompts, replace(pool, attributes=attributes))[has_label]
        self.seen, labels = labelled.labels.unique(return_inverse=True)  # K classes have an image

        problem = _Problem(replace(labelled, labels=labels), prior[:, self.seen])
        self.weight, self.bias, logits = problem.solve()  # [D + K, K], [K]
        return HeldOut(labelled[problem.rows], problem.folds, self.seen[logits.argmax(1)])

    def score(self, queries: Queries) -> Tensor:
        """Log probabilities. A class with no labelled image keeps the prior's."""
        prior = self.prior.score(queries).log_softmax(1)
        logits = _features(queries.embeddings, prior[:, self.seen]) @ self.weight + self.bias
        among_seen = logits.log_softmax(1) + prior[:, self.seen].logsumexp(1, keepdim=True)
        return prior.index_copy(1, self.seen, among_seen)


def _features(embeddings: Tensor, prior: Tensor) -> Tensor:
    """[N, D], [N, K] -> [N, D + K]"""
    return torch.cat([embeddings, _centred(prior)], 1)


def _centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(1, keepdim=True)


def _size(logits: Tensor) -> Tensor:
    """The root mean square over rows and classes."""
    return logits.square().mean((0, 1)).sqrt().clamp_min(1e-6)


class _Problem:
    """One pass over the labelled rows gives each fold's moments; all fits come from those."""

    def __init__(self, pool: Pool, prior: Tensor) -> None:
        self.pool, self.prior = pool, prior
        self.classes, self.width = prior.shape[1], int(pool.attributes.max()) + 1
        self.groups = pool.labels * self.width + pool.attributes
        folds = stratified_folds(self.groups, pool.units, FOLDS, pool.seed)
        rows = even_rows(self.groups, HELD_OUT, pool.seed)

        sample = self._features(rows)
        self.centre = sample.mean(0)
        # The prior's logits get as much variance in all as the embedding has. Theirs counts as at
        # least 1, or a few rows that happen to agree would magnify them without bound.
        image, prior = (part.sum() for part in self._blocks((sample - self.centre).square()))
        self.scale = torch.ones_like(self.centre)
        self._blocks(self.scale)[1].fill_((image / prior.clamp_min(len(rows))).sqrt())

        weights = self._row_weights(self.groups)
        self.moments = {
            fold: reduce(
                add, (self._moments(part, weights[part]) for part in _chunks(folds == fold))
            )
            for fold in folds.unique().tolist()
        }
        # A class that lies in one fold cannot be learnt without it, and one class judges nothing.
        spans = torch.zeros(self.classes, FOLDS, dtype=torch.bool)
        spans[pool.labels, folds] = True
        spread = spans.sum(1) > 1
        usable = spread[pool.labels[rows]] & (spread.sum() > 1)
        self.rows, self.folds, self.sample = rows[usable], folds[rows[usable]], sample[usable]

    def solve(self) -> tuple[Tensor, Tensor, Tensor]:
        """Weight, bias, and the held-out logits of `rows`."""
        if not len(self.rows):
            return *self._unvalidated(), self.prior[:0]
        prior = self._blocks(self.sample)[1]
        trials = []
        for shrinkage, learnt in zip(SHRINKAGES, self._held_out_logits(), strict=True):
            both = torch.stack([_centred(learnt), prior], 2)
            coefficients, loss = self._blend(both, self.rows)
            trials.append((loss, shrinkage, coefficients, both @ coefficients))
        _, shrinkage, coefficients, logits = min(trials, key=lambda trial: trial[0])

        labels, attributes = self.pool.labels[self.rows], self.pool.attributes[self.rows]
        offsets = equalising_offsets(logits, labels, attributes)
        weight, bias = self._discriminant(self._effects(without=None), shrinkage)
        weight, bias = self._with_prior(weight, bias, *coefficients)
        return weight, bias + offsets, logits + offsets

    def _unvalidated(self) -> tuple[Tensor, Tensor]:
        """With nothing held out, the discriminant gets unit size, and the prior what it earns."""
        rows = even_rows(self.groups, HELD_OUT, self.pool.seed)
        features = self._features(rows)
        weight, bias = self._discriminant(self._effects(without=None), SHRINKAGES[0])
        of_learnt = 1 / _size(_centred(features @ weight + bias))
        (of_prior,), _ = self._blend(self._blocks(features)[1][..., None], rows)
        return self._with_prior(weight, bias, of_learnt, of_prior)

    def _blend(self, logits: Tensor, rows: Tensor) -> tuple[Tensor, float]:
        """`blend` for the logits of `rows`, whatever their size."""
        weights = self._row_weights(self.groups[rows])
        weights *= weights.sum() / weights.square().sum()  # they sum to the effective sample size
        sizes = _size(logits)
        coefficients, loss = blend(logits / sizes, self.pool.labels[rows], weights)
        return coefficients / sizes, loss

    def _with_prior(
        self, weight: Tensor, bias: Tensor, of_learnt: Tensor, of_prior: Tensor
    ) -> tuple[Tensor, Tensor]:
        weight = of_learnt * weight
        weight[-self.classes :] += of_prior * torch.eye(self.classes)
        return weight, of_learnt * bias

    def _held_out_logits(self) -> Tensor:
        """[shrinkages, rows, K]"""
        logits = torch.empty(len(SHRINKAGES), len(self.rows), self.classes)
        for fold in self.folds.unique().tolist():
            effects, held = self._effects(without=fold), self.folds == fold
            features = self.sample[held]
            for index, shrinkage in enumerate(SHRINKAGES):
                weight, bias = self._discriminant(effects, shrinkage)
                logits[index, held] = features @ weight + bias
        return logits

    def _effects(self, without: int | None) -> Effects:
        moments = reduce(add, (part for fold, part in self.moments.items() if fold != without))
        return moments.effects(class_ridge=1e-4, attribute_ridge=ATTRIBUTE_RIDGE)

    def _discriminant(self, effects: Effects, shrinkage: float) -> tuple[Tensor, Tensor]:
        """Weight and bias for features that are neither centred nor scaled."""
        weight, bias = effects.discriminant(shrinkage, SUPPRESSION)
        weight = weight * self.scale[:, None]
        return weight, bias - self.centre @ weight

    def _moments(self, rows: Tensor, weights: Tensor) -> Moments:
        points = (self._features(rows) - self.centre) * self.scale
        weighted = points * weights[:, None]
        totals = points.new_zeros(self.classes + self.width, points.shape[1])
        totals.index_add_(0, self.pool.labels[rows], weighted)
        totals.index_add_(0, self.classes + self.pool.attributes[rows], weighted)
        overlap = self.groups[rows].bincount(weights, minlength=self.classes * self.width)
        return Moments(overlap.view(self.classes, -1), totals, weighted.T @ points)

    def _features(self, rows: Tensor) -> Tensor:
        return _features(self.pool.embeddings[rows], self.prior[rows])

    def _blocks(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The embedding's part and the prior's."""
        return features[..., : -self.classes], features[..., -self.classes :]

    @staticmethod
    def _row_weights(groups: Tensor) -> Tensor:
        return 1 / (groups.bincount()[groups] + HALF_WEIGHT_SIZE)


def _chunks(mask: Tensor) -> tuple[Tensor, ...]:
    return mask.nonzero().flatten().split(CHUNK)
