"""Zero-shot with the attribute taken out of the prompts, refined on unlabelled images."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from lightning_clip.config.methods import LabelFreeSettings
from lightning_clip.methods.attributes import SAMPLE, completed_attributes
from lightning_clip.methods.base import Method, Pool, Queries
from lightning_clip.methods.effects import SoftModel
from lightning_clip.methods.prompts import Prompts
from lightning_clip.methods.sampling import random_rows
from lightning_clip.methods.subspaces import orthonormal, without

LOGIT_SCALE = 100  # CLIP's own
MIN_LOGIT = -50  # keeps probabilities clear of float32's denormal range
CENTRING = 0.25  # all of it would assume that the classes are equally common
IMAGE_WEIGHT = 0.5  # of the prototypes' logits, beside the prompts'
ROUNDS = 5
SHRINKAGE = 0.7
SUPPRESSION = 10


@dataclass
class LabelFree(LabelFreeSettings, Method):
    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        """Reads no class. `balanced` passes the attributes it knows; the rest are inferred."""
        names, self.parents = _finest_names(prompts)  # [S, D], [S]
        self.class_count = len(prompts.task.classes)
        spurious = _attribute_span(prompts)
        self.weight = LOGIT_SCALE * without(names, spurious).T  # [D, S]
        self.bias = torch.zeros(len(names))
        if len(pool) > 1:
            everything = torch.ones(len(pool), dtype=torch.bool)
            self._self_train(prompts, pool[random_rows(everything, SAMPLE, pool.seed)], spurious)
        return self

    def score(self, queries: Queries) -> Tensor:
        return self.class_logits(self.name_logits(queries.embeddings))

    def name_logits(self, embeddings: Tensor) -> Tensor:
        """[N, S] log probabilities of the subclasses, or of the classes where there are none."""
        return (embeddings @ self.weight + self.bias).log_softmax(1).clamp_min(MIN_LOGIT)

    def class_logits(self, name_logits: Tensor) -> Tensor:
        """[N, C] log of the mean probability of a class's names: more names are no advantage."""
        members = one_hot(self.parents, self.class_count).float()
        return (name_logits.exp() @ (members / members.sum(0))).log()

    def _self_train(self, prompts: Prompts, pool: Pool, spurious: Tensor) -> None:
        """Add a prototype of each name's images, by expectation-maximisation from the prompts."""
        guessed = replace(pool, labels=self.score(Queries(pool.embeddings)).argmax(1))
        attributes = one_hot(completed_attributes(prompts, guessed)).float()
        model = SoftModel(without(pool.embeddings, spurious))
        text_weight = self.weight
        self.bias = text_bias = -CENTRING * model.centre @ text_weight
        for _ in range(ROUNDS):
            effects = model.effects(self.name_logits(pool.embeddings).exp(), attributes)
            weight, bias = effects.discriminant(SHRINKAGE * model.doubt, SUPPRESSION)
            self.weight = text_weight + IMAGE_WEIGHT * weight
            self.bias = text_bias + IMAGE_WEIGHT * (bias - model.centre @ weight)


def _finest_names(prompts: Prompts) -> tuple[Tensor, Tensor]:
    if prompts.task.subclasses:
        return prompts.subclasses.embeddings, prompts.subclasses.parents
    return prompts.classes, torch.arange(len(prompts.classes))


def _attribute_span(prompts: Prompts) -> Tensor:
    """[K, D] orthonormal directions in which the attributes' wordings differ."""
    if not prompts.task.attributes:
        return prompts.classes[:0]
    texts = prompts.wordings.embeddings if prompts.task.attribute_wordings else prompts.attributes
    return orthonormal(texts[1:] - texts[0])
