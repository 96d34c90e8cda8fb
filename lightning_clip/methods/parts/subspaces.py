"""Spans of prompts, and projecting them away."""

import torch
from torch import Tensor

MIN_LENGTH = 1e-4  # a shorter remainder is rounding, not a direction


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
