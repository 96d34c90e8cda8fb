"""RoboShot: remove harmful directions from each image, amplify helpful ones, then zero-shot."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.config.task import Task
from lightning_clip.methods.base import Method, Pool, Prompts, Queries
from lightning_clip.methods.parts.effects import orthonormal, span_of_differences, without
from lightning_clip.methods.parts.rows import by_blocks, need_attributes
from lightning_clip.methods.registry import Pairs, RoboShotSettings


@dataclass
class RoboShot(RoboShotSettings, Method):
    def check(self, task: Task) -> None:
        if not (self.harmful or self.helpful):
            need_attributes("roboshot", task)

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self.classes = prompts.classes  # [C, D]
        if self.harmful or not prompts.task.attributes:
            self.removed = _directions(prompts, self.harmful)  # [K, D]
        else:
            self.removed = span_of_differences(prompts.attributes)
        self.amplified = _directions(prompts, self.helpful)
        return self

    def score(self, queries: Queries) -> Tensor:
        return by_blocks(self._cosines, queries.embeddings, width=max(self.classes.shape))

    def _cosines(self, embeddings: Tensor) -> Tensor:
        # Steps along orthonormal directions commute, and one normalisation does for all.
        cleaned = without(embeddings, self.removed)
        boosted = cleaned + cleaned @ self.amplified.T @ self.amplified
        return normalize(boosted, dim=1) @ self.classes.T


def _directions(prompts: Prompts, pairs: Pairs) -> Tensor:
    """[K, D] orthonormal, from the difference within each pair of prompts."""
    if not pairs:
        return prompts.classes[:0].clone()
    embeddings = prompts.embed([text for pair in pairs for text in pair])
    return orthonormal(embeddings[::2] - embeddings[1::2])
