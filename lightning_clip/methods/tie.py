"""TIE: move each image back along its attribute's prompt, then classify zero-shot.

An image z of attribute a becomes z - m[a] v[a]. v[a] is the attribute's prompt, and m[a] the mean
cosine to it of the pool's images of that attribute.
"""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from lightning_clip.config.task import Task
from lightning_clip.methods.base import (
    UNKNOWN,
    Method,
    Pool,
    Prompts,
    Queries,
    Splits,
    Stored,
)
from lightning_clip.methods.parts.rows import by_blocks, nearest_prompts
from lightning_clip.utils.errors import UserError


@dataclass
class Tie(Method):
    uses = frozenset({"attribute", "test attribute"})

    pool: Splits = ("train",)

    classes = Stored[Tensor]("classes")  # [C, D]
    attributes = Stored[Tensor]("attributes")  # [M, D]
    shifts = Stored[Tensor]("shifts")  # [M]; 0 for an attribute with no image

    def check(self, task: Task) -> None:
        self.need_attributes(task)

    def check_pool(self, labels: Tensor) -> None:
        self.need_images(len(labels))

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self.check_pool(pool.labels)
        self.classes, self.attributes = prompts.classes, prompts.attributes
        attributes = self.attributes_of(pool)
        known = attributes != UNKNOWN
        if not known.any():
            raise UserError(
                f"tie needs attribute labels, and no image in {' or '.join(self.pool)} has one. "
                "Use tie_star, which infers them."
            )
        own = attributes[known]
        cosines = by_blocks(  # each with its own prompt
            lambda rows, attribute: (rows * self.attributes[attribute]).sum(1),
            pool.embeddings,
            attributes,
            width=pool.embeddings.shape[1],
        )
        totals = own.bincount(weights=cosines[known], minlength=len(self.attributes))
        counts = own.bincount(minlength=len(self.attributes))
        self.shifts = totals / counts.clamp_min(1)
        return self

    def attributes_of(self, images: Pool | Queries) -> Tensor:
        if images.attributes is None:
            raise UserError("tie needs each image's true attribute. Use tie_star without them.")
        return images.attributes

    def score(self, queries: Queries) -> Tensor:
        embeddings, attributes = queries.embeddings, self.attributes_of(queries)
        return by_blocks(self._cosines, embeddings, attributes, width=max(self.classes.shape))

    def _cosines(self, embeddings: Tensor, attributes: Tensor) -> Tensor:
        shifts = self.shifts[attributes] * (attributes != UNKNOWN)  # a blank stays where it is
        moved = embeddings - shifts[:, None] * self.attributes[attributes]
        return moved @ self.classes.T


@dataclass
class TieStar(Tie):
    """TIE without attribute labels: each image gets the attribute whose prompt is nearest."""

    uses = frozenset()

    def attributes_of(self, images: Pool | Queries) -> Tensor:
        return nearest_prompts(images.embeddings, self.attributes)
