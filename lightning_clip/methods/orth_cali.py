"""Orth-Cali: project the spurious prompts out of class prompts that pairs of prompts calibrate."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.config.methods import OrthCaliSettings
from lightning_clip.methods.base import Pool
from lightning_clip.methods.groups import need_attributes
from lightning_clip.methods.parts.subspaces import orthonormal, without
from lightning_clip.methods.prompts import Prompts
from lightning_clip.methods.zero_shot import ZeroShot
from lightning_clip.task import Task, fill


@dataclass
class OrthCali(OrthCaliSettings, ZeroShot):
    def check(self, task: Task) -> None:
        if not (self.spurious and self.candidates):
            need_attributes("orth_cali", task)

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        spurious = prompts.embed(self.spurious) if self.spurious else prompts.attributes
        classes = (
            self._worded(prompts, self.class_prompts).mean(1)
            if self.class_prompts
            else prompts.classes
        )
        candidates = self._worded(prompts, self.candidates) if self.candidates else prompts.groups
        calibration = torch.eye(classes.shape[1]) + self.lambda_ * _pair_scatter(
            candidates.double()
        )
        calibrated = torch.linalg.solve(calibration, classes.double().T).T.float()
        self.classes = normalize(without(calibrated, orthonormal(spurious)), dim=1)
        return self

    @staticmethod
    def _worded(prompts: Prompts, templates: tuple[str, ...]) -> Tensor:
        """[C, T, D]"""
        task = prompts.task
        texts = [fill(template, task.phrase(y)) for y in task.classes for template in templates]
        return prompts.embed(texts).unflatten(0, (len(task.classes), -1))


def _pair_scatter(candidates: Tensor) -> Tensor:
    """[C, T, D] -> [D, D]: the mean of (p - q)(p - q)' over all pairs within a class."""
    classes, count, _ = candidates.shape
    centred = (candidates - candidates.mean(1, keepdim=True)).flatten(0, 1)
    return 2 * centred.T @ centred / (classes * max(count - 1, 1))
