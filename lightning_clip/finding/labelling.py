"""What to label next, and which labels to check. No scored image is listed, or its label read."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_clip.data.more_labels import ANSWERED, SPARE, flagged
from lightning_clip.embedding.encoded import Run
from lightning_clip.finding.exceptions import worth_labelling
from lightning_clip.methods.balanced import Balanced
from lightning_clip.methods.base import UNKNOWN, Pool
from lightning_clip.methods.label_free import LabelFree
from lightning_clip.methods.running import score_method

MIN_DOUBT = 0.75  # between a half and this, many are rare images with the right label


@dataclass(frozen=True)
class Suspects:
    """Labels that are probably wrong, the most doubtful first."""

    rows: Tensor  # [S], of `run.data`
    doubts: Tensor  # [S], the estimated probability that the label is wrong
    classes: Tensor  # [S], the likeliest of the other classes
    total: int  # before `report.to_check` cut the list


def to_label(run: Run) -> Tensor:
    """Rows of `run.data` without a label, whose labels the next run would learn from."""
    data, table, count = run.data, run.data.table, run.config.report.to_label
    learners = [method for method in run.methods.values() if "class" in method.uses]
    splits = {split for method in learners for split in method.pool} or {"train", "val"}
    splits -= {run.config.data.evaluate, "test"}
    is_in_pool = table["split"].isin(splits).to_numpy()
    if "train" in splits and run.config.data.split_fractions[0]:  # a label takes them to train
        is_in_pool = is_in_pool | flagged(table, SPARE)
    rows = torch.tensor(is_in_pool).nonzero().flatten()

    labels = data.column("label", rows)
    is_answered = torch.tensor(flagged(table, ANSWERED))[rows]
    is_open = (labels == UNKNOWN) & ~is_answered
    if not (count and is_open.any()):
        return rows[:0]
    blank = torch.full_like(rows, UNKNOWN)
    units = data.column("unit", rows)
    pool = Pool(data.embeddings[rows], labels, blank, rows < 0, units, None, data.seed, is_answered)
    priors = [method.prior for method in learners if isinstance(method, Balanced)]
    prior = priors[0] if priors else LabelFree().fit(data.prompts, pool)
    return rows[worth_labelling(pool, data.prompts.classes, prior, is_open, count)]


def to_check(run: Run) -> Suspects | None:
    """From the first method that doubted any of its labels. Nothing is fitted again."""
    data, limit = run.data, run.config.report.to_check
    for method in run.methods.values():
        if not limit or (doubts := method.doubts()) is None:
            continue
        rows = data.pool_rows(method)
        is_answered = torch.tensor(flagged(data.table, ANSWERED))[rows]
        doubts, order = doubts.masked_fill(is_answered, 0).sort(descending=True, stable=True)
        if total := int((doubts >= MIN_DOUBT).sum()):
            rows = rows[order[: min(total, limit)]]
            queries, classes = data.queries_of(method, rows), len(data.task.classes)
            scores = score_method(method, queries, classes, data.seed)
            others = scores.scatter(1, data.column("label", rows)[:, None], -torch.inf)
            return Suspects(rows, doubts[: len(rows)], others.argmax(1), total)
    return None
