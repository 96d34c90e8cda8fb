"""Weights for labels that were picked, and so are no fair sample of their groups.

A search for rare images also turns up the ordinary ones that the prior gets most wrong. At face
value they would discredit a good prior. So the images of each attribute are ranked by how much the
prior doubts that attribute's usual class, and cut into bands. A label stands for its share of the
images in its band.
"""

from collections.abc import Callable
from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from lightning_clip.methods.base import UNKNOWN, Pool, Prompts
from lightning_clip.methods.parts.attributes import with_attributes
from lightning_clip.methods.parts.rows import SAMPLE, lead_of_others, means, random_rows

BANDS = (0.5, 0.85, 0.96)  # quantiles, closer together where the picks crowd


def fair_weights(
    prompts: Prompts, pool: Pool, groups: Tensor, prior: Callable[[Tensor], Tensor]
) -> Tensor:
    """[L] for the pool's labelled rows, which are in `groups` [L]. Each group's mean is 1.

    `prior` gives the logits of any rows. A label that was not picked keeps the weight 1.
    """
    has_label, weights = pool.labels != UNKNOWN, torch.ones(len(groups))
    if pool.is_picked is None or has_label.all() or not pool.is_picked[has_label].any():
        return weights
    picked, blank = (rows.nonzero().flatten() for rows in (has_label & pool.is_picked, ~has_label))
    others = blank[random_rows(len(blank), SAMPLE, pool.seed)]
    rows = torch.cat([picked, others])
    bands = _bands(prompts, pool[rows], prior(rows))
    own, rest = bands.split([len(picked), len(others)])
    passed_over = rest.bincount(minlength=int(bands.max()) + 1) * (len(blank) / len(others))
    stands_for = 1 + passed_over[own] / own.bincount()[own]

    is_picked = pool.is_picked[has_label]
    members = groups[is_picked].unique(return_inverse=True)[1]
    return weights.masked_scatter(is_picked, stands_for / means(stands_for, members)[members])


def _bands(prompts: Prompts, pool: Pool, logits: Tensor) -> Tensor:
    """[N]: a number for each pair of attribute and band, from the prior's `logits` [N, C]."""
    values = torch.zeros_like(pool.labels)
    if len(prompts.task.attributes) > 1:
        guessed = replace(pool, labels=logits.argmax(1))
        values = with_attributes(prompts, guessed).attributes.unique(return_inverse=True)[1]
    doubts = lead_of_others(logits, means(logits, values).argmax(1)[values])
    ranks = pd.Series(doubts.numpy()).groupby(values.numpy()).rank(pct=True).to_numpy()
    return values * (len(BANDS) + 1) + torch.bucketize(torch.tensor(ranks), torch.tensor(BANDS))
