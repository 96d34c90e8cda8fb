"""Rows by (class, attribute) group, and the checks that several methods share."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import product

import torch
from torch import Tensor

from lightning_clip.config.task import Task
from lightning_clip.errors import UserError
from lightning_clip.methods.base import UNKNOWN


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


def group_accuracies(correct: Tensor, groups: Tensor) -> Tensor:
    """The accuracy of each group that has rows."""
    sizes = groups.bincount()
    return (groups.bincount(correct.float()) / sizes)[sizes > 0]


def best_by_parent(scores: Tensor, parents: Tensor, count: int) -> Tensor:
    """[N, S] -> [N, count]: for each class or attribute, the best score of its finer names."""
    best = scores.new_empty(len(scores), count)
    return best.scatter_reduce(1, parents.expand_as(scores), scores, "amax", include_self=False)


def need_attributes(name: str, task: Task) -> None:
    if not task.attributes:
        raise UserError(
            f"{name} needs the values of the spurious attribute, and the task has none. "
            f"List them in task.attributes, or take {name} out of methods."
        )
