"""RoboShot: remove harmful directions from each image, amplify helpful ones, then zero-shot."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.config.task import Task
from lightning_clip.methods.base import Method, Pool, Prompts, Queries, Stored
from lightning_clip.methods.parts.effects import orthonormal, span_of_differences, without
from lightning_clip.methods.parts.rows import by_blocks

Pairs = tuple[tuple[str, str], ...]


@dataclass
class RoboShot(Method):
    harmful: Pairs = ()
    """Pairs of prompts whose difference is removed. By default, the attribute prompts."""
    helpful: Pairs = ()
    """Pairs of prompts whose difference is doubled."""

    classes = Stored[Tensor]("classes")  # [C, D]
    removed = Stored[Tensor]("removed")  # [K, D], orthonormal
    amplified = Stored[Tensor]("amplified")  # likewise

    def check(self, task: Task) -> None:
        if not (self.harmful or self.helpful):
            self.need_attributes(task)

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self.classes = prompts.classes
        if self.harmful or not prompts.task.attributes:
            self.removed = _directions(prompts, self.harmful)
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
