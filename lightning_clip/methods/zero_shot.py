"""Zero-shot CLIP, with a prompt for each class, for each group or for each subclass."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from lightning_clip.config.task import Task
from lightning_clip.methods.base import Method, Pool, Prompts, Queries, Stored
from lightning_clip.methods.parts.rows import best_by_parent, by_blocks
from lightning_clip.utils.errors import UserError


@dataclass
class ZeroShot(Method):
    classes = Stored[Tensor]("classes")  # [C, D]

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self.classes = prompts.classes
        return self

    def score(self, queries: Queries) -> Tensor:
        return queries.embeddings @ self.classes.T


@dataclass
class GroupPrompts(Method):
    """A class scores as the best of its prompts, one for each attribute."""

    groups = Stored[Tensor]("groups")  # [C, M, D]

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self.groups = group_embeddings(prompts)
        return self

    def score(self, queries: Queries) -> Tensor:
        def best_groups(embeddings: Tensor) -> Tensor:
            return group_cosines(embeddings, self.groups).amax(2)

        return by_blocks(best_groups, queries.embeddings, width=self.groups.shape[:2].numel())


@dataclass
class FineGrained(Method):
    """A class scores as the best of its finer names."""

    reads_subclasses = True

    subclasses = Stored[Tensor]("subclasses")  # [S, D]
    parents = Stored[Tensor]("parents")  # [S], the class of each
    class_count = Stored[int]("class_count")

    def check(self, task: Task) -> None:
        if not task.subclasses:
            raise UserError(
                "fine_grained needs finer names for the classes. "
                "List them in task.subclasses, or take fine_grained out of methods."
            )

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self.subclasses = prompts.subclasses.embeddings
        self.parents = prompts.subclasses.parents
        self.class_count = len(prompts.task.classes)
        return self

    def score(self, queries: Queries) -> Tensor:
        def best_subclasses(embeddings: Tensor) -> Tensor:
            return best_by_parent(embeddings @ self.subclasses.T, self.parents, self.class_count)

        return by_blocks(best_subclasses, queries.embeddings, width=len(self.subclasses))


def group_embeddings(prompts: Prompts) -> Tensor:
    """[C, M, D]. Without attributes, each class is one group and keeps its own prompt."""
    return prompts.groups if prompts.task.attributes else prompts.classes[:, None].clone()


def group_cosines(embeddings: Tensor, groups: Tensor) -> Tensor:
    """[N, D], [C, M, D] -> [N, C, M]"""
    return (embeddings @ groups.flatten(0, 1).T).unflatten(1, groups.shape[:2])
