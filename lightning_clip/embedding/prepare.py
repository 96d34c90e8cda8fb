"""The rows that a job needs, checked, and then in shards."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import pandas as pd
import torch

from lightning_clip.config.run import Config
from lightning_clip.data.copies import picture_names
from lightning_clip.data.dataset import Dataset, copies_in, is_parted
from lightning_clip.data.load import list_dataset, split_and_packed
from lightning_clip.data.order import with_places
from lightning_clip.data.predictions import refuse_blanks
from lightning_clip.data.splits import join_units
from lightning_clip.data.understood import about_prompts, tell_understood
from lightning_clip.data.vectors import refuse_vectors
from lightning_clip.methods.base import Method
from lightning_clip.methods.registry import ALL, CATALOG, method_name
from lightning_clip.utils.console import log
from lightning_clip.utils.digests import source_lock
from lightning_clip.utils.errors import UserError

RESULT_COLUMN = re.compile(r"key|label|attribute|found_group|caption(_[0-9]+)?")


def list_images(config: Config, methods: Sequence[Method]) -> Dataset:
    """All rows, with the checks that need no image and no model."""
    _check_prediction_names(config)
    for method in methods:
        if method.uses & {"captions", "test captions"}:
            refuse_vectors(config.data, f"To write captions, {method_name(method)}")
    with source_lock(config.data.source, config.cache_dir):
        listed = list_dataset(config)
    for method in methods:
        method.check(listed.task)
    if listed.has_splits:
        _check_pools(listed.table, methods)
    return listed


def describe(listed: Dataset, config: Config) -> None:
    task = listed.task
    prompts = about_prompts(task, with_attributes=config.methods != ["zero_shot"])
    tell_understood(listed.table, task.classes, task.attributes, config, prompts)


def in_shards(listed: Dataset, config: Config, splits: Collection[str]) -> Dataset:
    """The rows of `splits`, with addresses if they are to be read."""
    with source_lock(config.data.source, config.cache_dir):
        dataset = split_and_packed(listed, config, splits)
        if listed.has_splits:  # a drawn split has seen to its copies
            dataset = _without_leaks(dataset, config)
    dataset = replace(dataset, table=dataset.table.reset_index(drop=True))
    return with_places(dataset, listed, config.data)


def check_split(dataset: Dataset, config: Config, methods: Sequence[Method]) -> None:
    _check_pools(dataset.table, methods)
    if not config.data.skip_unreadable:  # else a blank may be of an image that is skipped
        refuse_blanks(dataset.table, config.data.evaluate, dataset.source)


def _check_prediction_names(config: Config) -> None:
    """A column's name stands beside the methods', and heads a column of predictions.parquet."""
    data, names = config.data, config.data.prediction_columns
    methods = {ALL, *CATALOG, *config.methods}
    roles = {name.casefold(): role for role, name in data.columns.items()}
    for at, name in enumerate(names):
        if name.casefold() in map(str.casefold, names[:at]):
            raise UserError(f"data.prediction_columns has {name!r} twice. Name each column once.")
        if role := roles.get(name.casefold()):
            raise UserError(
                f"data.prediction_columns: {name!r} is the column of the {role}s. "
                "Name one that holds a model's predicted classes."
            )
        if name.partition(":")[0] in methods or RESULT_COLUMN.fullmatch(name):
            owner = "a column of predictions.parquet" if name not in methods else "a method"
            raise UserError(
                f"data.prediction_columns: {name!r} could be taken for {owner}. "
                f"Rename the column in your table, as in {'my_' + name!r}."
            )


def _check_pools(table: pd.DataFrame, methods: Sequence[Method]) -> None:
    labels = {
        pool: torch.tensor(table["label"][table["split"].isin(pool)].to_numpy())
        for pool in {tuple(method.pool) for method in methods}
    }
    for method in methods:
        if method.pool:
            method.check_pool(labels[tuple(method.pool)])


def _without_leaks(dataset: Dataset, config: Config) -> Dataset:
    """Name the copies that a given split parts, and keep those of scored images out of the pools.

    It is no error, since public datasets have such copies too. The other copies share a unit.
    """
    table, evaluated = dataset.table, config.data.evaluate
    pictures = picture_names(table, config.cache_dir)
    copies = copies_in(table, pictures)
    if parted := list(filter(is_parted, copies)):
        log.warning(
            f"{dataset.source}: the split parts the copies of {len(parted):,} of the pictures, "
            f"such as {'; '.join(map(_places, parted[:5]))}. "
            f"Copies of {evaluated} images are left out of the pools."
        )
    is_scored = table["split"] == evaluated
    is_leak = ~is_scored & (pictures != "") & pictures.isin(pictures[is_scored])
    leaks = {f"copied from {evaluated}": table["key"][is_leak].tolist()}
    table = table[~is_leak]
    table = table.assign(unit=join_units(table["unit"].to_numpy(), pictures[~is_leak]))
    return replace(dataset, table=table, left_out=dataset.left_out | leaks, copies=copies)


def _places(copies: list[tuple[str, str]]) -> str:
    one_of_each = {split: key for key, split in copies}
    return " and ".join(f"{key!r} in {split}" for split, key in one_of_each.items())
