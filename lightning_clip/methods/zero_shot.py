"""Plain zero-shot CLIP."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from lightning_clip.methods.base import Method, Pool, Queries
from lightning_clip.methods.prompts import Prompts


@dataclass
class ZeroShot(Method):
    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self.classes = prompts.classes  # [C, D]
        return self

    def score(self, queries: Queries) -> Tensor:
        return queries.embeddings @ self.classes.T
