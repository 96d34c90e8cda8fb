"""From a run's scores to the content of metrics.json."""

from itertools import combinations

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_clip import __version__
from lightning_clip.analysis.audit import audit
from lightning_clip.analysis.breakdown import Score, Scorer
from lightning_clip.analysis.detail import confusion, detail, margins
from lightning_clip.analysis.groups import Groups
from lightning_clip.analysis.prompts import PromptProbe
from lightning_clip.analysis.schema import FORMAT_VERSION, Json, number
from lightning_clip.data.dataset import is_parted
from lightning_clip.encoded import Run
from lightning_clip.methods.base import Method
from lightning_clip.metrics import SUMMARY


def evaluate(run: Run) -> Json:
    """Plain JSON values. A figure without images behind it is None."""
    config, data = run.config, run.data
    rows = data.rows([config.data.evaluate])
    table = data.table.iloc[rows.numpy()]
    labels = table["label"].to_numpy()
    groups = Groups(labels, table["attribute"].to_numpy(), data.task, data.train_counts)
    predictions = {name: scores.argmax(1).numpy() for name, scores in run.scores.items()}
    metrics = _outline(run, table, groups, predictions)
    if not len(groups.scored):
        return metrics

    scorer = Scorer(groups, table["unit"].to_numpy())
    correct = {name: predicted == labels for name, predicted in predictions.items()}
    scores = {name: scorer.score(right) for name, right in correct.items()}
    for name, versus in _paired(scores).items():
        tables = _tables(scorer, predictions[name], run.scores[name])
        metrics["methods"][name] |= scores[name].summary | {"versus": versus} | tables
    probe = PromptProbe(data, rows, scorer)
    scored = {name: right[groups.scored] for name, right in correct.items()}
    return metrics | {
        "groups": scorer.breakdown.sizes(groups.listed),
        "audit": audit(config.report.audit, table.iloc[groups.scored], scorer, scored),
        "prompt_sets": probe.prompt_sets(),
        "fine_grained": probe.fine_grained(),
    }


def _outline(
    run: Run, table: pd.DataFrame, groups: Groups, predictions: dict[str, np.ndarray]
) -> Json:
    """All that can be said without labels."""
    config, task = run.config, run.data.task
    blank = int(groups.cell_counts[:, -1].sum()) if task.attributes else 0
    return {
        "format_version": FORMAT_VERSION,
        "release": __version__,
        "split": config.data.evaluate,
        "samples": {
            "read": len(table),
            "skipped": int((run.data.skipped["split"] == config.data.evaluate).sum()),
            "left_out": sum(map(len, run.data.left_out.values())),
            "scored": len(groups.scored),
            "unlabelled": len(table) - len(groups.scored),
            "blank_attribute": blank,
            "units": int(table["unit"].nunique()),
        },
        "left_out": {reason: len(keys) for reason, keys in run.data.left_out.items()},
        "copies": {
            "pictures": len(run.data.copies),
            "images": sum(map(len, run.data.copies)),
            "parted": sum(map(is_parted, run.data.copies)),
        },
        "classes": task.classes,
        "attributes": task.attributes,
        "worst_over": groups.layout.over,
        "baseline": "zero_shot" if "zero_shot" in predictions else next(iter(predictions)),
        "groups": {},
        "methods": {
            name: dict.fromkeys(SUMMARY)
            | _supervision(run, run.methods[name])
            | {"predicted": np.bincount(predicted, minlength=len(task.classes)).tolist()}
            | {"groups": {}}
            for name, predicted in predictions.items()
        },
        "audit": [],
        "prompt_sets": None,
        "fine_grained": {},
    }


def _supervision(run: Run, method: Method) -> Json:
    """What the method was given to fit on."""
    pool = run.data.table.iloc[run.data.rows(method.pool).numpy()]
    present = set(pool["split"].unique())

    def given(kind: str, column: str) -> int:
        return int((pool[column] >= 0).sum()) if kind in method.uses else 0

    return {
        "uses": sorted(method.uses),
        "pool": {
            "splits": [split for split in ("train", "val", "test") if split in present],
            "images": len(pool),
            "class_labels": given("class", "label"),
            "attribute_labels": given("attribute", "attribute"),
        },
    }


def _paired(scores: dict[str, Score]) -> dict[str, dict[str, Json]]:
    """[a][b]: method a minus method b."""
    versus: dict[str, dict[str, Json]] = {name: {} for name in scores}
    for a, b in combinations(scores, 2):
        versus[a][b] = scores[a].minus(scores[b])
        versus[b][a] = {key: _negated(value) for key, value in versus[a][b].items()}
    return versus


def _negated(value: float | list[float]) -> float | list[float]:
    """Of a difference or of its interval."""
    if isinstance(value, list):
        return [-value[1], -value[0]]
    return 0 - value  # and never -0.0


def _tables(scorer: Scorer, predictions: np.ndarray, scores: Tensor) -> Json:
    groups, names = scorer.groups, scorer.breakdown.names
    predictions = predictions[groups.scored]
    by_class, by_group = detail(groups, predictions, margins(scores[groups.scored]).numpy())
    filled = scorer.breakdown.groups(predictions == groups.labels)
    empty = {"accuracy": None, "count": 0, "interval": None}
    return {
        "groups": {names[g]: filled.get(names[g], empty) | _at(by_group, g) for g in groups.listed},
        "classes": {name: _at(by_class, y) for y, name in enumerate(groups.task.classes)},
        "confusion": confusion(groups.labels, predictions, groups.shape[0]).tolist(),
    }


def _at(columns: dict[str, np.ndarray], index: int) -> Json:
    return {name: number(values[index]) for name, values in columns.items()}
