"""The fit behind `balanced`: a linear discriminant in which all groups weigh alike.

Its features are the embedding and a prior's class logits. Held-out scores choose the shrinkage,
how much of the prior to add on top, and the class offsets.
"""

from collections.abc import Callable
from functools import reduce
from operator import add

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from lightning_clip.methods.base import Pool
from lightning_clip.methods.parts.effects import Effects, Moments
from lightning_clip.methods.parts.rows import FOLDS, block_rows, blocks, even_rows, stratified_folds

SHRINKAGES = (3, 0.03, 0.15, 0.7, 15)  # the first wins a tie
SUPPRESSION = 1  # see `Effects.discriminant`
HALF_WEIGHT_SIZE = 8  # a group of n rows weighs n / (n + 8), so that a few rows cannot dominate
ATTRIBUTE_RIDGE = 0.05  # where class and attribute always go together, the class gets the credit
HELD_OUT = 8_000  # rows that the choices are made on

NEWTON_STEPS = 10
MAX_STEP = 1.5  # a full Newton step can overshoot where the classes are separable
OFFSET_STEPS = 40
OFFSET_RATE = 0.5
OFFSET_DECAY = 0.15  # pulls the offsets towards zero
SMOOTHING = 0.5  # in logits: a row this near the boundary counts as part of an error
IMAGINED_ROWS = 60  # at the average error rate, so that a tiny group cannot steer an offset


def joined(embeddings: Tensor, prior: Tensor) -> Tensor:
    """The features: [N, D], [N, K] -> [N, D + K]"""
    return torch.cat([embeddings, _centred(prior)], 1)


class GroupDiscriminant:
    """For a pool with no blank and K classes, and the prior's logits [rows, K] for any rows.

    One pass over the rows gives each fold's moments; all fits come from those.
    """

    def __init__(self, pool: Pool, prior: Callable[[Tensor], Tensor]) -> None:
        self.pool, self.prior = pool, prior
        self.classes, self.width = int(pool.labels.max()) + 1, int(pool.attributes.max()) + 1
        self.groups = pool.groups()
        folds = stratified_folds(self.groups, pool.units, FOLDS, pool.seed)

        self.sample = even_rows(self.groups, HELD_OUT, pool.seed)
        features = self._features(self.sample)
        self.centre = features.mean(0)
        self.scale = self._scale(features.sub_(self.centre))

        weights = _row_weights(self.groups)
        self.moments: dict[int, Moments] = {}
        for fold in folds.unique().tolist():
            chunks = (folds == fold).nonzero().flatten().split(block_rows(len(self.centre)))
            self.moments[fold] = reduce(
                add, (self._moments(rows, weights[rows]) for rows in chunks)
            )

        self.held_rows = self.sample[self._can_hold_out(folds)[self.sample]]
        self.held_folds = folds[self.held_rows]

    def solve(self) -> tuple[Tensor, Tensor, Tensor]:
        """Weight [D + K, K], bias [K], and the held-out logits of `held_rows`."""
        rows = self.held_rows
        if not len(rows):
            return *self._unvalidated(), torch.empty(0, self.classes)
        prior = _centred(self.prior(rows))
        trials = []
        for shrinkage, learnt in zip(SHRINKAGES, self._held_out_logits(), strict=True):
            coefficients, loss = self._blend(torch.stack([learnt, prior], 2), rows)
            trials.append((loss, shrinkage, coefficients, learnt))
        _, shrinkage, coefficients, learnt = min(trials, key=lambda trial: trial[0])
        logits = coefficients[0] * learnt + coefficients[1] * prior

        offsets = equalising_offsets(logits, self.pool.labels[rows], self.pool.attributes[rows])
        weight, bias = self._discriminant(self._effects(without=None), shrinkage)
        weight, bias = self._with_prior(weight, bias, *coefficients)
        return weight, bias + offsets, logits + offsets

    def _unvalidated(self) -> tuple[Tensor, Tensor]:
        """With nothing held out, the discriminant gets unit size, and the prior what it earns."""
        weight, bias = self._discriminant(self._effects(without=None), SHRINKAGES[0])
        of_learnt = 1 / _size(_centred(self._features(self.sample) @ weight + bias))
        (of_prior,), _ = self._blend(_centred(self.prior(self.sample))[..., None], self.sample)
        return self._with_prior(weight, bias, of_learnt, of_prior)

    def _blend(self, logits: Tensor, rows: Tensor) -> tuple[Tensor, float]:
        """`blend` for the logits of `rows`, whatever their size. Overwrites them."""
        weights = _row_weights(self.groups[rows])
        weights *= weights.sum() / weights.square().sum()  # they sum to the effective sample size
        sizes = _size(logits)
        coefficients, loss = blend(logits.div_(sizes), self.pool.labels[rows], weights)
        return coefficients / sizes, loss

    def _with_prior(
        self, weight: Tensor, bias: Tensor, of_learnt: Tensor, of_prior: Tensor
    ) -> tuple[Tensor, Tensor]:
        """One weight and bias for of_learnt * the discriminant + of_prior * the prior."""
        weight = of_learnt * weight
        weight[-self.classes :].diagonal().add_(of_prior)
        return weight, of_learnt * bias

    def _held_out_logits(self) -> Tensor:
        """[shrinkages, rows, K], centred."""
        logits = torch.empty(len(SHRINKAGES), len(self.held_rows), self.classes)
        for fold in self.held_folds.unique().tolist():
            effects, held = self._effects(without=fold), self.held_folds == fold
            features = self._features(self.held_rows[held])
            for index, shrinkage in enumerate(SHRINKAGES):
                weight, bias = self._discriminant(effects, shrinkage)
                logits[index, held] = _centred(features @ weight + bias)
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
        return joined(self.pool.embeddings[rows], self.prior(rows))

    def _scale(self, centred: Tensor) -> Tensor:
        """[D + K] factors that give the prior's logits as much variance in all as the embedding.

        Theirs counts as at least 1, or a few rows that happen to agree would magnify them without
        bound.
        """
        squares = centred.square()
        of_image, of_prior = squares[:, : -self.classes].sum(), squares[:, -self.classes :].sum()
        scale = torch.ones(centred.shape[1])
        scale[-self.classes :] = (of_image / of_prior.clamp_min(len(centred))).sqrt()
        return scale

    def _can_hold_out(self, folds: Tensor) -> Tensor:
        """[N]. A class in a single fold cannot be learnt without it; one class judges nothing."""
        present = torch.zeros(self.classes, FOLDS, dtype=torch.bool)
        present[self.pool.labels, folds] = True
        in_several = present.sum(1) > 1  # [K]
        return in_several[self.pool.labels] & (in_several.sum() > 1)


