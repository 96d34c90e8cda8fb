"""A task's prompts as embeddings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.config.task import FinerName, Task


@dataclass(frozen=True)
class Finer:
    """Finer names of the classes or of the attributes."""

    names: list[str]
    embeddings: Tensor  # [S, D]
    parents: Tensor  # [S], the class or attribute of each


@dataclass
class Prompts:
    """Unit text embeddings, each made when a method first asks for it."""

    task: Task
    embed: Callable[[Sequence[str]], Tensor]  # T texts -> [T, D], float32 unit rows

    def merged(self, wordings: Sequence[Sequence[str]]) -> Tensor:
        """One embedding for each list of wordings: their normalised mean."""
        embeddings = self.embed([text for texts in wordings for text in texts])
        parts = embeddings.split([len(texts) for texts in wordings])
        return normalize(torch.stack([part.mean(0) for part in parts]), dim=1)

    @cached_property
    def classes(self) -> Tensor:  # [C, D]
        return self.merged(self.task.class_texts())

    @cached_property
    def attributes(self) -> Tensor:  # [M, D]
        return self.merged(self.task.attribute_texts())

    @cached_property
    def groups(self) -> Tensor:  # [C, M, D]
        return self.merged(self.task.group_texts()).unflatten(0, (len(self.task.classes), -1))

    @cached_property
    def subclasses(self) -> Finer:
        return self._finer(self.task.subclass_texts())

    @cached_property
    def subattributes(self) -> Finer:
        return self._finer(self.task.subattribute_texts())

    @cached_property
    def wordings(self) -> Finer:
        return self._finer(self.task.wording_texts())

    def _finer(self, entries: list[FinerName]) -> Finer:
        parents, names, texts = zip(*entries, strict=True)
        return Finer(list(names), self.merged(texts), torch.tensor(parents))
