"""Zero-shot with the attribute taken out of the prompts, refined on unlabelled images.

1. Project the directions in which the attributes differ out of the finest names' prompts.
2. Centre the prompts' logits a little on the pool.
3. In turn, guess each image's name, and add the names' image prototypes to their prompts.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from lightning_clip.config.section import Split
from lightning_clip.methods.base import Method, Pool, Prompts, Queries, Stored
from lightning_clip.methods.parts.attributes import attribute_span, with_attributes
from lightning_clip.methods.parts.effects import SoftModel, without
from lightning_clip.methods.parts.rows import (
    BLOCK,
    FOLDS,
    SAMPLE,
    by_blocks,
    random_rows,
    stratified_folds,
)

LOGIT_SCALE = 100  # CLIP's own
MIN_LOGIT = -50  # keeps probabilities clear of float32's denormal range
CENTRING = 0.25  # of the pool's mean logits; all would assume that the classes are equally common
IMAGE_WEIGHT = 0.5  # of the prototypes' logits, beside the prompts'
ROUNDS = 5
SHRINKAGE = 0.7
SUPPRESSION = 10


@dataclass
class LabelFree(Method):
    pool: tuple[Split, ...] = ("train", "val")
    """Images to adapt to, without their labels. With none, only the prompts are used."""

    weight = Stored[Tensor]("weight")  # [D, S], for the S finest names
    bias = Stored[Tensor]("bias")  # [S]
    parents = Stored[Tensor]("parents")  # [S], the class of each
    class_count = Stored[int]("class_count")

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self._adapt(prompts, pool)
        return self

    def cross_fit(self, prompts: Prompts, pool: Pool) -> Callable[[Tensor], Tensor]:
        """Fit, and return what scores any rows of the pool, [rows, C], as if they were new.

        An image that helped to make a prototype would score far more surely than a new one does.
        """
        models, model_of_row = [self], torch.zeros(len(pool), dtype=torch.int64)
        if adapted := self._adapt(prompts, pool):
            rows, prototypes = adapted
            names = self._best(self.name_logits, prototypes.embeddings)
            folds = stratified_folds(names, pool.units[rows], FOLDS, pool.seed)
            for fold in folds.unique():
                held, other = folds == fold, copy(self)
                if not held.all():
                    other.weight, other.bias = prototypes.added(self, held)
                    model_of_row[rows[held]] = len(models)
                    models.append(other)

        def scores_of(rows: Tensor) -> Tensor:
            scores = torch.empty(len(rows), self.class_count)
            for number, model in enumerate(models):
                own = model_of_row[rows] == number
                scores[own] = model.score(Queries(pool.embeddings[rows[own]]))
            return scores

        return scores_of

    def score(self, queries: Queries) -> Tensor:
        return by_blocks(self.class_logits, queries.embeddings, width=len(self.parents))

    def name_logits(self, embeddings: Tensor) -> Tensor:
        """[N, S] log probabilities of the subclasses, or of the classes where there are none."""
        return (embeddings @ self.weight + self.bias).log_softmax(1).clamp_min(MIN_LOGIT)

    def class_logits(self, embeddings: Tensor) -> Tensor:
        """[N, C] from the total probability of a class's names, discounted for their number."""
        probabilities = self.name_logits(embeddings).exp()
        discounts = 1 / self.parents.bincount(minlength=self.class_count).float().sqrt()
        if len(self.parents) * self.class_count <= BLOCK // 16:  # then a product is quicker
            members = one_hot(self.parents, self.class_count) * discounts
            return (probabilities @ members).log()
        totals = probabilities.new_zeros(len(embeddings), self.class_count)
        return (totals.index_add_(1, self.parents, probabilities) * discounts).log()

    def _best(self, logits: Callable[[Tensor], Tensor], embeddings: Tensor) -> Tensor:
        return by_blocks(lambda rows: logits(rows).argmax(1), embeddings, width=len(self.parents))

    def _adapt(self, prompts: Prompts, pool: Pool) -> tuple[Tensor, "_Prototypes"] | None:
        """Expectation-maximisation from the prompts. Returns the rows it used, and their model.

        It reads no class. `balanced` passes the attributes it knows; the rest are inferred.
        """
        names, self.parents = _finest_names(prompts)  # [S, D], [S]
        self.class_count = len(prompts.task.classes)
        spurious = attribute_span(prompts)
        self.weight = LOGIT_SCALE * without(names, spurious).T.contiguous()
        self.bias = torch.zeros(len(names))
        if len(pool) < 2:
            return None
        rows = random_rows(len(pool), SAMPLE, pool.seed)
        sample = pool[rows]
        embeddings = sample.embeddings
        guessed = replace(sample, labels=self._best(self.class_logits, embeddings))
        attributes = one_hot(with_attributes(prompts, guessed).attributes).float()
        model = SoftModel(without(embeddings, spurious))
        # Centring offsets a prompt that suits every image. But the mean of a small pool says more
        # of which classes happen to be in it, and would spoil prompts that were right.
        self.bias = -CENTRING / model.doubt * model.centre @ self.weight
        prototypes = _Prototypes(model, embeddings, attributes, self.weight, self.bias)
        for _ in range(ROUNDS):
            self.weight, self.bias = prototypes.added(self)
        return rows, prototypes


@dataclass(frozen=True)
class _Prototypes:
    model: SoftModel
    embeddings: Tensor  # [N, D]
    attributes: Tensor  # [N, M]
    text_weight: Tensor  # [D, S]
    text_bias: Tensor  # [S]

    def added(self, guesser: LabelFree, held: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Weight and bias of the prompts, plus those of the images that are guessed to match."""
        effects = self.model.effects(
            lambda rows: guesser.name_logits(self.embeddings[rows]).exp(), self.attributes, held
        )
        weight, bias = effects.discriminant(SHRINKAGE * self.model.doubt, SUPPRESSION)
        bias -= self.model.centre @ weight
        return self.text_weight + IMAGE_WEIGHT * weight, self.text_bias + IMAGE_WEIGHT * bias


def _finest_names(prompts: Prompts) -> tuple[Tensor, Tensor]:
    if prompts.task.subclasses:
        return prompts.subclasses.embeddings, prompts.subclasses.parents
    return prompts.classes, torch.arange(len(prompts.classes))