def _row_weights(groups: Tensor) -> Tensor:
    return 1 / (groups.bincount()[groups] + HALF_WEIGHT_SIZE)


def _centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(1, keepdim=True)


def _size(logits: Tensor) -> Tensor:
    """The root mean square over rows and classes."""
    return logits.square().mean((0, 1)).sqrt().clamp_min(1e-6)


def blend(logits: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, float]:
    """Coefficients [K] for K sets of logits [N, C, K], and the penalised log loss they reach.

    The logits are of unit size, and a unit Gaussian prior holds the coefficients near 1.
    """
    count = logits.shape[2]
    coefficients = torch.ones(count)
    truth = logits[torch.arange(len(labels)), labels]  # [N, K]
    for _ in range(NEWTON_STEPS):
        hessian, gradient = torch.eye(count), coefficients - 1
        for rows in blocks(len(labels), logits.shape[1:].numel()):
            probabilities = (logits[rows] @ coefficients).softmax(1)[..., None]
            expected = (probabilities * logits[rows]).sum(1)  # [rows, K]
            deviations = logits[rows] - expected[:, None]
            weighted = deviations * probabilities * weights[rows, None, None]
            hessian += weighted.flatten(0, 1).T @ deviations.flatten(0, 1)
            gradient += weights[rows] @ (expected - truth[rows])
        step = torch.linalg.solve(hessian, gradient)
        coefficients -= step / (step.norm() / MAX_STEP).clamp_min(1)
    loss = weights @ cross_entropy(logits @ coefficients, labels, reduction="none")
    return coefficients, float(loss + (coefficients - 1).square().sum() / 2)


def equalising_offsets(logits: Tensor, labels: Tensor, attributes: Tensor) -> Tensor:
    """[C] offsets that bring the error rates of the classes' worst groups together."""
    classes = logits.shape[1]
    offsets = torch.zeros(classes)
    width = int(attributes.max()) + 1
    groups = labels * width + attributes
    sizes = groups.bincount(minlength=classes * width)
    own = labels[:, None] == torch.arange(classes)
    for _ in range(OFFSET_STEPS):
        shifted = logits + offsets
        margins = shifted[own] - shifted.masked_fill_(own, -torch.inf).amax(1)
        soft_errors = (-margins / SMOOTHING).sigmoid() + 1e-3  # never 0, for the log below
        errors = groups.bincount(weights=soft_errors, minlength=len(sizes))
        typical = (errors / sizes).nanmean()
        rates = (errors + IMAGINED_ROWS * typical) / (sizes + IMAGINED_ROWS)
        worst = rates.view(classes, width).amax(1).log()
        offsets += OFFSET_RATE * (worst - worst.mean() - OFFSET_DECAY * offsets)
    return offsets
