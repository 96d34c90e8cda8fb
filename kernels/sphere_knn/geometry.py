"""Unit vectors and the sphere's log map."""

import torch
from torch import Tensor

from .rules import ANTIPODE_SINE


def unit_rows(rows: Tensor) -> Tensor:
    """Scale rows to length 1. Zero and non-finite rows come out as NaN."""
    rows = rows / rows.abs().amax(-1, keepdim=True)  # so that no square overflows or vanishes
    return rows / torch.linalg.vector_norm(rows, dim=-1, keepdim=True)


def log_map(points: Tensor, means: Tensor) -> tuple[Tensor, Tensor]:
    """Tangent vectors [..., d] of unit `points` at unit `means`, and their angles [...].

    The antipode has no direction: its vector is zero, while its angle stays pi.
    """
    cosine = (points * means).sum(-1, keepdim=True)
    across = points - cosine * means
    sine = torch.linalg.vector_norm(across, dim=-1, keepdim=True)
    angle = torch.atan2(sine, cosine)
    stretch = torch.where(sine > ANTIPODE_SINE, angle / sine, cosine.clamp_min(0))
    return across * stretch, angle.squeeze(-1)
