"""Zero-shot with one prompt per (class, attribute) group."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from lightning_clip.methods.base import Method, Pool, Queries
from lightning_clip.methods.parts.blocks import by_blocks
from lightning_clip.methods.prompts import Prompts


def group_embeddings(prompts: Prompts) -> Tensor:
    """[C, M, D]. Without attributes, each class is one group and keeps its own prompt."""
    return prompts.groups if prompts.task.attributes else prompts.classes[:, None].clone()


def group_cosines(embeddings: Tensor, groups: Tensor) -> Tensor:
    """[N, D], [C, M, D] -> [N, C, M]"""
    return (embeddings @ groups.flatten(0, 1).T).unflatten(1, groups.shape[:2])


@dataclass
class GroupPrompts(Method):
    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self.groups = group_embeddings(prompts)
        return self

    def score(self, queries: Queries) -> Tensor:
        def best_groups(embeddings: Tensor) -> Tensor:
            return group_cosines(embeddings, self.groups).amax(2)

        return by_blocks(best_groups, queries.embeddings, width=self.groups.shape[:2].numel())
