"""`preambles: auto`: candidates from the task's words, compared on a small labelled sample."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product, takewhile

import pandas as pd
import torch
from torch import Tensor

from lightning_clip.config.run import Config
from lightning_clip.config.task import Task
from lightning_clip.methods.base import UNKNOWN, Pool, Prompts, Queries
from lightning_clip.methods.blip_clip import BlipClipCaption, BlipClipImage
from lightning_clip.methods.parts.attributes import with_attributes
from lightning_clip.methods.parts.rows import even_rows, stratified_folds
from lightning_clip.metrics.accuracy import accuracy_by_group
from lightning_clip.utils.errors import UserError

ABOUT_A_NOUN = [
    "this type of {} is called a",
    "this is a picture of the {} called a",
    "the {} is",
]
ABOUT_ANYTHING = ["a photo of a", "this is called a"]
MAX_OPENING_WORDS = 12
MIN_SHARED_LETTERS = 4  # "bird" is a word; the "ing" of "running" and "sitting" is not
MIN_PER_CLASS = 4
FOLDS = 8


def candidates(task: Task) -> list[str]:
    """Preambles in order of preference, which settles ties."""
    prompts = [re.findall(r"[\w'-]+", texts[0].lower()) for texts in task.class_texts()]
    noun = _noun(task, prompts)
    opening = " ".join(_shared_start(prompts)[:MAX_OPENING_WORDS])
    found = [template.format(noun) for template in ABOUT_A_NOUN if noun]
    return list(dict.fromkeys(filter(None, [*found, opening, *ABOUT_ANYTHING])))


def _noun(task: Task, prompts: list[list[str]]) -> str:
    """What the classes are kinds of: the end of waterbird, big cat or blond hair."""
    names = [task.phrase(name).lower().replace("_", " ").split() for name in task.classes]
    if words := _shared_end(names):
        return words[-1]
    ending = "".join(_shared_end(["".join(name) for name in names]))
    if len(ending) >= MIN_SHARED_LETTERS:
        return ending
    words = _shared_end(prompts)
    return words[-1] if words else ""


def _shared_start(texts: Sequence[Sequence[str]]) -> list[str]:
    """The words, or letters, that all of the texts start with."""
    places = zip(*texts, strict=False)
    return [items[0] for items in takewhile(lambda items: len(set(items)) == 1, places)]


def _shared_end(texts: Sequence[Sequence[str]]) -> list[str]:
    return _shared_start([text[::-1] for text in texts])[::-1]


@dataclass(frozen=True)
class Sample:
    rows: Tensor  # [S], of the table
    pool: Pool
    groups: Tensor  # [S], class and inferred attribute as one number


def draw_sample(
    config: Config, table: pd.DataFrame, rows: Tensor, embeddings: Tensor, prompts: Prompts
) -> Sample:
    """Labelled images among `rows`, as many of each class and inferred attribute as there are.

    In a sample with the data's own skew, the preamble that best describes the scene would win.
    """
    part = table.iloc[rows.numpy()]
    allowed = part["split"].isin({"train", "val"} - {config.data.evaluate})
    allowed &= part["label"] != UNKNOWN
    rows, part = rows[torch.tensor(allowed.to_numpy())], part[allowed]
    if part["unit"].nunique() < 2:
        raise UserError(
            "blip.preambles: auto needs labelled images in train or val, outside the split that "
            "is scored. Label some, or give a preamble, such as 'this animal is called a'."
        )
    pool = Pool(
        embeddings=embeddings[rows],
        labels=torch.tensor(part["label"].to_numpy()),
        attributes=torch.full_like(rows, UNKNOWN),
        is_val=torch.tensor((part["split"] == "val").to_numpy()),
        units=torch.tensor(part["unit"].to_numpy()),
        seed=config.seed,
    )
    groups = with_attributes(prompts, pool).groups()
    size = max(config.blip.auto_sample, MIN_PER_CLASS * len(prompts.task.classes))
    chosen = even_rows(groups, size, config.seed)
    return Sample(rows[chosen], pool[chosen], groups[chosen])


def merit(prompts: Prompts, sample: Sample, captions: Tensor) -> float:
    """The true class's share of cross-validated votes by `captions` [S, D], averaged by group."""
    pool = replace(sample.pool, captions=captions[:, None])
    folds = stratified_folds(sample.groups, pool.units, FOLDS, pool.seed)
    methods = (BlipClipImage(), BlipClipCaption())
    votes = torch.zeros(len(pool), len(prompts.task.classes))
    for held, method in product([folds == fold for fold in folds.unique()], methods):
        if not held.all():  # as it is when one unit fills the sample
            queries = Queries(pool.embeddings[held], captions=captions[held, None])
            votes[held] += method.remember(prompts, pool[~held]).score(queries) / len(methods)
    shares = votes.gather(1, pool.labels[:, None])[:, 0]
    return float(accuracy_by_group(shares, sample.groups).accuracy.mean())
