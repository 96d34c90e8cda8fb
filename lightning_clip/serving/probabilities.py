"""Scores as probabilities: a softmax, as sharp as held-out images show that it may be.

One factor scales all scores, so the most probable class is the one with the highest score.
"""

from dataclasses import dataclass, replace
from math import exp, log
from typing import Self

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from lightning_clip.methods.base import HeldOutScores, Mix
from lightning_clip.serving.parts import Part

MIN_IMAGES = 20  # held out
LOG_RANGE = (-7, 7)  # of the sharpness, for scores whose usual margin is 1
TINY = 1e-12
MIXES: dict[Mix, str] = {
    "groups": "the groups of a class are equally common",
    "guessed groups": "the groups that it guessed within a class are equally common",
    "classes": "a class is made up as in the pool",
    "pool": "a class is made up as in the pool",
}


@dataclass(frozen=True)
class Probabilities(Part):
    sharpness: float
    mix: Mix
    images: int  # held out
    fitted_shares: list[float]  # of the classes in `mix`
    takes_log: bool  # of the scores
    given_shares: list[float] | None = None  # the user's, which take their place

    @classmethod
    def fit(cls, held: HeldOutScores) -> Self | None:
        """None if too few images were held out."""
        if len(held.labels) < MIN_IMAGES or len(held.labels.unique()) < 2:
            return None
        shares = torch.ones(held.scores.shape[1], dtype=torch.float64)
        if held.mix == "pool":  # a class that was not held out is no commoner than the rarest
            shares = held.labels.bincount(held.weights.double(), len(shares))
            shares = shares.clamp_min(shares[shares > 0].min())
        fitted_shares = (shares / shares.sum()).tolist()
        return cls(_sharpness(held), held.mix, len(held.labels), fitted_shares, held.are_ratios)

    def __call__(self, scores: Tensor) -> Tensor:  # [N, C] -> [N, C]
        logits = as_logits(scores, self.takes_log) * self.sharpness
        if self.given_shares:  # Bayes' rule
            odds = scores.new_tensor(self.given_shares) / scores.new_tensor(self.fitted_shares)
            logits = logits + odds.log()
        return logits.softmax(1)

    @property
    def shares(self) -> list[float]:
        return self.given_shares or self.fitted_shares

    def with_shares(self, shares: list[float]) -> Self:
        return replace(self, given_shares=[share / sum(shares) for share in shares])

    def statement(self) -> str:
        classes = "are as common as in the pool" if self.mix == "pool" else "are equally common"
        classes = "have the given shares" if self.given_shares else classes
        limit = " They may be far off in a group that had few labels." * ("groups" in self.mix)
        return f"The probabilities hold where the classes {classes}, and {MIXES[self.mix]}.{limit}"


def as_logits(scores: Tensor, takes_log: bool) -> Tensor:
    """The logarithm is mirrored for negative scores, so that it keeps their order."""
    return scores.sign() * ((scores.abs() + TINY).log() - log(TINY)) if takes_log else scores


def _sharpness(held: HeldOutScores) -> float:
    """The likeliest, if one image in n + 2 were of its runner-up class (after Platt 1999).

    Without that, images that are all right would make every answer certain.
    """
    scores, labels = as_logits(held.scores, held.are_ratios).float(), held.labels[:, None]
    weights = held.weights.double() / held.weights.sum()
    doubt = 1 / (1 / weights.square().sum() + 2)  # n is the effective number of images
    own, rival = scores.gather(1, labels), scores.scatter(1, labels, -torch.inf).amax(1, True)
    size = float((own - rival).abs().median().clamp_min(1e-12))
    leads = (scores - own.lerp(rival, float(doubt))) / size

    def loss(log_sharpness: float) -> float:
        return float(weights @ (leads * exp(log_sharpness)).logsumexp(1).double())

    return exp(minimize_scalar(loss, bounds=LOG_RANGE, options={"xatol": 1e-3}).x) / size
