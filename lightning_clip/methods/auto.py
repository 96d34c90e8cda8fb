"""The method with the best cross-validated worst group, among those that the labels allow."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from lightning_clip.methods.balanced import Balanced, HeldOut
from lightning_clip.methods.base import (
    UNKNOWN,
    HeldOutScores,
    Method,
    Pool,
    Prompts,
    Queries,
    Splits,
    Stored,
)
from lightning_clip.methods.dat import Dat
from lightning_clip.methods.label_free import LabelFree
from lightning_clip.methods.parts.attributes import with_attributes, without_cues
from lightning_clip.methods.parts.references import MIN_REFERENCES
from lightning_clip.methods.parts.rows import rows_by_group
from lightning_clip.methods.zero_shot import GroupPrompts, ZeroShot
from lightning_clip.metrics.accuracy import accuracy_by_group
from lightning_clip.utils.console import log

LAMBDAS = (10.0, 1.0)  # the two that DAT's paper uses
TRIAL_HERDINGS = 4  # enough to tell whether DAT leads clearly
IMAGINED_ROWS = 10  # at the mean accuracy, so that a tiny group is not the worst by chance
MIN_GROUP = 10  # held-out rows in every group, without which nothing is compared
REQUIRED_LEAD = 2  # standard errors by which a rival must beat balanced

Candidate = tuple[str, Method, Tensor]
"""A name, a method, and its scores for the held-out rows."""


@dataclass
class Auto(Method):
    uses = frozenset({"class", "attribute"})
    reads_subclasses = True

    pool: Splits = ("train", "val")
    suspects: bool = True
    """Whether to try the usual suspects where no image has an attribute."""

    choice = Stored[str]("choice")
    chosen = Stored[Method]("chosen")
    worst_groups = Stored[dict[str, float]]("worst_groups")  # each candidate's, cross-validated

    def check_pool(self, labels: Tensor) -> None:
        """Any will do, even an empty one."""

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self.worst_groups = {}
        self._held_out: HeldOutScores | None = None
        if (pool.labels == UNKNOWN).all():
            self.choice = "label_free"
            self.chosen = LabelFree(self.pool, self.suspects).fit(prompts, pool)
        else:
            self._choose(prompts, pool)
        log.info(f"auto chose {self.choice}.")
        return self

    def score(self, queries: Queries) -> Tensor:
        return self.chosen.score(queries)

    def references(self) -> Tensor | None:
        return self.chosen.references()

    def doubts(self) -> Tensor | None:
        return self.chosen.doubts()

    def held_out_scores(self, prompts: Prompts, pool: Pool) -> HeldOutScores | None:
        return self._held_out

    def _choose(self, prompts: Prompts, pool: Pool) -> None:
        balanced = Balanced(self.pool, self.suspects)
        held = balanced.cross_fit(prompts, pool)
        self.choice, self.chosen, self._held_out = "balanced", balanced, held.scored
        # Wrong labels gather in the rare groups, where they would reward the worst rival.
        if held.is_noisy or not _covers_all_groups(held.pool):
            return
        by_attribute = prompts.task.worst_over == "attributes"
        groups = without_cues(prompts, held.pool).attributes if by_attribute else held.pool.groups()
        own, own_error = _worst_group(held.predictions == held.pool.labels, groups)
        self.worst_groups["balanced"] = best = own
        for name, rival, scores in _rivals(prompts, balanced, held):
            worst, error = _worst_group(scores.argmax(1) == held.pool.labels, groups)
            self.worst_groups[name] = worst
            if worst > best and worst > own + REQUIRED_LEAD * math.hypot(own_error, error):
                self.choice, self.chosen, best = name, rival, worst
                self._held_out = replace(
                    held.scored, scores=scores, are_ratios=isinstance(rival, Dat)
                )
        if isinstance(self.chosen, Dat):  # so far it was fitted on folds only
            self.chosen.fit(prompts, with_attributes(prompts, pool.labelled()))


def in_effect(method: Method) -> Method:
    """The fitted method whose scores these are."""
    return method.chosen if isinstance(method, Auto) else method


def _covers_all_groups(held: Pool) -> bool:
    """If not, the rule that leans most on the attribute would look best."""
    if not len(held):
        return False
    sizes = held.groups().unique(return_counts=True)[1]
    possible = len(held.labels.unique()) * len(held.attributes.unique())
    return int((sizes >= MIN_GROUP).sum()) == possible


def _rivals(prompts: Prompts, balanced: Balanced, held: HeldOut) -> Iterator[Candidate]:
    unsupervised = {  # these read no class, so every row is held out
        "label_free": balanced.prior,
        "zero_shot": ZeroShot().fit(prompts, held.pool),
        "group_prompts": GroupPrompts().fit(prompts, held.pool),
    }
    for name, method in unsupervised.items():
        yield name, method, method.score(Queries(held.pool.embeddings))
    if len(held.pool.labels.unique()) == len(prompts.task.classes):
        yield from _dat_rivals(prompts, balanced, held)


def _dat_rivals(prompts: Prompts, balanced: Balanced, held: HeldOut) -> Iterator[Candidate]:
    """One for each lambda, unfitted; none if some fold leaves too little to fit on."""
    scores = torch.empty(len(LAMBDAS), *held.scored.scores.shape, dtype=torch.float64)
    for fold in held.folds.unique():
        inside = held.folds == fold
        rest = without_cues(prompts, held.pool[~inside])  # DAT has no prompts for a found cue
        embeddings = held.pool.embeddings[inside]
        members = rows_by_group(prompts.task, rest.labels, rest.attributes)
        if max(map(len, members)) < MIN_REFERENCES:
            return
        dat = Dat(herdings=TRIAL_HERDINGS).fit_groups(prompts, rest, members)
        for index, lambda_ in enumerate(LAMBDAS):
            scores[index, inside] = dat.variant(lambda_=lambda_).score(Queries(embeddings))
    for lambda_, own in zip(LAMBDAS, scores, strict=True):
        yield f"dat with lambda {lambda_:g}", Dat(lambda_=lambda_, pool=balanced.pool), own


def _worst_group(correct: Tensor, groups: Tensor) -> tuple[float, float]:
    """The lowest group accuracy, shrunk towards the mean, and its standard error."""
    _, hits, sizes = accuracy_by_group(correct, groups)
    accuracies = (hits + IMAGINED_ROWS * (hits / sizes).mean()) / (sizes + IMAGINED_ROWS)
    worst, group = accuracies.min(0)
    return float(worst), float((worst * (1 - worst) / sizes[group]).sqrt())
