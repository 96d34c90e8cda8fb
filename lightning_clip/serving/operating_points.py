"""Thresholds that keep a promise in every group: a recall, or an error rate among the answers.

They are chosen on images that the classifier was not fitted on, by exact binomial tests. A
threshold must pass in every group, so a bad one must pass in the group where it is worst. That is
one test, and the confidence need not be divided among the groups.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from math import ceil, log
from typing import Literal, Self

import numpy as np
import torch
from scipy.special import bdtr
from torch import Tensor

from lightning_clip.config.decisions import DecisionsConfig
from lightning_clip.methods.parts.rows import lead_of_others
from lightning_clip.serving.parts import Part
from lightning_clip.serving.probabilities import as_logits

ABSTAINS = -1
CANDIDATES = {1: 0.04, 0.95: 0.02, 0.9: 0.03, 0.8: 0.05, 0.7: 0.06, 0.6: 0.1, 0.45: 0.6, 0.2: 0.1}
"""Thresholds to abstain at: the least share of each group that is answered, and its share of risk.

Most of the risk goes where a small group has its best chance: few errors, and still enough answers.
"""
ROUNDING = 1e-9  # lest `images_needed` be just too few
FINITE = 1e30  # a plug-in's scores may be infinite, and their differences must be numbers

Over = Literal["groups", "classes"]


def images_needed(options: DecisionsConfig) -> int:
    """The fewest of a group that can bear out the promise, if there is no mistake among them."""
    if options.max_error:
        risk = max(CANDIDATES.values()) * (1 - options.confidence)
        return ceil(log(risk) / log(1 - options.max_error))
    return ceil(log(1 - options.confidence) / log(*options.recall.values()))


def mistakes_allowed(images: int, rate: float, risk: float) -> int:
    """The most among so many `images` that still show their true rate to be below `rate`, or -1."""
    return int((bdtr(np.arange(images), images, rate) <= risk * (1 + ROUNDING)).sum()) - 1


@dataclass(frozen=True)
class OperatingPoint(Part, ABC):
    target: float
    confidence: float
    over: Over
    threshold: float
    takes_log: bool = field(default=False, kw_only=True)  # the threshold is for `as_logits`

    @abstractmethod
    def __call__(self, scores: Tensor) -> Tensor:
        """[N, C] -> [N]: a class, or ABSTAINS."""

    @abstractmethod
    def statement(self, classes: list[str]) -> str: ...

    def _promising(self, promise: str) -> str:
        limit = " A rare group within a class may do worse." * (self.over == "classes")
        return f"With {100 * self.confidence:g}% confidence, {promise}.{limit}"


@dataclass(frozen=True)
class Recall(OperatingPoint):
    """Answers `label` if its score leads by at least the threshold, and else the best other."""

    label: int

    @classmethod
    def fit(
        cls, samples: list[Tensor], label: int, target: float, confidence: float, over: Over
    ) -> Self:
        """From the scores [n, C] of each group of the class, with n at least `images_needed`."""
        lowest = []
        for scores in samples:
            leads = _lead(scores, torch.full((len(scores),), label)).sort().values
            lowest.append(float(leads[mistakes_allowed(len(leads), 1 - target, 1 - confidence)]))
        return cls(target, confidence, over, min(lowest), label)

    def __call__(self, scores: Tensor) -> Tensor:
        own = torch.full_like(scores[:, 0], self.label, dtype=torch.int64)
        is_own = torch.arange(scores.shape[1], device=scores.device) == self.label
        others = scores.clamp_min(-FINITE).masked_fill(is_own, -torch.inf).argmax(1)
        return own.where(_lead(as_logits(scores, self.takes_log), own) >= self.threshold, others)

    def statement(self, classes: list[str]) -> str:
        where = " in every group" * (self.over == "groups")
        name, share = classes[self.label], f"{100 * self.target:g}%"
        return self._promising(f"the recall of {name!r} is at least {share}{where}")


@dataclass(frozen=True)
class Abstention(OperatingPoint):
    """Answers if the highest score leads the next by more than the threshold."""

    @classmethod
    def fit(
        cls, samples: list[tuple[Tensor, Tensor]], target: float, confidence: float, over: Over
    ) -> Self | None:
        """From each group's scores [n, C] and labels [n]. None if no threshold passes.

        The error rate need not fall as the threshold rises, so the risk is divided among the
        candidates, as in Learn then Test (Angelopoulos et al. 2021).
        """
        margins = [_lead(scores, scores.argmax(1)) for scores, _ in samples]
        wrong = [scores.argmax(1) != labels for scores, labels in samples]
        passed = []
        for answered, share in CANDIDATES.items():
            risk = share * (1 - confidence)
            threshold = min(_leaving(own, answered, target, risk) for own in margins)
            answers = (own[margin > threshold] for own, margin in zip(wrong, margins, strict=True))
            if all(int(own.sum()) <= mistakes_allowed(len(own), target, risk) for own in answers):
                passed.append(threshold)
        return cls(target, confidence, over, min(passed)) if passed else None

    def __call__(self, scores: Tensor) -> Tensor:
        best = scores.argmax(1)
        lead = _lead(as_logits(scores, self.takes_log), best)
        return best.masked_fill(lead <= self.threshold, ABSTAINS)

    def statement(self, classes: list[str]) -> str:
        where, share = "group" if self.over == "groups" else "class", f"{100 * self.target:g}%"
        return self._promising(f"at most {share} of the answers are wrong in every {where}")


def _lead(scores: Tensor, own: Tensor) -> Tensor:
    return -lead_of_others(scores.clamp(-FINITE, FINITE), own)


def _leaving(margins: Tensor, share: float, rate: float, risk: float) -> float:
    """A threshold below about this share of the margins: the fewest that allow as many mistakes.

    It depends only on how many lie above it, so those are still a fair sample.
    """
    counts = np.arange(len(margins) + 1)
    allowed = max(mistakes_allowed(round(share * len(margins)), rate, risk), 0)
    kept = int((bdtr(np.minimum(allowed, counts), counts, rate) > risk).sum())
    if share == 1 or kept >= len(margins):
        return -1  # no margin is negative
    return float(margins.sort(descending=True).values[kept])
