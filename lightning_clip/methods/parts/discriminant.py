"""The fit behind `balanced`: tell the classes apart among images that share an attribute.

Its features are the embedding and a prior's class logits. A ridge regression learns the classes
with the attribute held fixed. Held-out scores then show how far the attribute still moves the
regression and the prior, how much of each to take, and where the borders between classes belong.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add

import torch
from torch import Tensor

from lightning_clip.methods.base import Pool
from lightning_clip.methods.parts.calibration import (
    Evidence,
    blend,
    equalising_offsets,
    even_weights,
    label_noise,
)
from lightning_clip.methods.parts.cues import overlap
from lightning_clip.methods.parts.effects import Moments, linear_discriminant
from lightning_clip.methods.parts.rows import (
    FOLDS,
    HELD_OUT,
    block_rows,
    even_rows,
    stratified_folds,
)

SHRINKAGES = (0.3, 3, 15)
TIE_RIDGE = 0.03  # decides whether class or attribute gets the credit where they always go together
LEAN_RIDGE = 0.2  # keeps a stray image or two from setting the attribute's lean
HALF_SAY = 5  # telling rows per class at which the labels and the prior start out alike
NOISE_PASSES = 2
GOOD_PRIOR = 0.7  # the coefficient that a prior earns with about 72% right of two classes
DOUBT = 0.25  # the variance of a coefficient, small lest one odd image unseat the prior
HEDGED_ROWS = 100  # of each class, at which a rule from picked labels gets half as much prior added
FLAWLESS = 0.02  # the share of errors that a prior may make and still be left as it is


def joined(embeddings: Tensor, prior: Tensor) -> Tensor:
    """The features: [N, D], [N, K] -> [N, D + K]"""
    return torch.cat([embeddings, _centred(prior)], 1)


@dataclass(frozen=True)
class Rule:
    """A linear rule, and the logits that it gives each judged row when fitted without that row."""

    weight: Tensor  # [D + K, K]
    bias: Tensor  # [K]
    logits: Tensor  # [rows, K]

    def __add__(self, other: "Rule") -> "Rule":
        return Rule(self.weight + other.weight, self.bias + other.bias, self.logits + other.logits)

    def __mul__(self, factor: Tensor | float) -> "Rule":
        return Rule(self.weight * factor, self.bias * factor, self.logits * factor)

    def __matmul__(self, matrix: Tensor) -> "Rule":
        return Rule(self.weight @ matrix, self.bias @ matrix, self.logits @ matrix)

    def shifted(self, offsets: Tensor) -> "Rule":
        return Rule(self.weight, self.bias + offsets, self.logits + offsets)

    def unit(self) -> "Rule":
        """Scaled so that the root mean square of its logits is 1."""
        return self * (1 / self.logits.square().mean().sqrt().clamp_min(1e-6))


class GroupDiscriminant:
    """For a pool with no blank and K classes, and the prior's logits [rows, K] for any rows.

    All rows teach alike, but in judging a rule each counts by its `fair` weight [N].
    """

    def __init__(
        self, pool: Pool, prior: Callable[[Tensor], Tensor], fair: Tensor | None = None
    ) -> None:
        self.pool, self.prior = pool, prior
        self.fair = torch.ones(len(pool)) if fair is None else fair
        self.classes, self.width = int(pool.labels.max()) + 1, int(pool.attributes.max()) + 1
        self.groups = pool.groups()
        # Values that vary within one class alone may be mere kinds of it, and not the real cue.
        values = overlap(pool.labels, pool.attributes).count_nonzero(1)  # [K]
        self.may_hide_cue = bool((values > 1).sum() < 2)
        self.folds = stratified_folds(self.groups, pool.units, FOLDS, pool.seed)
        self.trust = torch.ones(len(pool))  # the probability that a row's class is right

        sample = even_rows(self.groups, HELD_OUT, pool.seed)
        features = self._features(sample)
        self.centre = features.mean(0)
        self.scale = self._scale(features)

        self.held_rows = sample[self._can_hold_out()[sample]]
        self.judged = self.held_rows if len(self.held_rows) else sample

    def solve(self) -> Rule:
        """Fit, and where some labels prove to be wrong, fit again with less trust in those."""
        rule = self._fit()
        for _ in range(NOISE_PASSES if len(self.held_rows) else 0):
            trust = self._trust(rule)
            if trust is None:
                break
            self.trust = trust.square()  # a wrong label in a rare group costs more than a lost one
            rule = self._fit()
        return rule

    def _fit(self) -> Rule:
        """The regression and the prior, each without its lean, blended and evened out."""
        evidence = self._evidence(self.judged, (self.trust * self.fair)[self.judged])
        prior = self._prior_rule()
        even = even_weights(evidence.groups, evidence.weights)
        even *= even.sum() / even.square().sum()  # they sum to the effective sample size
        (earned,), _ = blend([prior.logits], evidence.labels, even, [1.0], [DOUBT])
        # Prompts that fail on the labelled images cannot tell the class from the attribute either.
        credit = min(max(earned / GOOD_PRIOR, 0), 1)
        errors = even @ (prior.logits.argmax(1) != evidence.labels).float()
        if self.may_hide_cue and errors + 1 < FLAWLESS * even.sum():
            return prior * earned  # the labels have nothing left to teach but a hidden cue
        of_attributes, *learnt = self._regressions(credit)

        # Where the held-out rows cannot part class from attribute, the blend stays at `start`.
        say = self._say_of_labels()
        share = max(say, 1 - credit)
        start = [share * max(earned, 1), (1 - say) * earned]
        if not len(self.held_rows):
            return learnt[1] * start[0] + prior * start[1]

        plain, prior = prior, _without_lean(prior, of_attributes, evidence)
        rules, losses, known = [], [], evidence.log_shares()
        while learnt:  # each is freed once it is blended
            rule = _without_lean(learnt.pop(), of_attributes, evidence)
            (of_learnt, of_prior), loss = blend(
                [rule.logits, prior.logits],
                evidence.labels,
                evidence.weights,
                start,
                variances=[share * DOUBT] * 2,
                known=known,
            )
            rules.append(rule * of_learnt + prior * of_prior)
            losses.append(loss)
        odds = torch.tensor(losses).neg().softmax(0)  # of the shrinkages
        rule = reduce(add, map(Rule.__mul__, rules, odds))
        rule = rule.shifted(equalising_offsets(rule.logits, evidence))
        if (self.fair == 1).all():
            return rule
        # Even weighted, a few picked labels misjudge the lean and the borders. So hedge.
        hedge = credit * HEDGED_ROWS / (HEDGED_ROWS + len(self.pool) / self.classes)
        return (rule + plain * (hedge * rule.logits.square().mean().sqrt())) * (1 / (1 + hedge))

    def _say_of_labels(self) -> float:
        """From 0 to 1, by the number of rows that part each class from the attribute.

        The eigenvalues count those rows for each contrast between classes. Their harmonic mean is
        near 0 if even a few contrasts have none.
        """
        sizes = self._evidence(torch.arange(len(self.pool)), self.trust).sizes.double()
        information = sizes.sum(1).diag() - sizes / sizes.sum(0).clamp_min(1e-6) @ sizes.T
        counts = torch.linalg.eigvalsh(information)[1:] + 0.1
        return float(1 / (1 + HALF_SAY * counts.reciprocal().sum() / max(len(counts), 1)))

    def _trust(self, rule: Rule) -> Tensor | None:
        """[N], or None if the labels look right."""
        rows, labels, attributes = self.judged, self.pool.labels, self.pool.attributes
        groups = self.groups[rows]
        stands_for = self.fair[rows] * self.groups.bincount()[groups] / groups.bincount()[groups]
        trust_in = label_noise(rule.logits, self._evidence(rows, stands_for / stands_for.mean()))
        if trust_in is None:
            return None
        trust = torch.empty(len(self.pool))
        for part in torch.arange(len(self.pool)).split(block_rows(len(self.centre))):
            logits = self._features(part) @ rule.weight + rule.bias
            trust[part] = trust_in(logits, labels[part], attributes[part])
        return trust.index_copy(0, rows, trust_in(rule.logits, labels[rows], attributes[rows]))

    def _evidence(self, rows: Tensor, weights: Tensor) -> Evidence:
        shape = self.classes, self.width
        return Evidence(self.pool.labels[rows], self.pool.attributes[rows], weights, shape)

    def _prior_rule(self) -> Rule:
        weight = torch.zeros(len(self.centre), self.classes)
        weight[-self.classes :].diagonal().fill_(1)
        return Rule(weight, torch.zeros(self.classes), _centred(self.prior(self.judged))).unit()

    def _regressions(self, credit: float) -> list[Rule]:
        """A rule for the attribute, then one for the class at each shrinkage, all of unit size.

        One pass over the rows gives each fold's moments; all fits come from those.
        """
        weights = even_weights(self.groups, self.trust)
        moments = {}
        for fold in self.folds.unique().tolist():
            chunks = (self.folds == fold).nonzero().flatten().split(block_rows(len(self.centre)))
            moments[fold] = reduce(add, (self._moments(rows, weights[rows]) for rows in chunks))

        whole = self._regress(reduce(add, moments.values()), credit)
        rules = [Rule(w, b, torch.empty(len(self.judged), len(b))) for w, b in whole]
        for fold in self.folds[self.judged].unique().tolist():
            fits = whole
            if len(self.held_rows):
                others = (part for other, part in moments.items() if other != fold)
                fits = self._regress(reduce(add, others), credit)
            inside = self.folds[self.judged] == fold
            features = self._features(self.judged[inside])
            for rule, (weight, bias) in zip(rules, fits, strict=True):
                rule.logits[inside] = features @ weight + bias
        return [rule.unit() for rule in rules]

    def _regress(self, moments: Moments, credit: float) -> list[tuple[Tensor, Tensor]]:
        """Weights and biases, for features that are neither centred nor scaled.

        At a `credit` of 1 the attribute explains all that either could, at 0 the class does.
        """
        effects = moments.effects(1e-4 + TIE_RIDGE * credit, 1e-4 + TIE_RIDGE * (1 - credit))
        middle = effects.classes.mean(0)
        classes, attributes = effects.classes - middle, effects.attributes
        covariance = effects.noise + classes.T @ classes / len(classes) + attributes.T @ attributes
        problems = [(attributes, effects.noise, 1.0)]
        problems += [(classes, covariance, shrinkage) for shrinkage in SHRINKAGES]
        fits = []
        for means, noise, shrinkage in problems:
            weight, _ = linear_discriminant(means, noise, shrinkage * effects.spread)
            scaled = weight * self.scale[:, None]
            fits.append((scaled, -middle @ weight - self.centre @ scaled))
        return fits

    def _moments(self, rows: Tensor, weights: Tensor) -> Moments:
        points = (self._features(rows) - self.centre) * self.scale
        weighted = points * weights[:, None]
        totals = points.new_zeros(self.classes + self.width, points.shape[1])
        totals.index_add_(0, self.pool.labels[rows], weighted)
        totals.index_add_(0, self.classes + self.pool.attributes[rows], weighted)
        return Moments(self._evidence(rows, weights).sizes, totals, weighted.T @ points)

    def _features(self, rows: Tensor) -> Tensor:
        return joined(self.pool.embeddings[rows], self.prior(rows))

    def _scale(self, features: Tensor) -> Tensor:
        """[D + K] factors that make the prior's logits as large in all as the embedding's spread.

        The logits are measured from 0 and count as at least 1, or a few rows that happen to agree
        would magnify them without bound.
        """
        of_image = features[:, : -self.classes].var(0, correction=0).sum()
        of_prior = features[:, -self.classes :].square().mean(0).sum()
        scale = torch.ones(features.shape[1])
        scale[-self.classes :] = (of_image / of_prior.clamp_min(1)).sqrt()
        return scale

    def _can_hold_out(self) -> Tensor:
        """[N]. A class in a single fold cannot be learnt without it; one class judges nothing."""
        present = torch.zeros(self.classes, FOLDS, dtype=torch.bool)
        present[self.pool.labels, self.folds] = True
        in_several = present.sum(1) > 1  # [K]
        return in_several[self.pool.labels] & (in_several.sum() > 1)


def _without_lean(rule: Rule, of_attributes: Rule, evidence: Evidence) -> Rule:
    """`rule`, less what the attribute adds to its held-out logits within a class.

    The groups' mean logits are regressed on their mean attribute logits. Single rows would not do:
    the noise in their attribute logits would flatten the slope.
    """
    (classes, width), groups = evidence.shape, evidence.groups
    weights = even_weights(groups, evidence.weights)[:, None]
    mass = torch.zeros(classes * width, 1).index_add_(0, groups, weights).view(classes, width, 1)
    shares = of_attributes * ((width - 1) ** 0.5 / width)  # as large as a one-hot attribute
    totals = torch.zeros(classes * width, width).index_add_(0, groups, shares.logits * weights)
    totals = totals.view(classes, width, width)
    of_class = totals.sum(1, keepdim=True) / mass.sum(1, keepdim=True).clamp_min(1e-9)
    contrasts = (totals / mass.clamp_min(1e-9) - of_class).flatten(0, 1)[groups]  # [rows, M]
    gram = (contrasts * weights).T @ contrasts + LEAN_RIDGE * torch.eye(width)
    lean = torch.linalg.solve(gram, (contrasts * weights).T @ rule.logits)  # [M, K]
    return (rule + shares @ -lean).unit()


def _centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(1, keepdim=True)
