"""Choosing rows: a block at a time, by seeded samples and folds, and by group."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import product

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_clip.config.task import Task
from lightning_clip.data.splits import join_units
from lightning_clip.methods.base import UNKNOWN

BLOCK = 2**22  # values in one intermediate tensor
FOLDS = 5
HELD_OUT = 8_000  # rows that choices and probabilities are based on
SAMPLE = 20_000  # rows that a model of unlabelled images is learnt from


def block_rows(width: int) -> int:
    """How many rows of `width` values make a block."""
    return max(BLOCK // max(width, 1), 1)


def blocks(count: int, width: int) -> list[slice]:
    """Slices that cover `count` rows of `width` values. No rows make one empty block."""
    step = block_rows(width)
    return [slice(start, start + step) for start in range(0, max(count, 1), step)]


def by_blocks(compute: Callable[..., Tensor], *inputs: Tensor, width: int) -> Tensor:
    """`compute(*inputs)`, which treats each row alone and holds `width` values for it."""
    if torch.compiler.is_exporting():  # counting the rows would fix the size of a batch
        return compute(*inputs)
    first, *others = blocks(len(inputs[0]), width)
    start = compute(*(tensor[first] for tensor in inputs))
    if not others:
        return start
    result = start.new_empty(len(inputs[0]), *start.shape[1:])
    result[first] = start
    for rows in others:
        result[rows] = compute(*(tensor[rows] for tensor in inputs))
    return result


def nearest_prompts(embeddings: Tensor, prompts: Tensor) -> Tensor:
    """[N, D], [P, D] -> [N]: the index of the highest cosine."""
    return by_blocks(lambda rows: (rows @ prompts.T).argmax(1), embeddings, width=len(prompts))


def lead_of_others(scores: Tensor, own: Tensor) -> Tensor:
    """[N, K], [N] -> [N]: by how much each row's best other score exceeds its `own` one."""
    others = scores.scatter(1, own[:, None], -torch.inf)
    return others.amax(1) - scores.gather(1, own[:, None])[:, 0]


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


def fingerprints(embeddings: Tensor) -> Tensor:
    """[N], equal for equal rows. They are summed in integers, where the order cannot matter."""
    factors = torch.randint(2**20, (embeddings.shape[1],), generator=generator(0)) * 2 + 1

    def summed(rows: Tensor) -> Tensor:
        return (rows.contiguous().view(torch.int32) * factors).sum(1)

    return by_blocks(summed, embeddings, width=2 * len(factors))


def units_with_copies(units: np.ndarray, batches: Iterable[Tensor]) -> np.ndarray:
    """The `units` [N], with those that share an embedding made one. `batches` hold all N."""
    return join_units(units, pd.Series(torch.cat(list(map(fingerprints, batches))).numpy()))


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


def join_names(parts: Iterable[Sequence[str]]) -> list[str]:
    """Each group's name: its parts, joined by slashes. Names that would coincide are numbered."""
    names = ["/".join(part) for part in parts]
    seen = Counter(names)
    return [name if seen[name] == 1 else f"{name} #{i}" for i, name in enumerate(names)]


def group_names(task: Task) -> list[str]:
    """[C * M], the attribute varying fastest. Without attributes, each class is one group."""
    return join_names(product(task.classes, task.attributes)) or list(task.classes)


def rows_by_group(task: Task, labels: Tensor, attributes: Tensor) -> list[Tensor]:
    """[C * M][rows], in the order of `group_names`. A row with a blank is in no group."""
    if not task.attributes:
        attributes = torch.zeros_like(labels)
    known = ((labels != UNKNOWN) & (attributes != UNKNOWN)).nonzero().flatten()
    groups = (labels * max(len(task.attributes), 1) + attributes)[known]
    sizes = groups.bincount(minlength=len(group_names(task)))
    return list(known[groups.argsort(stable=True)].split(sizes.tolist()))


def best_by_parent(scores: Tensor, parents: Tensor, count: int) -> Tensor:
    """[N, S] -> [N, count]: for each class or attribute, the best score of its finer names."""
    best = scores.new_empty(scores.shape[0], count)
    return best.scatter_reduce(1, parents.expand_as(scores), scores, "amax", include_self=False)


def means(values: Tensor, strata: Tensor, otherwise: Tensor | None = None) -> Tensor:
    """[N, ...] -> [strata, ...]. A stratum with no rows gets its row of `otherwise`, or NaN."""
    sizes = strata.bincount(minlength=0 if otherwise is None else len(otherwise))
    totals = values.new_zeros(len(sizes), *values.shape[1:]).index_add_(0, strata, values)
    sizes = sizes.view(-1, *[1] * (values.ndim - 1))
    return totals / sizes if otherwise is None else (totals / sizes).where(sizes > 0, otherwise)


def within(values: Tensor, strata: Tensor) -> Tensor:
    """Values [N, ...], each less the mean of its stratum."""
    return values - means(values, strata)[strata]
