"""DAT without attribute labels: the pool's attributes are read off by zero-shot CLIP."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from lightning_clip.methods.attributes import zero_shot_attributes
from lightning_clip.methods.base import Input, Pool
from lightning_clip.methods.dat import Dat
from lightning_clip.methods.prompts import Prompts


@dataclass
class DatStar(Dat):
    name: ClassVar[str] = "dat_star"
    uses: ClassVar[frozenset[Input]] = frozenset({"class"})

    def pool_attributes(self, prompts: Prompts, pool: Pool) -> Tensor:
        if not prompts.task.attributes:
            return pool.attributes
        return zero_shot_attributes(prompts, pool.embeddings)
