"""Sorting images by a cue, each by a rule that was learnt from other images."""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from lightning_clip.methods.base import UNKNOWN
from lightning_clip.methods.parts.cues import (
    FAINT_GAP,
    MIN_ROWS,
    _candidates,
    _numbered,
    _Reader,
    _starts,
    overlap,
)
from lightning_clip.methods.parts.rows import nearest_prompts


def cross_fitted(embeddings: Tensor, labels: Tensor, folds: Tensor, seed: int) -> Tensor:
    """[N]: the cue's value for each row of fold 0 or 1, as learnt from all the other rows."""
    found = []
    for fold in (0, 1):
        points = embeddings[folds != fold]
        if len(points) < MIN_ROWS:
            return torch.full_like(labels, UNKNOWN)
        values = _clearest_split(points, labels[folds != fold])
        if not values.any():
            return torch.full_like(labels, UNKNOWN)
        centres = torch.stack([points[values == value].mean(0) for value in values.unique()])
        found.append(nearest_prompts(embeddings, torch.nn.functional.normalize(centres)))
    first, second = linear_sum_assignment(overlap(*found).numpy(), maximize=True)
    renamed = torch.full((int(found[1].max()) + 1,), UNKNOWN)
    renamed[second] = torch.from_numpy(first)
    return torch.where(folds == 0, found[0], renamed[found[1]])


def _clearest_split(points: Tensor, labels: Tensor) -> Tensor:
    reader = _Reader(points, _numbered(labels))
    splits = [split for split in _candidates(reader, _starts(reader)) if split.gap > FAINT_GAP]
    if not splits:
        return torch.zeros_like(labels)
    return max(splits, key=lambda split: split.gap * float(split.exceptions.float().mean())).sides
