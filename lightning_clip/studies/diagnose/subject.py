"""What the analyses of `diagnose` share: the groups they study, and the form of a finding."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_clip.config.task import Task
from lightning_clip.embedding.encoded import Encoded, Run
from lightning_clip.finding.found import Found
from lightning_clip.methods.base import UNKNOWN, Prompts
from lightning_clip.methods.dat import Dat
from lightning_clip.methods.parts.references import MIN_REFERENCES
from lightning_clip.methods.parts.rows import group_names, rows_by_group
from lightning_clip.metrics.accuracy import accuracy_by_group
from lightning_clip.report.wording import plural
from lightning_clip.utils.errors import UserError

MIN_IMAGES = 5
"""A smaller group has no distribution to draw, and is called the worst only if all are as small."""


class GroupedPool(NamedTuple):
    """The images that describe each group."""

    source: str  # where they come from, in words
    members: list[Tensor]  # [G][rows]


class _FoundTask(Task):
    """Its attributes are names of found groups, which are not fit to be prompts."""

    @property
    def has_attribute_words(self) -> bool:
        return False


def require_labels(data: Encoded, split: str) -> None:
    if (data.column("label", data.rows([split])) == UNKNOWN).all():
        raise UserError(
            f"diagnose needs class labels, and no {split} image has one. "
            "Label some, or set data.evaluate to a split that has them."
        )


class Subject:
    """A method on the given groups, or else on found ones, or else on the classes.

    Groups are numbered as in DAT.
    """

    def __init__(self, run: Run, method: str, dat: Dat, found: Found | None = None) -> None:
        self.run, self.method, self.dat = run, method, dat
        self.split, data, rows = run.config.data.evaluate, run.data, run.rows
        labelled = rows[data.column("label", rows) != UNKNOWN]
        self.names = group_names(data.task)
        self.noun = "group"
        if (data.column("attribute", labelled) == UNKNOWN).all():
            if found and found.names:
                (data, self.names), self.noun = _with_found(data, rows, found), "found group"
            else:
                task = data.task.replace(attributes=[], subattributes={}, attribute_wordings={})
                data = replace(data, prompts=Prompts(task, data.prompts.embed))
                self.names, self.noun = task.classes, "class"
        self.data, self.task = data, data.task
        self._width = max(len(self.task.attributes), 1)  # groups in each class
        self.members = self._by_group(rows)  # [G][rows]
        self.predictions = torch.full((len(data.table),), UNKNOWN)  # [all rows]
        self.predictions[rows] = run.predict(method, rows)

    def noun_of(self, group: int) -> str:
        """Beside found groups, a class that was not split is still a class."""
        return (
            "class" if self.names[group] == self.task.classes[self.label_of(group)] else self.noun
        )

    @property
    def nouns(self) -> str:
        kinds = {self.noun_of(group) for group in self.accuracy}
        return " and ".join(map(plural, sorted(kinds, reverse=True)))

    @cached_property
    def accuracy(self) -> dict[int, float]:
        """For the groups that have images, the worst first."""
        rows, sizes = torch.cat(self.members), torch.tensor(list(map(len, self.members)))
        correct = self.predictions[rows] == self.data.column("label", rows)
        by_group = accuracy_by_group(correct, torch.repeat_interleave(sizes))
        found = dict(zip(by_group.groups.tolist(), by_group.accuracy.tolist(), strict=True))

        def rank(group: int) -> tuple[bool, float]:
            return len(self.members[group]) < MIN_IMAGES, found[group]

        return {group: found[group] for group in sorted(found, key=rank)}

    @property
    def worst(self) -> int:
        return next(iter(self.accuracy))

    @cached_property
    def pool(self) -> GroupedPool:
        """DAT's pool; failing that, val; failing that, half of the evaluated images."""
        for splits in (self.dat.pool, ("val",)):
            others = [split for split in splits if split != self.split]
            members = self._by_group(self.data.rows(others))
            if max(map(len, members)) >= MIN_REFERENCES:
                return GroupedPool(" and ".join(others), members)
        return GroupedPool(f"half of {self.split}", [self._half(rows) for rows in self.members])

    @cached_property
    def described(self) -> list[int]:
        """The groups with enough images in the pool. Empty unless they span two classes."""
        sizes = map(len, self.pool.members)
        groups = [group for group, size in enumerate(sizes) if size >= MIN_REFERENCES]
        return groups if len({self.label_of(group) for group in groups}) > 1 else []

    @property
    def why_not_described(self) -> str:
        return f"it needs two images in {self.pool.source} from each of two classes"

    def label_of(self, group: int) -> int:
        return group // self._width

    def attribute_of(self, group: int) -> int:
        return group % self._width

    def held_out(self, group: int) -> Tensor:
        """A group's evaluated rows, less the units that the pool took from that split."""
        rows, pooled = self.members[group], torch.cat(self.pool.members)
        taken = pooled[torch.isin(pooled, self.data.rows([self.split]))]
        return rows[~torch.isin(self.data.column("unit", rows), self.data.column("unit", taken))]

    @property
    def legend(self) -> dict[str, str]:
        """What a figure must know to label itself."""
        return {"method": self.method, "of": self.nouns}

    def summary(self, group: int) -> dict[str, Any]:
        count = len(self.members[group])
        return {"group": self.names[group], "count": count, "accuracy": self.accuracy.get(group)}

    def _half(self, rows: Tensor) -> Tensor:
        """The rows of every second unit."""
        units = self.data.column("unit", rows)
        return rows[torch.isin(units, units.unique()[::2])]

    def _by_group(self, rows: Tensor) -> list[Tensor]:
        labels, attributes = self.data.column("label", rows), self.data.column("attribute", rows)
        return [rows[members] for members in rows_by_group(self.task, labels, attributes)]


def _with_found(data: Encoded, rows: Tensor, found: Found) -> tuple[Encoded, list[str]]:
    """The data with each evaluated image's place among its class's found groups as the attribute.

    Also the names of the groups that this makes. A class that was not split is one group.
    """
    places = pd.Series(found.labels).groupby(found.labels).cumcount().to_numpy()
    width, classes = int(places.max()) + 1, data.task.classes
    names = [name for name in classes for _ in range(width)]
    for name, label, place in zip(found.names, found.labels, places, strict=True):
        names[label * width + place] = name
    attributes = np.full(len(data.table), UNKNOWN)
    attributes[rows.numpy()] = np.append(places, 0)[found.index]
    task = _FoundTask(
        **data.task.model_dump(include={"classes", "phrases", "class_prompts"}),
        attributes=[f"part {place + 1}" for place in range(width)],
    )
    table = data.table.assign(attribute=attributes)
    return replace(data, table=table, prompts=Prompts(task, data.prompts.embed)), names


@dataclass(frozen=True)
class Finding:
    """What one analysis of a `Subject` found."""

    name: str  # of its files, and of the function that draws it
    title: str
    sentence: str  # how to read the figure, computed from the data
    numbers: dict[str, Any]  # JSON values: all that the figure shows. Empty if there is no figure.

    @classmethod
    def not_drawn(cls, name: str, title: str, reason: str) -> Self:
        return cls(name, title, f"Not drawn: {reason}.", {})
