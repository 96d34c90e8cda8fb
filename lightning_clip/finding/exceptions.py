"""Which unlabelled images to ask about, so that the rare groups get labels.

A model that goes by a cue knows each class by its usual look, such as a landbird on land. What it
lacks are the exceptions, which have one class's look and belong to another.

1. Cluster the pool, one cluster for each class's look.
2. Rank each cluster's images by how far they lie from its centre, and towards another's.
3. Take half of the picks from the top. Draw the rest from each cluster's lower half, since odd
   images alone would misrepresent their classes.

The prompts have no say in the ranking. Picks that defy them are where they fail most, so `balanced`
would learn to distrust prompts that are good.
"""

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from lightning_clip.methods.base import UNKNOWN, Pool
from lightning_clip.methods.parts.rows import SAMPLE, by_blocks, generator, random_rows

ROUNDS = 10
DISTANCE = 0.4  # its weight in the ranking, beside 1 for the direction; more picks mere outliers
PROMPTED_SEEDS = 4  # images that stand in for the labelled ones of a class that has none


def worth_labelling(
    pool: Pool, prompts: Tensor, is_open: Tensor, was_picked: Tensor, count: int
) -> Tensor:
    """Up to `count` of the rows that are open [N], the likeliest exceptions first.

    `prompts` [C, D] are the classes'. A label that `was_picked` [N] like this is no fair sample of
    its class, so it does not say what is usual.
    """
    is_labelled = pool.labels != UNKNOWN
    is_fair = is_labelled & ~was_picked if (is_labelled & ~was_picked).any() else is_labelled
    sample = pool.embeddings[random_rows(len(pool), SAMPLE, pool.seed)]
    centres = _centres(sample, pool[is_fair], prompts)
    looks = _nearest(pool.embeddings, centres)

    rows = is_open.nonzero().flatten()
    leanings = _leanings(pool.embeddings, looks, sample, centres)
    odd = _in_turns(rows[leanings[rows].argsort(descending=True, stable=True)], looks)
    medians = pd.Series(leanings.numpy()).groupby(looks.numpy()).transform("median")
    lower = rows[(leanings <= torch.tensor(medians.to_numpy()))[rows]]
    usual = _in_turns(lower[torch.randperm(len(lower), generator=generator(pool.seed))], looks)
    # A second scan of a patient says little, so each unit is picked once if there are enough.
    names = pool.units if len(pool.units[rows].unique()) >= count else torch.arange(len(pool))
    picks = torch.cat([_for_unseen_classes(pool, prompts, rows), odd])
    picks = torch.cat([picks[_firsts(names[picks])][: (count + 1) // 2], usual, odd])
    return picks[_firsts(names[picks])][:count]


def _centres(sample: Tensor, labelled: Pool, prompts: Tensor) -> Tensor:
    """[C, D] by k-means, started from each class's labelled images, or else from its prompt."""
    best = (sample @ (prompts - prompts.mean(0)).T).topk(min(PROMPTED_SEEDS, len(sample)), dim=0)
    centres = _means(labelled.embeddings, labelled.labels, sample[best.indices].mean(0))
    for _ in range(ROUNDS):
        centres = _means(sample, _nearest(sample, centres), centres)
    return centres


def _leanings(points: Tensor, looks: Tensor, sample: Tensor, centres: Tensor) -> Tensor:
    """[N], in standard deviations: how odd each point is in its cluster."""
    spread = sample - centres[_nearest(sample, centres)]
    directions = centres - centres.mean(0)
    directions /= (spread @ directions.T).square().mean().sqrt().clamp_min(1e-9)
    deviation = spread.norm(dim=1).std(correction=0).clamp_min(1e-9)

    def leaning(embeddings: Tensor, look: Tensor) -> Tensor:
        offsets = embeddings - centres[look]
        scores, is_own = offsets @ directions.T, one_hot(look, len(centres)).bool()
        lead = scores.masked_fill(is_own, -torch.inf).amax(1) - scores[is_own]
        return lead + DISTANCE * offsets.norm(dim=1) / deviation

    return by_blocks(leaning, points, looks, width=sum(centres.shape))


def _for_unseen_classes(pool: Pool, prompts: Tensor, rows: Tensor) -> Tensor:
    """Of `rows`, the best match for the prompt of each class that has no label yet."""
    unseen = ~torch.isin(torch.arange(len(prompts)), pool.labels)
    if not (len(rows) and unseen.any()):
        return rows[:0]
    rows = rows[random_rows(len(rows), SAMPLE, pool.seed)]
    return rows[(pool.embeddings[rows] @ (prompts - prompts.mean(0))[unseen].T).argmax(0)]


def _in_turns(rows: Tensor, looks: Tensor) -> Tensor:
    """The first of each cluster, then the second of each, and so on."""
    own, sizes = looks[rows], looks[rows].bincount()
    turns = own.argsort(stable=True).argsort() - (sizes.cumsum(0) - sizes)[own]
    return rows[turns.argsort(stable=True)]


def _firsts(values: Tensor) -> Tensor:
    """Where each value first occurs, in order."""
    return torch.from_numpy(np.sort(np.unique(values.numpy(), return_index=True)[1]))


def _nearest(points: Tensor, centres: Tensor) -> Tensor:
    halves = centres.square().sum(1) / 2
    return by_blocks(lambda rows: (rows @ centres.T - halves).argmax(1), points, width=len(centres))


def _means(points: Tensor, members: Tensor, otherwise: Tensor) -> Tensor:
    """[C, D]: the mean of each number's points, or `otherwise` [C, D] where it has none."""
    sizes = members.bincount(minlength=len(otherwise))[:, None]
    totals = torch.zeros_like(otherwise).index_add_(0, members, points)
    return (totals / sizes).where(sizes > 0, otherwise)
