"""Orth-Cali: project the spurious prompts out of class prompts that pairs of prompts calibrate.

    w <- normalize(P (I + lambda Q)^-1 w)

P removes the span of the spurious prompts, and Q is `_pair_scatter` of the candidates.
"""

from dataclasses import dataclass
from typing import Annotated, Self

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.config.task import Task, fill
from lightning_clip.methods.base import NonNegative, Pool, Prompts
from lightning_clip.methods.parts.effects import orthonormal, without
from lightning_clip.methods.zero_shot import ZeroShot

ClassTemplates = tuple[Annotated[str, Field(pattern=r"\{class\}")], ...]


@dataclass
class OrthCali(ZeroShot):
    class_prompts: ClassTemplates = ()
    """By default, the task's."""
    spurious: tuple[str, ...] = ()
    """Prompts whose span is removed. By default, the attribute prompts."""
    candidates: ClassTemplates = ()
    """Prompts that should score alike within a class. By default, the group prompts."""
    lambda_: NonNegative = 1000.0
    """Strength of the calibration."""

    def check(self, task: Task) -> None:
        if not (self.spurious and self.candidates):
            self.need_attributes(task)

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        spurious = prompts.embed(self.spurious) if self.spurious else prompts.attributes
        templates = self.class_prompts
        classes = _worded(prompts, templates).mean(1) if templates else prompts.classes
        candidates = _worded(prompts, self.candidates) if self.candidates else prompts.groups
        scatter = _pair_scatter(candidates.double())
        calibration = torch.eye(len(scatter)) + self.lambda_ * scatter
        calibrated = torch.linalg.solve(calibration, classes.double().T).T.float()
        self.classes = normalize(without(calibrated, orthonormal(spurious)), dim=1)
        return self


def _worded(prompts: Prompts, templates: tuple[str, ...]) -> Tensor:
    """[C, T, D]: each class in each of T templates."""
    task = prompts.task
    texts = [fill(template, task.phrase(y)) for y in task.classes for template in templates]
    return prompts.embed(texts).unflatten(0, (len(task.classes), -1))


def _pair_scatter(candidates: Tensor) -> Tensor:
    """[C, T, D] -> [D, D]: the mean of (p - q)(p - q)' over all pairs within a class."""
    classes, count, _ = candidates.shape
    # Over all pairs, that mean is twice the sample covariance.
    centred = (candidates - candidates.mean(1, keepdim=True)).flatten(0, 1)
    return 2 * centred.T @ centred / (classes * max(count - 1, 1))
