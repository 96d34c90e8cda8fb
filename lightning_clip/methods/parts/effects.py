"""A linear model of embeddings: a class's effect, plus an attribute's, plus shared noise."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_clip.methods.parts.rows import blocks

SOFT_RIDGE = 2  # pulls a name that few images are guessed to have towards the centre
MIN_LENGTH = 1e-4  # a shorter remainder is rounding, not a direction


@dataclass(frozen=True)
class Effects:
    classes: Tensor  # [C, D], each class's mean if all attributes were equally common in it
    attributes: Tensor  # [M, D], summing to zero
    noise: Tensor  # [D, D] covariance
    spread: Tensor  # the variance of an average coordinate

    def discriminant(self, shrinkage: float, suppression: float) -> tuple[Tensor, Tensor]:
        """Weight [D, C] and bias [C] of the classes' log likelihoods.

        `suppression` counts the attributes' effects as noise, so that no class leans on them.
        """
        noise = self.noise.addmm(self.attributes.T, self.attributes, alpha=suppression)
        return linear_discriminant(self.classes, noise, shrinkage * self.spread)


@dataclass(frozen=True)
class Moments:
    """Weighted sums over centred rows. They add up, so a pool can be read in pieces."""

    overlap: Tensor  # [C, M], the weight of each group
    totals: Tensor  # [C + M, D], the sum of each class, then of each attribute
    scatter: Tensor  # [D, D]

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(
            self.overlap + other.overlap, self.totals + other.totals, self.scatter + other.scatter
        )

    def effects(self, class_ridge: float, attribute_ridge: float) -> Effects:
        """Fitted jointly, so that an attribute that goes with a class is not credited to it.

        A ridge is the weight of imagined rows at the centre.
        """
        count = len(self.overlap)
        effects = torch.cat(additive_fit(self.overlap, self.totals, class_ridge, attribute_ridge))
        mass = self.overlap.sum()
        noise = self.scatter.addmm(self.totals.T, effects, alpha=-1) / mass
        spread = (self.scatter.diagonal().mean() / mass).clamp_min(1e-6)
        common = effects[count:].mean(0)  # what all attributes share belongs to the classes
        return Effects(effects[:count] + common, effects[count:] - common, noise, spread)


def additive_fit(
    overlap: Tensor, totals: Tensor, class_ridge: float, attribute_ridge: float
) -> tuple[Tensor, Tensor]:
    """The least-squares effects [C, D] and [M, D], from sums like those of `Moments`.

    Given the attributes' effects, a class's is a plain mean, so only M equations are solved.
    """
    overlap = overlap.double()
    of_classes, of_attributes = totals.double().split(list(overlap.shape))
    class_weights = overlap.sum(1, keepdim=True) + class_ridge
    shares = overlap / class_weights  # [C, M]
    gram = torch.diag(overlap.sum(0) + attribute_ridge) - shares.T @ overlap
    attributes = torch.linalg.solve(gram, of_attributes - shares.T @ of_classes)
    return (of_classes / class_weights - shares @ attributes).float(), attributes.float()


class SoftModel:
    """The model for one set of images whose classes and attributes are guesses that change."""

    def __init__(self, embeddings: Tensor) -> None:
        self.centre = embeddings.mean(0)
        self.points = embeddings - self.centre
        self.scatter = self.points.T @ self.points
        # The fewer images per dimension, the less their covariance can be trusted.
        self.doubt = 1 + embeddings.shape[1] / len(embeddings)

    def effects(self, classes: Callable[[slice], Tensor], attributes: Tensor) -> Effects:
        return self.moments(classes, attributes).effects(SOFT_RIDGE, SOFT_RIDGE)

    def moments(
        self, classes: Callable[[slice], Tensor], attributes: Tensor, held: Tensor | None = None
    ) -> Moments:
        """From the probabilities of `classes(rows)` and `attributes` [N, M], less `held` rows."""
        scatter = self.scatter
        if held is not None:
            scatter = scatter - self.points[held].T @ self.points[held]
        shape = [classes(slice(0)).shape[1], attributes.shape[1]]
        overlap, totals = scatter.new_zeros(shape), scatter.new_zeros(sum(shape), len(scatter))
        for rows in blocks(len(attributes), sum(shape)):
            both = torch.cat([classes(rows), attributes[rows]], 1)
            if held is not None:
                both[held[rows]] = 0
            overlap += both[:, : shape[0]].T @ both[:, shape[0] :]
            totals += both.T @ self.points[rows]
        return Moments(overlap, totals, scatter)


def linear_discriminant(
    means: Tensor, noise: Tensor, floor: Tensor | float
) -> tuple[Tensor, Tensor]:
    """Weight [D, K] and bias [K] of the log likelihoods of Gaussians with one covariance.

    With S = noise + floor * I and means m [K, D]: weight = S^-1 m, bias = -m' S^-1 m / 2.
    """
    covariance = noise.clone()
    covariance.diagonal().add_(floor)
    weight = torch.cholesky_solve(means.T, torch.linalg.cholesky(covariance)).contiguous()
    return weight, -(means.T * weight).sum(0) / 2


def orthonormal(vectors: Tensor) -> Tensor:
    """[K, D] by Gram-Schmidt, in order. Unlike QR, it skips a vector that adds no direction."""
    basis = vectors[:0].double()
    for vector in vectors.double():
        rest = without(vector, basis)
        if rest.norm() > MIN_LENGTH:
            basis = torch.cat([basis, rest[None] / rest.norm()])
    return basis.float()


def span_of_differences(vectors: Tensor) -> Tensor:
    """[K, D] orthonormal directions in which `vectors` differ from one another."""
    return orthonormal(vectors[1:] - vectors[0])


def without(vectors: Tensor, basis: Tensor) -> Tensor:
    """What is left of `vectors` outside the span of an orthonormal `basis`."""
    return vectors - vectors @ basis.T @ basis
