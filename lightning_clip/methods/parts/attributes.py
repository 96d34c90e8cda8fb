"""Reading the spurious attribute off images that are not labelled with it."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from lightning_clip.methods.base import UNKNOWN, Pool
from lightning_clip.methods.parts.effects import SoftModel, linear_discriminant
from lightning_clip.methods.parts.sampling import random_rows
from lightning_clip.methods.parts.subspaces import orthonormal
from lightning_clip.methods.prompts import Prompts

SAMPLE = 20_000  # rows that the directions are learnt from
ROUNDS = 3
SHRINKAGE = 8
MIXTURE_STEPS = 15
ENOUGH_KNOWN = 4  # rows of each attribute from which they are a better start than the prompts


def attribute_embeddings(prompts: Prompts) -> Tensor:
    """[M, D]: the mean of each attribute's further wordings, or without any, its prompt."""
    if not prompts.task.attribute_wordings:
        return prompts.attributes
    wordings = prompts.wordings
    total = torch.zeros(len(prompts.task.attributes), wordings.embeddings.shape[1])
    return normalize(total.index_add(0, wordings.parents, wordings.embeddings), dim=1)


def completed_attributes(prompts: Prompts, pool: Pool) -> Tensor:
    """[N]: the attributes of a pool whose classes are all known, with the blanks inferred.

    The prompts give a first guess. Then, in turn, the guess gives the direction in which the
    attribute moves images of one class, and that direction gives a better guess.
    """
    count = len(prompts.task.attributes)
    known = pool.attributes != UNKNOWN
    if count < 2:
        return torch.zeros_like(pool.attributes)
    if known.all():
        return pool.attributes
    if pool.attributes[known].bincount(minlength=count).min() >= ENOUGH_KNOWN:
        examples = pool[random_rows(known, SAMPLE, pool.seed)]
        given = one_hot(examples.attributes, count).float()
        directions = _directions(SoftModel(examples.embeddings), examples.labels, given)
    else:
        directions = attribute_embeddings(prompts).T
    sample = pool[random_rows(torch.ones_like(known), SAMPLE, pool.seed)]
    model = SoftModel(sample.embeddings)
    for step in range(ROUNDS):
        # The first guess is rough, and would be swamped by each class's own attribute shares.
        strata = sample.labels if step else torch.zeros_like(sample.labels)
        guess = _mixture(sample.embeddings @ directions, strata, sample.attributes)
        directions = _directions(model, sample.labels, guess)
    return _mixture(pool.embeddings @ directions, pool.labels, pool.attributes).argmax(1)


def _directions(model: SoftModel, labels: Tensor, attributes: Tensor) -> Tensor:
    effects = model.effects(one_hot(labels).float(), attributes)
    floor = SHRINKAGE * model.doubt * effects.spread
    return linear_discriminant(effects.attributes, effects.noise, floor)[0]


def _mixture(scores: Tensor, strata: Tensor, given: Tensor) -> Tensor:
    """[N, M] probabilities from badly calibrated scores [N, M].

    One Gaussian per attribute, with a shared covariance, and shares that differ between strata.
    """
    count = scores.shape[1]
    scores = scores.double() - scores.mean(0)
    points = scores[:, 1:] - scores[:, :1]  # only differences between attributes matter
    points /= points.square().mean().sqrt().clamp_min(1e-12)
    blank = (given == UNKNOWN)[:, None]
    fixed = one_hot(given.clamp_min(0), count).double()
    guess = one_hot(scores.argmax(1), count).double().where(blank, fixed)
    for _ in range(MIXTURE_STEPS):
        totals = guess.T @ points
        means = totals / guess.sum(0).clamp_min(1e-6)[:, None]
        noise = (points.T @ points - totals.T @ means) / len(points)
        weight, bias = linear_discriminant(means, noise, 1e-3)
        shares = guess.new_ones(int(strata.max()) + 1, count).index_add(0, strata, guess)
        logits = points @ weight + bias + shares.log()[strata]
        guess = logits.softmax(1).where(blank, fixed)
    return guess.float()


def attribute_span(prompts: Prompts) -> Tensor:
    """[K, D] orthonormal directions in which the attributes' wordings differ."""
    if not prompts.task.attributes:
        return prompts.classes[:0]
    texts = prompts.wordings.embeddings if prompts.task.attribute_wordings else prompts.attributes
    return orthonormal(texts[1:] - texts[0])
