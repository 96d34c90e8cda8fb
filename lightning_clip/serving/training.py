"""What a classifier remembers of its training images, so that new ones can be compared."""

from contextlib import suppress

import torch
from torch import Tensor

from lightning_clip.embedding.encoded import Encoded
from lightning_clip.methods.base import UNKNOWN, Method
from lightning_clip.methods.parts.attributes import attribute_embeddings
from lightning_clip.methods.parts.rows import random_rows
from lightning_clip.serving.classifier import Classifier
from lightning_clip.serving.drift import TrainingMix
from lightning_clip.serving.unfamiliar import MEMBERS, SAME_DISTANCE, Unfamiliar
from lightning_clip.utils.errors import UserError

MIX_SAMPLE = 1500  # images, which give a share to within 2.5 points
HALF_WEIGHT = 20  # a group this small counts half as much as a large one


def training_splits(method: Method, data: Encoded, scored: str = "test") -> tuple[str, ...]:
    """The method's pool, but never scored images. One without a pool takes all the others."""
    allowed = [split for split in ("train", "val") if split != scored and len(data.rows([split]))]
    return tuple([split for split in allowed if split in method.pool] or allowed)


class TrainingImages:
    """What all methods with these `splits` share. It keeps none of `data` but a sample."""

    def __init__(self, data: Encoded, splits: tuple[str, ...]) -> None:
        rows, units = data.rows_to_fit(splits), torch.tensor(data.table["unit"].to_numpy())
        self.unfamiliar = Unfamiliar.fit(data.embeddings, units, rows, data.seed)
        self.attributes = _attribute_guides(data, rows) if len(rows) else None
        self.sample = data.embeddings[rows[random_rows(len(rows), MIX_SAMPLE, data.seed)]]

    def remembered_by(self, classifier: Classifier) -> Classifier:
        mix = None
        # A method that needs more than embeddings gets no mix, nor does a plug-in that fails here.
        with suppress(UserError):
            classifier.check_embeddings_suffice()
            if self.attributes is not None:
                mix = TrainingMix.of(classifier, self.attributes, self.sample.clone())
        return classifier.with_parts(self.unfamiliar, mix)


def _attribute_guides(data: Encoded, rows: Tensor) -> Tensor:
    """[M, D]: each attribute's mean image, or else its words, or else [0, D]."""
    task, attributes = data.task, data.column("attribute", rows)
    nothing = data.embeddings[:0].clone()
    if len(task.attributes) < 2:
        return nothing
    means = []
    for attribute in range(len(task.attributes)):
        own = rows[attributes == attribute]
        if (mean := _mean(data, own[random_rows(len(own), MIX_SAMPLE, data.seed)])) is None:
            return attribute_embeddings(data.prompts) if task.has_attribute_words else nothing
        means.append(mean)
    return torch.stack(means)


def _mean(data: Encoded, rows: Tensor) -> Tensor | None:
    """With the classes about equally heavy. None if it would give an image away."""
    if len(data.column("unit", rows).unique()) < MEMBERS:
        return None
    points, classes = data.embeddings[rows], data.column("label", rows) - UNKNOWN
    weights = 1 / (classes.bincount()[classes] + HALF_WEIGHT)
    mean = weights @ points / weights.sum()
    return mean if (points - mean).norm(dim=1).min() > SAME_DISTANCE else None
