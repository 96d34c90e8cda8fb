"""Seeded samples and folds."""

import torch
from torch import Tensor

FOLDS = 5
SAMPLE = 20_000  # rows that a model of unlabelled images is learnt from


def generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def random_rows(count: int, limit: int, seed: int) -> Tensor:
    """Indices of up to `limit` of `count` rows, in order."""
    return torch.randperm(count, generator=generator(seed))[:limit].sort().values


def shuffle_within(groups: Tensor, seed: int) -> Tensor:
    """Indices that list the rows group after group, each group in random order."""
    order = torch.randperm(len(groups), generator=generator(seed))
    return order[groups[order].argsort(stable=True)]


def even_rows(groups: Tensor, limit: int, seed: int) -> Tensor:
    """Indices of up to `limit` rows, from the groups in turn so that small ones stay whole."""
    order = shuffle_within(groups, seed)
    sizes = groups.bincount()
    starts = sizes.cumsum(0) - sizes
    place_in_group = torch.arange(len(groups)) - starts[groups[order]]
    return order[place_in_group.argsort(stable=True)[:limit]]


def stratified_folds(groups: Tensor, units: Tensor, count: int, seed: int) -> Tensor:
    """[N] fold of each row, below `count`. A unit goes whole, by its rarest group.

    scikit-learn's StratifiedGroupKFold refuses a pool whose groups are all smaller than `count`.
    """
    names, unit_of_row = units.unique(return_inverse=True)
    size_rank = groups.bincount().argsort(stable=True).argsort()  # of each group; 0 is the rarest
    rarest_of_unit = torch.empty_like(names).scatter_reduce(
        0, unit_of_row, size_rank[groups], "amin", include_self=False
    )
    place_of_unit = shuffle_within(rarest_of_unit, seed).argsort()
    return place_of_unit[unit_of_row] % count  # dealt out like cards
