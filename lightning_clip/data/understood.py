"""A few lines on how the data was read, so that a misreading shows before the wait."""

import os
from collections.abc import Sequence

import numpy as np
import pandas as pd

from lightning_clip.config.run import Config
from lightning_clip.config.section import SPLITS
from lightning_clip.config.task import Task
from lightning_clip.data.dataset import UNDRAWN, patients_of
from lightning_clip.data.locations import last_part
from lightning_clip.utils.console import log
from lightning_clip.utils.launchers import launched_place

NAMES, PROMPTS = 4, 2  # shown of each list
NAME_LENGTH, PROMPT_LENGTH = 32, 72


def tell_understood(
    table: pd.DataFrame,
    classes: Sequence[str],
    attributes: Sequence[str],
    config: Config,
    prompts: str = "",
) -> None:
    """For a table in the form of `Dataset.table`. Of a job's ranks, only the first speaks."""
    if place.rank if (place := launched_place()) else os.environ.get("LOCAL_RANK", "0") != "0":
        return
    labels = _names(table["label"], classes, "class", "classes")
    groups = _names(table["attribute"], attributes, "attribute", "attributes")
    for line in filter(None, [_images(table, config), f"{labels} {groups}", prompts]):
        log.info(line)


def about_prompts(task: Task, with_attributes: bool) -> str:
    """The first prompt of the first few names."""
    line = f"Prompts: {_prompts(task.class_texts(), PROMPTS)}"
    if with_attributes and task.has_attribute_words:
        line += f"; for methods that word the attribute, {_prompts(task.attribute_texts(), 1)}"
    return line


def _images(table: pd.DataFrame, config: Config) -> str:
    data, sizes = config.data, table["split"].value_counts()
    images = f"{len(table):,} image{'s' * (len(table) != 1)}"
    if data.unit is None and (count := patients_of(table).replace("", None).nunique()):
        images += f" of {count:,} patients"
    if data.embeddings:
        model, tag = last_part(config.model.name), last_part(config.model.pretrained)
        images += f", as embeddings that are taken to be from {model}"
        images += "" if ":" in config.model.name else f" ({tag})"
    if UNDRAWN in sizes:
        shares = np.array(data.split_fractions) / sum(data.split_fractions)
        parts = (f"{share:.0%} {split}" for split, share in zip(SPLITS, shares, strict=True))
        splits = f"no split is given, so about {', '.join(parts)} will be drawn"
    else:
        splits = ", ".join(f"{sizes[split]:,} {split}" for split in SPLITS if split in sizes)
    if data.max_per_group:
        splits += f". At most {data.max_per_group:,} of each group and split are used"
    return f"Found {images}: {splits}."


def _names(indices: pd.Series, names: Sequence[str], noun: str, plural: str) -> str:
    """Each with its count of images."""
    if not names:
        return f"No {plural}."
    blank, *counts = np.bincount(indices.to_numpy() + 1, minlength=len(names) + 1)
    shown = [f"{_quoted(name, NAME_LENGTH)} ({n:,})" for name, n in zip(names[:NAMES], counts)]  # noqa: B905
    text = f"{len(names):,} {noun if len(names) == 1 else plural}: {_listed(shown, len(names))}"
    return f"{text}; {blank:,} blank." if blank else f"{text}."


def _prompts(texts: list[list[str]], limit: int) -> str:
    shown = [_quoted(own[0], PROMPT_LENGTH) for own in texts[:limit]]
    return _listed(shown, sum(map(len, texts)))


def _listed(shown: list[str], total: int) -> str:
    return ", ".join(shown) + (f" and {total - len(shown):,} more" if total > len(shown) else "")


def _quoted(text: str, length: int) -> str:
    """Line breaks and a terminal's control codes are spelt out."""
    return repr(text if len(text) <= length else f"{text[: length - 3]}...")
