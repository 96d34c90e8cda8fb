"""The groups that a run finds by itself, and their figures in metrics.json."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np
import torch
from torch import Tensor

from lightning_clip.embedding.encoded import Run
from lightning_clip.finding.naming import Namer
from lightning_clip.finding.search import cross_fitted
from lightning_clip.methods.parts.rows import join_names, stratified_folds
from lightning_clip.metrics.breakdown import Breakdown
from lightning_clip.metrics.intervals import Sample
from lightning_clip.metrics.schema import Json

EXAMPLES = 12
FALSE_ALARMS = 0.05  # the share of runs in which chance may make some group look clearly worse


@dataclass(frozen=True)
class Found:
    """G groups. Each is a part of one class, and a class is split wholly or not at all."""

    names: list[str]
    index: np.ndarray  # [evaluated rows], each row's group; -1 if its class is blank or not split
    labels: list[int]  # each group's class
    examples: list[list[int]]  # each group's most typical images, as rows of `run.data`
    looks: list[tuple[str, str]]  # how each group looks, and how the rest of its class does
    found_on: str  # the images on which the groups were chosen


def find_groups(run: Run) -> Found | None:
    """None if the run does not ask for a search, or has no label to measure by."""
    data, wanted = run.data, run.config.report.find_groups
    rows = run.rows
    labels = data.column("label", rows)
    if wanted == "auto":
        wanted = bool((data.column("attribute", rows) < 0).all())
    if not wanted or (labels < 0).all():
        return None

    known = labels >= 0
    folds = stratified_folds(labels[known], data.column("unit", rows[known]), 2, run.config.seed)
    values = torch.full_like(rows, -1)
    values[known] = cross_fitted(
        data.embeddings[rows[known]], labels[known], folds, run.config.seed
    )
    namer = Namer(data, run.config)
    index, classes, examples, looks = np.full(len(rows), -1), [], [], []
    for label in labels[known].unique().tolist():
        present = values[labels == label].unique().tolist()
        for value in present if len(present) > 1 and min(present) >= 0 else ():
            members = (labels == label) & (values == value)
            index[members.numpy()] = len(classes)
            classes.append(label)
            examples.append(_typical(data.embeddings, rows[members]))
            looks.append(namer.ends(rows[values == value], rows[known & (values != value)]))
    names = join_names(
        (data.task.classes[y], own) for y, (own, _) in zip(classes, looks, strict=True)
    )
    found_on = f"other {run.config.data.evaluate} images than those measured"
    return Found(names, index, classes, examples, looks, found_on)


def with_found(metrics: Json, run: Run, found: Found | None) -> Json:
    """The content of metrics.json, with the found groups and each method's accuracy on them."""
    if found is None:
        return metrics | {"found_groups": None, "found_on": None}
    classes, count = run.data.task.classes, len(found.names)
    labels = run.data.column("label", run.rows).numpy()
    scored = labels >= 0
    labels, units = labels[scored], run.data.column("unit", run.rows).numpy()[scored]
    index = np.where(found.index[scored] >= 0, found.index[scored], count + labels)
    breakdown = Breakdown(
        index, units, [*found.names, *classes], np.ones(count + len(classes), bool)
    )

    sizes = breakdown.sizes(range(count))
    groups = {
        name: {"class": classes[label], "looks": looks, "against": against}
        | {key: sizes[name][key] for key in ("count", "units", "small")}
        for name, label, (looks, against) in zip(
            found.names, found.labels, found.looks, strict=True
        )
    }
    methods, estimates = {}, {}
    tail = FALSE_ALARMS / max(count * len(run.scores), 1)
    for method, predicted in run.predictions().items():
        correct = predicted[scored] == labels
        figures = breakdown.groups(correct)
        estimates[method] = breakdown.ranked.estimate(correct)
        worst = breakdown.worst(estimates[method])
        for group, (name, label) in enumerate(zip(found.names, found.labels, strict=True)):
            own = labels == label
            pair = Sample((index[own] != group).astype(int), units[own]).estimate(correct[own])
            figures[name]["clearly_worse"] = bool(pair.upper(tail)[0] < pair.lower(tail)[1])
        methods[method] = metrics["methods"][method] | {
            "found_groups": {name: figures[name] for name in found.names},
            "worst_found_group": worst["worst_group"],
            "worst_found_group_interval": worst["worst_group_interval"],
            "worst_found_group_name": worst["worst_group_name"],
            "worst_found_group_contenders": worst["worst_group_contenders"],
        }
    for a, b in permutations(methods, 2):
        methods[a]["versus"][b] |= {
            "worst_found_group": methods[a]["worst_found_group"] - methods[b]["worst_found_group"],
            "worst_found_group_interval": list(estimates[a].difference_interval(estimates[b])),
        }
    return metrics | {"found_groups": groups, "found_on": found.found_on, "methods": methods}


def _typical(embeddings: Tensor, rows: Tensor) -> list[int]:
    points = embeddings[rows]
    return rows[(points @ points.mean(0)).argsort(descending=True)[:EXAMPLES]].tolist()
