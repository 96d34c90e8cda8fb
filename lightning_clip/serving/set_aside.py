"""The labelled images that choose an operating point, and that no method may fit on.

Cross-validation would not do: its scores are those of other fits than the one that is saved.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import ceil
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_clip.config.decisions import DecisionsConfig
from lightning_clip.config.run import Config
from lightning_clip.config.task import Task
from lightning_clip.data.dataset import fitting_order
from lightning_clip.data.more_labels import with_own_labels
from lightning_clip.embedding.encoded import Encoded
from lightning_clip.methods.parts.rows import units_with_copies
from lightning_clip.metrics.breakdown import Groups
from lightning_clip.serving.operating_points import Over, images_needed
from lightning_clip.utils.errors import UserError, some

PLENTY = 30  # times the fewest that would do. More would hardly move the threshold.


@dataclass(frozen=True)
class SetAside:
    samples: dict[str, Tensor]  # each group's rows of the table, one from a unit
    withheld: Tensor  # all rows of their units
    over: Over

    @classmethod
    def draw(
        cls, table: pd.DataFrame, task: Task, config: Config, pools: Iterable[str]
    ) -> Self | None:
        """None without an operating point. Units outside the `pools` are free, and come first."""
        options, splits = config.decisions, aside_splits(config)
        if not options.has_point:
            return None
        table = table.iloc[order := fitting_order(table)]
        units, is_open = table["unit"].to_numpy(), table["split"].isin(splits).to_numpy()
        members, over = _members(table, is_open, task, options)
        random = np.random.default_rng(config.seed)
        numbers = pd.factorize(units)[0]
        is_pooled = np.bincount(numbers, table["split"].isin(list(pools))) > 0  # [units]
        place = is_pooled + random.random(len(is_pooled))  # the same in every group of a unit
        needed, samples, sizes = images_needed(options), {}, {}
        for name, rows in members.items():
            shuffled = random.permutation(rows)
            own, firsts = np.unique(numbers[shuffled], return_index=True)
            count = min(ceil(options.set_aside * len(own)), PLENTY * needed)
            count = max(count, int((~is_pooled[own]).sum()))
            samples[name] = np.sort(shuffled[firsts[place[own].argsort()[:count]]])
            sizes[name] = len(own)
        if short := {name: sizes[name] for name, rows in samples.items() if len(rows) < needed}:
            noun = "units" if len(is_pooled) < len(table) else "images"
            if not is_pooled.any():  # then all are set aside
                options = options.model_copy(update={"set_aside": 1})
            raise _too_few(short, noun, options, over, splits)
        is_taken = np.isin(numbers, numbers[np.concatenate(list(samples.values()))])
        placed = {name: torch.tensor(order[rows]) for name, rows in samples.items()}
        return cls(placed, torch.tensor(np.sort(order[is_taken])), over)


def aside_splits(config: Config) -> set[str]:
    return {"train", "val"} - {config.data.evaluate} if config.decisions.has_point else set()


def with_set_aside(
    data: Encoded, config: Config, pools: Iterable[str], embeddings: Iterable[Tensor]
) -> tuple[Encoded, SetAside | None]:
    """`embeddings` are those of all rows, in batches. Rows with equal ones count as one unit."""
    table = data.table
    if config.decisions.has_point:
        table = table.assign(unit=units_with_copies(table["unit"].to_numpy(), embeddings))
    aside = SetAside.draw(table, data.task, config, pools)
    return replace(data, withheld=aside.withheld if aside else None), aside


def _members(
    table: pd.DataFrame, is_open: np.ndarray, task: Task, options: DecisionsConfig
) -> tuple[dict[str, np.ndarray], Over]:
    """The rows that are a fair sample of each group that the promise is about.

    Labels that were added to some of the unlabelled images are none: those may have been picked.
    """
    labels, attributes = table["label"].to_numpy(), table["attribute"].to_numpy()
    is_fair = is_open & (labels >= 0)
    if (is_fair != is_open).any():
        is_fair &= with_own_labels(table)["label"].to_numpy() >= 0
    is_grouped = options.over == "groups" and (attributes[is_fair] >= 0).any()
    if is_grouped:
        is_fair &= attributes >= 0
    else:
        attributes = np.full_like(attributes, -1)
    if options.recall:  # which is a figure of one class, even where groups are attributes
        task = task.model_copy(update={"worst_over": "groups"})
    groups = Groups(np.where(is_fair, labels, -1), attributes, task)
    classes = [task.classes.index(name) for name in options.recall] or slice(None)
    cells = groups.layout.group_of_cell[classes, : -1 if is_grouped else None]
    names, rows = groups.names, pd.Series(groups.scored).groupby(groups.index).indices
    members = {names[g]: groups.scored[rows.get(g, [])] for g in np.unique(cells)}
    return members, "groups" if is_grouped else "classes"


def _too_few(
    sizes: dict[str, int], noun: str, options: DecisionsConfig, over: Over, splits: set[str]
) -> UserError:
    option = "recall" if options.recall else "max_error"
    kind = "group" if over == "groups" else "class"
    names, needed = sorted(sizes, key=sizes.__getitem__), images_needed(options)
    fewest, total = sizes[names[0]], int((needed - 1) / options.set_aside) + 1
    others = f" ({some(names[1:], 3)} also too few)" if names[1:] else ""
    fixes = ["Label more at random (not by data.more_labels)", "ask for less"]
    fixes += ["raise decisions.set_aside"] * (fewest > needed)
    fixes += ["set decisions.over to classes"] * (over == "groups")
    return UserError(
        f"decisions.{option}: too few images to promise that. It takes {total:,} labelled {noun} "
        f"of each {kind} in {' and '.join(sorted(splits))}, to set {needed:,} aside, and "
        f"{names[0]!r} has {fewest:,}{others}. {', '.join(fixes[:-1])}, or {fixes[-1]}."
    )
