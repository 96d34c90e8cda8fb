"""Zero-shot among the subclasses, mapped back to the class."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from lightning_clip.config.task import Task
from lightning_clip.errors import UserError
from lightning_clip.methods.base import Method, Pool, Queries
from lightning_clip.methods.parts.blocks import by_blocks
from lightning_clip.methods.parts.groups import best_by_parent
from lightning_clip.methods.prompts import Prompts


@dataclass
class FineGrained(Method):
    def check(self, task: Task) -> None:
        if not task.subclasses:
            raise UserError(
                "fine_grained needs finer names for the classes. "
                "List them in task.subclasses, or take fine_grained out of methods."
            )

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self.subclasses = prompts.subclasses.embeddings  # [S, D]
        self.parents = prompts.subclasses.parents  # [S]
        self.class_count = len(prompts.task.classes)
        return self

    def score(self, queries: Queries) -> Tensor:
        def best_subclasses(embeddings: Tensor) -> Tensor:
            return best_by_parent(embeddings @ self.subclasses.T, self.parents, self.class_count)

        return by_blocks(best_subclasses, queries.embeddings, width=len(self.subclasses))
