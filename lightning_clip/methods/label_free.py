"""Zero-shot with the attribute taken out of the prompts, refined on unlabelled images.

1. Project the directions in which the attributes differ out of the finest names' prompts.
2. Centre the prompts' logits a little on the pool.
3. In turn, guess each image's name, and add the names' image prototypes to their prompts.
"""

from copy import copy
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from lightning_clip.config.methods import LabelFreeSettings
from lightning_clip.methods.base import Method, Pool, Queries
from lightning_clip.methods.parts.attributes import attribute_span, with_attributes
from lightning_clip.methods.parts.effects import SoftModel
from lightning_clip.methods.parts.sampling import (
    CHUNK,
    FOLDS,
    SAMPLE,
    random_rows,
    stratified_folds,
)
from lightning_clip.methods.parts.subspaces import without
from lightning_clip.methods.prompts import Prompts

LOGIT_SCALE = 100  # CLIP's own
MIN_LOGIT = -50  # keeps probabilities clear of float32's denormal range
CENTRING = 0.25  # of the pool's mean logits; all would assume that the classes are equally common
IMAGE_WEIGHT = 0.5  # of the prototypes' logits, beside the prompts'
ROUNDS = 5
SHRINKAGE = 0.7
SUPPRESSION = 10


@dataclass
class LabelFree(LabelFreeSettings, Method):
    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self._adapt(prompts, pool)
        return self

    def cross_fit(self, prompts: Prompts, pool: Pool) -> Tensor:
        """Fit, and score the pool, [N, C], as if its images were new.

        An image that helped to make a prototype would score far more surely than a new one does.
        """
        adapted = self._adapt(prompts, pool)
        scores = torch.cat([self.score(Queries(part)) for part in pool.embeddings.split(CHUNK)])
        if adapted is None:
            return scores
        rows, prototypes = adapted
        embeddings = pool.embeddings[rows]
        guesses = self.name_logits(embeddings).exp()
        folds = stratified_folds(guesses.argmax(1), pool.units[rows], FOLDS, pool.seed)
        for fold in folds.unique():
            held, other = folds == fold, copy(self)
            if not held.all():
                other.weight, other.bias = prototypes.added(guesses, held)
                scores[rows[held]] = other.score(Queries(embeddings[held]))
        return scores

    def score(self, queries: Queries) -> Tensor:
        return self.class_logits(self.name_logits(queries.embeddings))

    def name_logits(self, embeddings: Tensor) -> Tensor:
        """[N, S] log probabilities of the subclasses, or of the classes where there are none."""
        return (embeddings @ self.weight + self.bias).log_softmax(1).clamp_min(MIN_LOGIT)

    def class_logits(self, name_logits: Tensor) -> Tensor:
        """[N, C] from the total probability of a class's names, discounted for their number."""
        members = one_hot(self.parents, self.class_count).float()
        return (name_logits.exp() @ (members / members.sum(0).sqrt())).log()

    def _adapt(self, prompts: Prompts, pool: Pool) -> tuple[Tensor, "_Prototypes"] | None:
        """Expectation-maximisation from the prompts. Returns the rows it used, and their model.

        It reads no class. `balanced` passes the attributes it knows; the rest are inferred.
        """
        names, self.parents = _finest_names(prompts)  # [S, D], [S]
        self.class_count = len(prompts.task.classes)
        spurious = attribute_span(prompts)
        self.weight = LOGIT_SCALE * without(names, spurious).T.contiguous()  # [D, S]
        self.bias = torch.zeros(len(names))
        if len(pool) < 2:
            return None
        rows = random_rows(len(pool), SAMPLE, pool.seed)
        embeddings = pool.embeddings[rows]
        guessed = replace(pool[rows], labels=self.score(Queries(embeddings)).argmax(1))
        attributes = one_hot(with_attributes(prompts, guessed).attributes).float()
        model = SoftModel(without(embeddings, spurious))
        # Centring offsets a prompt that suits every image. But the mean of a small pool says more
        # of which classes happen to be in it, and would spoil prompts that were right.
        self.bias = -CENTRING / model.doubt * model.centre @ self.weight
        prototypes = _Prototypes(model, attributes, self.weight, self.bias)
        for _ in range(ROUNDS):
            self.weight, self.bias = prototypes.added(self.name_logits(embeddings).exp())
        return rows, prototypes


@dataclass(frozen=True)
class _Prototypes:
    model: SoftModel
    attributes: Tensor  # [N, M]
    text_weight: Tensor  # [D, S]
    text_bias: Tensor  # [S]

    def added(self, guesses: Tensor, held: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Weight and bias of the prompts, plus those of the images guessed, [N, S], to match."""
        effects = self.model.effects(guesses, self.attributes, held)
        weight, bias = effects.discriminant(SHRINKAGE * self.model.doubt, SUPPRESSION)
        bias -= self.model.centre @ weight
        return self.text_weight + IMAGE_WEIGHT * weight, self.text_bias + IMAGE_WEIGHT * bias


def _finest_names(prompts: Prompts) -> tuple[Tensor, Tensor]:
    if prompts.task.subclasses:
        return prompts.subclasses.embeddings, prompts.subclasses.parents
    return prompts.classes, torch.arange(len(prompts.classes))
