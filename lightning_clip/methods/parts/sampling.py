"""Seeded samples and folds."""

import torch
from torch import Tensor

FOLDS = 5
CHUNK = 8_192  # rows that a pass over a pool reads at a time


def generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def random_rows(eligible: Tensor, limit: int, seed: int) -> Tensor:
    """Indices of up to `limit` of the rows that a mask marks, in order."""
    rows = eligible.nonzero().flatten()
    return rows[torch.randperm(len(rows), generator=generator(seed))[:limit].sort().values]


def shuffle_within(groups: Tensor, seed: int) -> Tensor:
    """Indices that list the rows group after group, each group in random order."""
    order = torch.randperm(len(groups), generator=generator(seed))
    return order[groups[order].argsort(stable=True)]


def even_rows(groups: Tensor, limit: int, seed: int) -> Tensor:
    """Indices of up to `limit` rows, from the groups in turn so that small ones stay whole."""
    order = shuffle_within(groups, seed)
    sizes = groups.bincount()
    rank = torch.arange(len(groups)) - (sizes.cumsum(0) - sizes)[groups[order]]
    return order[rank.argsort(stable=True)[:limit]]


def stratified_folds(groups: Tensor, units: Tensor, count: int, seed: int) -> Tensor:
    """[N] fold of each row, below `count`. A unit goes whole, by its rarest group."""
    names, unit_of_row = units.unique(return_inverse=True)
    rarity = groups.bincount().argsort(stable=True).argsort()[groups]
    stratum = torch.empty_like(names).scatter_reduce(
        0, unit_of_row, rarity, "amin", include_self=False
    )
    return (shuffle_within(stratum, seed).argsort() % count)[unit_of_row]
