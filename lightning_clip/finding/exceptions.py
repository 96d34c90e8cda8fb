"""Which unlabelled images to ask about, so that the rare groups get labels.

A model that goes by a cue knows each class by its usual look, such as a landbird on land. What it
lacks are the exceptions, which have one class's look and belong to another.

1. Cluster the pool, one cluster for each class's look.
2. Rank each cluster's images by how far they lean towards another class, both as they lie among the
   clusters and as `label_free` sees them.
3. Take half of the picks from the top, and draw the rest at random from each cluster in turn.

Where the clusters do not follow the labels, no class has a usual look, and the top holds only odd
images, which would misplace the borders. Then all picks are drawn.
"""

import numpy as np
import torch
from torch import Tensor

from lightning_clip.methods.base import UNKNOWN, Pool, Queries
from lightning_clip.methods.label_free import LabelFree
from lightning_clip.methods.parts.rows import (
    SAMPLE,
    by_blocks,
    generator,
    lead_of_others,
    means,
    random_rows,
)

ROUNDS = 10
PROMPTED_SEEDS = 4  # images that stand in for the labelled ones of a class that has none
MIN_USUAL = 0.8  # the share of the labelled images that must lie in their own class's cluster


def worth_labelling(
    pool: Pool, prompts: Tensor, prior: LabelFree, is_open: Tensor, count: int
) -> Tensor:
    """Up to `count` of the rows that are open [N], the likeliest exceptions first.

    `prompts` [C, D] are the classes'. A label that was picked like this is no fair sample of its
    class, so it does not say what is usual.
    """
    is_fair = pool.labels != UNKNOWN
    if pool.is_picked is not None and (is_fair & ~pool.is_picked).any():
        is_fair &= ~pool.is_picked
    sample = pool.embeddings[random_rows(len(pool), SAMPLE, pool.seed)]
    centres = _centres(sample, pool[is_fair], prompts)
    looks = _nearest(pool.embeddings, centres)

    rows = is_open.nonzero().flatten()
    picks = _for_unseen_classes(pool, prompts, rows)
    if (looks == pool.labels)[is_fair].sum() >= MIN_USUAL * is_fair.sum():
        leanings = _leanings(pool.embeddings, looks, sample, centres, prior)
        odd = _in_turns(rows[leanings[rows].argsort(descending=True, stable=True)], looks)
        picks = torch.cat([picks, odd])
    drawn = _in_turns(rows[torch.randperm(len(rows), generator=generator(pool.seed))], looks)
    # A second scan of a patient says little, so each unit is picked once if there are enough.
    names = pool.units if len(pool.units[rows].unique()) >= count else torch.arange(len(pool))
    picks = torch.cat([picks[_firsts(names[picks])][: (count + 1) // 2], drawn])
    return picks[_firsts(names[picks])][:count]


def _centres(sample: Tensor, labelled: Pool, prompts: Tensor) -> Tensor:
    """[C, D] by k-means, started from each class's labelled images, or else from its prompt."""
    best = (sample @ (prompts - prompts.mean(0)).T).topk(min(PROMPTED_SEEDS, len(sample)), dim=0)
    centres = means(labelled.embeddings, labelled.labels, sample[best.indices].mean(0))
    for _ in range(ROUNDS):
        centres = means(sample, _nearest(sample, centres), centres)
    return centres


def _leanings(
    points: Tensor, looks: Tensor, sample: Tensor, centres: Tensor, prior: LabelFree
) -> Tensor:
    """[N]: how far each point leans to another class. Clusters and prior have an equal say."""
    nearest, directions = _nearest(sample, centres), centres - centres.mean(0)
    usual = means(prior.score(Queries(sample)), nearest, prior.score(Queries(centres)))  # [C, C]

    def leanings(embeddings: Tensor, look: Tensor) -> Tensor:  # [rows, 2]
        by_clusters = (embeddings - centres[look]) @ directions.T
        by_prior = prior.score(Queries(embeddings)) - usual[look]
        return torch.stack([lead_of_others(by_clusters, look), lead_of_others(by_prior, look)], 1)

    both = by_blocks(leanings, points, looks, width=sum(centres.shape))
    both -= means(both, looks, both.new_zeros(len(centres), 2))[looks]
    return (both / both.std(0, correction=0).clamp_min(1e-9)).sum(1)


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
