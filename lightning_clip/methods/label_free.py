"""Zero-shot with the attribute taken out of the prompts, refined on unlabelled images.

1. Project the directions in which the attributes differ out of the finest names' prompts. If the
   task names no attribute, try the usual suspects.
2. Centre the prompts' logits a little on the pool.
3. In turn, guess each image's name, and add the names' image prototypes to their prompts.
4. Move the border between two classes towards the middle between their prototypes.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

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
from lightning_clip.methods.parts.suspects import with_suspect

LOGIT_SCALE = 100  # CLIP's own
MIN_LOGIT = -50  # keeps probabilities clear of float32's denormal range
CENTRING = 0.33  # of the pool's mean logits; all would assume that the classes are equally common
IMAGE_WEIGHT = 0.5  # of the prototypes' logits, beside the prompts'
ROUNDS = 5
UNSURE = 0.15  # the prompts' mean doubt of their best name, from which prototypes count in full
SHRINKAGE = 0.7
SUPPRESSION = 10
RIDGE = 4  # imagined images at the centre, for each name and attribute
IMAGINED_IMAGES = 20  # of each class, or the shares of many small classes would run away
HALF_WEIGHT_SIZE = 60  # images of a class at which its prototype counts half in moving a border
BORDER_STEPS = 20
MAX_OFFSET = 0.25  # in logits: a pool that nearly lacks a class looks like a misplaced border
BORDER_RIDGE = 0.03  # leaves the border alone between classes that are seldom confused


@dataclass
class LabelFree(Method):
    reads_subclasses = True

    pool: tuple[Split, ...] = ("train", "val")
    """Images to adapt to, without their labels. With none, only the prompts are used."""
    suspects: bool = True
    """Whether to try the usual suspects where no image has an attribute."""

    weight = Stored[Tensor]("weight")  # [D, S], for the S finest names
    bias = Stored[Tensor]("bias")  # [S]
    parents = Stored[Tensor]("parents")  # [S], the class of each
    class_count = Stored[int]("class_count")

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self._adapt(with_suspect(prompts, pool) if self.suspects else prompts, pool)
        return self

    def cross_fit(self, prompts: Prompts, pool: Pool, adapts: bool) -> Callable[[Tensor], Tensor]:
        """Fit, and return what scores any rows of the pool, [rows, C], as if they were new.

        An image that helped to make a prototype would score far more surely than a new one does.
        Unless it `adapts`, the prompts alone are used.
        """
        models, model_of_row = [self], torch.zeros(len(pool), dtype=torch.int64)
        if adapted := self._adapt(prompts, pool if adapts else pool[torch.arange(0)]):
            rows, prototypes = adapted
            names = self._best(self.name_logits, prototypes.embeddings)
            folds = stratified_folds(names, pool.units[rows], FOLDS, pool.seed)
            for fold in folds.unique():
                held, other = folds == fold, copy(self)
                if not held.all():
                    other.weight, other.bias, _ = prototypes.added(self, held)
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
        totals = probabilities.new_zeros(embeddings.shape[0], self.class_count)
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
        # Prompts that are sure of the pool leave the images nothing to add but the pool's own skew.
        surest = by_blocks(lambda x: self.name_logits(x).amax(1), embeddings, width=len(names))
        need = min(float(1 - surest.exp().mean()) / UNSURE, 1)
        prototypes = _Prototypes(
            model, embeddings, attributes, self.weight, self.bias, need, torch.zeros(len(names))
        )
        for _ in range(ROUNDS):
            self.weight, self.bias, shares = prototypes.added(self)
            prototypes = replace(prototypes, log_shares=shares)
        return rows, prototypes


@dataclass(frozen=True)
class _Prototypes:
    model: SoftModel
    embeddings: Tensor  # [N, D]
    attributes: Tensor  # [N, M]
    text_weight: Tensor  # [D, S]
    text_bias: Tensor  # [S]
    need: float  # from 0 to 1, by how unsure the prompts are of the pool
    log_shares: Tensor  # [S], of each name's class in the pool

    def added(
        self, guesser: LabelFree, held: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Weight and bias of the prompts plus the images that are guessed to match; new shares.

        The guesses allow for the shares. Without that, the edge of a common class would be taken
        for a rare one, and would draw the rare one's prototype towards it.
        """

        def guess(rows: slice) -> Tensor:
            return (guesser.name_logits(self.embeddings[rows]) + self.log_shares).softmax(1)

        moments = self.model.moments(guess, self.attributes, held)
        effects = moments.effects(RIDGE, RIDGE)
        weight, bias = effects.discriminant(SHRINKAGE * self.model.doubt, SUPPRESSION)
        bias -= self.model.centre @ weight
        # Images that differ in more than their class give sure logits that fail on other groups.
        text, image = (_spread(effects.classes, part) for part in (self.text_weight, weight))
        factor = (text / image).clamp_max(IMAGE_WEIGHT) * self.need
        both = copy(guesser)
        both.weight, both.bias = self.text_weight + factor * weight, self.text_bias + factor * bias

        parents, sizes = guesser.parents, moments.overlap.sum(1)
        of_class = parents.bincount(sizes)[parents]
        logits = both.score(Queries(self.model.centre + effects.classes))
        weights = sizes / (of_class + HALF_WEIGHT_SIZE * self.model.doubt)
        offsets = _middle_offsets(logits, parents, weights)
        shares = (of_class + IMAGINED_IMAGES) / parents.bincount()[parents].sqrt()
        return both.weight, both.bias + offsets[parents], shares.log()


def _spread(points: Tensor, weight: Tensor) -> Tensor:
    """How far apart the logits of one point lie, as a root mean square."""
    variances = by_blocks(lambda rows: (rows @ weight).var(1), points, width=weight.shape[1])
    return variances.mean().sqrt().clamp_min(1e-6)


def _middle_offsets(logits: Tensor, classes: Tensor, weights: Tensor) -> Tensor:
    """[C] offsets that best predict the `classes` [S] of prototypes from their logits [S, C].

    With two prototypes, they put the border halfway between them. Adding half of the log
    weights keeps it there when one weighs less, so that a weight only says how far to move it.
    """
    wanted = classes.bincount(weights)
    logits, offsets = logits + (wanted + 1e-9).log() / 2, torch.zeros(len(wanted))
    for _ in range(BORDER_STEPS):  # Newton's, halved because all classes move at once
        guesses = (logits + offsets).softmax(1)
        curvature = 2 * weights @ (guesses * (1 - guesses)) + BORDER_RIDGE
        offsets += (wanted - weights @ guesses - BORDER_RIDGE * offsets) / curvature
    return offsets.clamp(-MAX_OFFSET, MAX_OFFSET)


def _finest_names(prompts: Prompts) -> tuple[Tensor, Tensor]:
    if prompts.task.subclasses:
        return prompts.subclasses.embeddings, prompts.subclasses.parents
    names = prompts.classes
    # A class's prompts across all attributes say less of its usual one. Its own list is left alone.
    if prompts.task.has_attribute_words and isinstance(prompts.task.class_prompts, list):
        names = normalize(names + prompts.groups.mean(1), dim=1)
    return names, torch.arange(len(names))
