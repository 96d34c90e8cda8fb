"""What held-out logits say: how to blend them, where the borders lie, which labels are wrong."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from lightning_clip.methods.parts.rows import blocks

HALF_WEIGHT_SIZE = 4  # rows with which a group weighs half as much as a large one
OFFSET_STEPS = 40
OFFSET_DECAY = 0.15  # pulls the offsets towards zero
OFFSET_DOUBT = 10  # and so does this, divided by the rows of the class
SMOOTHING = 0.5  # in logits: a row this near the border counts as part of an error
IMAGINED_ROWS = 20  # at its class's error rate, so that a tiny group cannot steer an offset
ERROR_FLOOR = 0.15  # added to each rate, or 1% against 0.1% would weigh like 50% against 5%
NOISE_RANGE = (0.015, 0.35)  # a lower share harms little; a higher one is a task not understood
NOISE_ROWS = 100  # among fewer, two or three hard images would pass for wrong labels
NOISE_COST = 5  # in log likelihood per share, so that a few odd rows are not called noise


@dataclass(frozen=True)
class Evidence:
    """The labels of some rows, and how much each row counts."""

    labels: Tensor  # [N]
    attributes: Tensor  # [N]
    weights: Tensor  # [N]
    shape: tuple[int, int]  # K classes, M attributes

    @cached_property
    def groups(self) -> Tensor:  # [N]
        return self.labels * self.shape[1] + self.attributes

    @cached_property
    def sizes(self) -> Tensor:  # [K, M]
        return self.totals(self.weights)

    def totals(self, values: Tensor) -> Tensor:
        """[N] -> [K, M]"""
        return self.groups.bincount(values, self.shape[0] * self.shape[1]).view(self.shape)

    def log_shares(self) -> Tensor:
        """[N, K]: what a row's attribute alone says of its class."""
        return (self.sizes.T + 1e-2).log()[self.attributes]


def even_weights(groups: Tensor, weights: Tensor) -> Tensor:
    """[N], so that a group of weight n gets n / (n + 4) in all: large groups count alike."""
    return weights / (groups.bincount(weights)[groups] + HALF_WEIGHT_SIZE)


def even_by_class(labels: Tensor, groups: Tensor, weights: Tensor) -> Tensor:
    """`even_weights` [N] with the same sum in every class, even one that lacks a group."""
    even = even_weights(groups, weights)
    return even / labels.bincount(even)[labels].clamp_min(1e-9)


def blend(
    logits: Sequence[Tensor],
    labels: Tensor,
    weights: Tensor,
    start: Sequence[float],
    variances: Sequence[float],
    known: Tensor | None = None,
) -> tuple[list[float], float]:
    """Coefficients for some sets of logits [N, K], and the penalised log loss that they reach.

    A Gaussian prior holds them near `start`. The `known` logits [N, K] are added as they are, so
    that a set earns nothing for repeating them. Only the last coefficient can be negative: prompts
    may be the wrong way round, but held-out logits only seem to be when rows are few.
    """

    def loss(coefficients: Tensor) -> tuple[Tensor, Tensor]:
        gradient = (coefficients - torch.tensor(start)) / torch.tensor(variances)
        total = (gradient @ (coefficients - torch.tensor(start)) / 2).double()
        for rows in blocks(len(labels), len(logits) * logits[0].shape[1]):
            sets = torch.stack([part[rows] for part in logits])
            mixed = torch.tensordot(coefficients, sets, 1) + (0 if known is None else known[rows])
            own, slopes = _likelihood(mixed, labels[rows])
            total -= (weights[rows] * own).sum(dtype=total.dtype)
            gradient -= (sets * slopes).sum(2) @ weights[rows]
        return total, gradient

    bounds = [(0, np.inf)] * (len(logits) - 1) + [(-np.inf, np.inf)]
    coefficients, lowest = _minimum(loss, torch.tensor(start), bounds)
    return coefficients.tolist(), lowest


