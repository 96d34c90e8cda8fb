"""TIE without attribute labels: zero-shot CLIP reads them off, in the pool and in the queries."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from lightning_clip.methods.base import Input, Pool, Queries
from lightning_clip.methods.parts.blocks import nearest_prompts
from lightning_clip.methods.tie import Tie


@dataclass
class TieStar(Tie):
    uses: ClassVar[frozenset[Input]] = frozenset()

    def attributes_of(self, images: Pool | Queries) -> Tensor:
        return nearest_prompts(images.embeddings, self.attributes)
