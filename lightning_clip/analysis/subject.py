"""What `diagnose` looks at: the groups of the evaluated split, and images to compare them with."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_clip.encoded import Encoded
from lightning_clip.errors import UserError
from lightning_clip.methods.base import UNKNOWN
from lightning_clip.methods.dat import MIN_REFERENCES, Dat
from lightning_clip.methods.groups import group_names, rows_by_group
from lightning_clip.methods.prompts import Prompts

MIN_IMAGES = 5
"""A smaller group has no distribution to draw, and is called the worst only if all are as small."""


class Subject:
    """Groups are numbered as in DAT. They are the classes if no image has an attribute."""

    def __init__(self, data: Encoded, split: str, dat: Dat) -> None:
        self.split, self.dat = split, dat
        rows = data.rows([split])
        labelled = data.column("label", rows) != UNKNOWN
        if not labelled.any():
            raise UserError(
                f"diagnose needs class labels, and no {split} image has one. "
                "Label some, or set data.evaluate to a split that has them."
            )
        if (data.column("attribute", rows[labelled]) == UNKNOWN).all():
            task = data.task.replace(attributes=[])
            data = replace(data, prompts=Prompts(task, data.prompts.embed))
        self.data, self.task = data, data.task
        self.width = max(len(self.task.attributes), 1)
        self.names = group_names(self.task)
        self.members = self._by_group(rows)  # [G][rows]
        self.predictions = (data.embeddings @ data.prompts.classes.T).argmax(1)  # [all rows]

    @cached_property
    def accuracy(self) -> dict[int, float]:
        """Zero-shot, for the groups that have images, the worst first."""
        found = {
            group: float((self.predictions[rows] == group // self.width).double().mean())
            for group, rows in enumerate(self.members)
            if len(rows)
        }

        def rank(group: int) -> tuple[bool, float, int]:
            size = len(self.members[group])
            return size < MIN_IMAGES, found[group], -size

        return {group: found[group] for group in sorted(found, key=rank)}

    @property
    def worst(self) -> int:
        return next(iter(self.accuracy))

    @cached_property
    def pool(self) -> tuple[str, list[Tensor]]:
        """Where the images that describe each group come from, and their rows [G][rows]."""
        for splits in (self.dat.pool, ("val",)):
            others = [split for split in splits if split != self.split]
            members = self._by_group(self.data.rows(others))
            if max(map(len, members)) >= MIN_REFERENCES:
                return " and ".join(others), members
        units = [self.data.column("unit", rows) for rows in self.members]
        halves = [torch.isin(unit, unit.unique()[::2]) for unit in units]
        return f"half of {self.split}", [r[h] for r, h in zip(self.members, halves, strict=True)]

    def held_out(self, group: int) -> Tensor:
        """A group's evaluated rows that are not in the pool."""
        rows = self.members[group]
        return rows[~torch.isin(rows, self.pool[1][group])]

    def describe(self, group: int) -> dict[str, Any]:
        count = len(self.members[group])
        return {"group": self.names[group], "count": count, "accuracy": self.accuracy.get(group)}

    def _by_group(self, rows: Tensor) -> list[Tensor]:
        labels, attributes = self.data.column("label", rows), self.data.column("attribute", rows)
        return [rows[members] for members in rows_by_group(self.task, labels, attributes)]
