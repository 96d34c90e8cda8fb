"""Reading the spurious attribute off images that are not labelled with it."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.methods.prompts import Prompts


def attribute_embeddings(prompts: Prompts) -> Tensor:
    """[M, D]: the mean of an attribute's further wordings where it has any, else its prompt."""
    if not prompts.task.attribute_wordings:
        return prompts.attributes
    wordings = prompts.wordings
    total = torch.zeros(len(prompts.task.attributes), wordings.embeddings.shape[1])
    return normalize(total.index_add(0, wordings.parents, wordings.embeddings), dim=1)


def zero_shot_attributes(prompts: Prompts, embeddings: Tensor) -> Tensor:
    return (embeddings @ attribute_embeddings(prompts).T).argmax(1)
