"""Turning held-out scores into blend weights and class offsets."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from lightning_clip.methods.parts.blocks import blocks

NEWTON_STEPS = 10
MAX_STEP = 1.5  # a full Newton step can overshoot where the classes are separable
OFFSET_STEPS = 40
OFFSET_RATE = 0.5
OFFSET_DECAY = 0.15  # pulls the offsets towards zero
SMOOTHING = 0.5  # in logits: a row this near the boundary counts as part of an error
IMAGINED_ROWS = 60  # at the average error rate, so that a tiny group cannot steer an offset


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