def equalising_offsets(logits: Tensor, evidence: Evidence) -> Tensor:
    """[K] offsets that bring the error rates of the classes' worst groups together."""
    sizes, offsets = evidence.sizes, torch.zeros(logits.shape[1])
    even = even_weights(evidence.groups, evidence.weights)
    mass = evidence.totals(even).sum(1, keepdim=True).clamp_min(1e-9)
    judged = sizes.sum(1) > 0
    decay = OFFSET_DECAY + OFFSET_DOUBT / sizes.sum(1).clamp_min(1e-3)
    own = evidence.labels[:, None] == torch.arange(len(offsets))
    for _ in range(OFFSET_STEPS):
        shifted = logits + offsets
        margins = shifted[own] - shifted.masked_fill_(own, -torch.inf).amax(1)
        errors = (-margins / SMOOTHING).sigmoid()
        of_class = evidence.totals(errors * even).sum(1, keepdim=True) / mass
        imagined = evidence.totals(errors * evidence.weights) + IMAGINED_ROWS * of_class
        worst = ((imagined / (sizes + IMAGINED_ROWS)).amax(1) + ERROR_FLOOR).log()
        offsets += judged * (worst - worst[judged].mean() - decay * offsets) / (2 + decay)
    return offsets


def label_noise(
    logits: Tensor, evidence: Evidence
) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
    """What gives any logits, labels and attributes the probability [N] that each label is right.

    None if hardly any label is wrong. The model is that logits and attribute predict the true
    class, and that some share of the labels names another class at random. A hard task errs less
    and less as the logits grow, whereas wrong labels are as common among the surest rows.
    """
    if len(logits) < NOISE_ROWS:
        return None
    classes, width = evidence.shape
    first = (evidence.sizes.T + 1e-2).log()  # [M, K]
    size = logits.square().mean().sqrt().clamp_min(1e-6)

    def explain(
        values: Tensor, logits: Tensor, labels: Tensor, attributes: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Each label's probability if right and if wrong, its likelihood, and the slopes."""
        noise, sharpness, shares = values[0] / 10, values[1] / size, values[2:].view(width, -1)
        own, slopes = _likelihood(sharpness * logits + (first + shares)[attributes], labels)
        right, wrong = own.exp(), -own.expm1() / (classes - 1)
        return right, wrong, (1 - noise) * right + noise * wrong, slopes

    def loss(values: Tensor) -> tuple[Tensor, Tensor]:
        noise, gradient = values[0] / 10, 0.1 * (values - start)
        gradient[0] = NOISE_COST / 10
        total = NOISE_COST * noise + 0.05 * (values - start)[1:].square().sum()
        for rows in blocks(len(logits), classes):
            attributes, weights = evidence.attributes[rows], evidence.weights[rows]
            right, wrong, both, slopes = explain(
                values, logits[rows], evidence.labels[rows], attributes
            )
            slopes *= (weights * (1 - noise * classes / (classes - 1)) * right / both)[:, None]
            total -= weights @ both.log()
            gradient[0] -= weights @ ((wrong - right) / both) / 10
            gradient[1] -= (slopes * logits[rows]).sum() / size
            gradient[2:].view(width, -1).index_add_(0, attributes, -slopes)
        return total, gradient

    def trust(values: Tensor, logits: Tensor, labels: Tensor, attributes: Tensor) -> Tensor:
        right, _, both, _ = explain(values, logits, labels, attributes)
        return (1 - values[0] / 10) * right / both

    # The noise is held in tenths, which gives it the scale of the other values.
    start = torch.cat([torch.tensor([1.0, 2.0]), torch.zeros(classes * width)])
    bounds = [(0.01, 4.5), (0, np.inf)]
    values, _ = _minimum(loss, start, bounds + [(-np.inf, np.inf)] * (classes * width))
    return partial(trust, values) if NOISE_RANGE[0] < values[0] / 10 < NOISE_RANGE[1] else None


def _likelihood(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The labels' log probabilities [N], and their slopes [N, K] along the logits."""
    logs, rows = logits.log_softmax(1), torch.arange(len(labels))
    slopes = -logs.clamp_min(-50).exp()  # clear of float32's slow denormal range
    slopes[rows, labels] += 1
    return logs[rows, labels], slopes


def _minimum(
    loss: Callable[[Tensor], tuple[Tensor, Tensor]],
    start: Tensor,
    bounds: Sequence[tuple[float, float]],
) -> tuple[Tensor, float]:
    """Where a `loss` that also returns its gradient is lowest, and how low."""

    def in_numpy(values: np.ndarray) -> tuple[float, np.ndarray]:
        total, gradient = loss(torch.from_numpy(values).float())
        return float(total), gradient.double().numpy()

    options = {"maxiter": 40, "ftol": 1e-8}  # float32 resolves no more
    found = minimize(
        in_numpy,
        start.double().numpy(),
        jac=True,
        method="L-BFGS-B",
        bounds=bounds,
        options=options,
    )
    return torch.from_numpy(found.x).float(), float(found.fun)
