"""A run's classifiers on its scored images: `calibration`, `decisions` and `gate`."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lightning_clip.embedding.encoded import Run
from lightning_clip.finding.found import Found, with_found
from lightning_clip.methods.parts.rows import blocks
from lightning_clip.metrics.breakdown import Groups
from lightning_clip.metrics.decisions import achieved, calibration, mix_weights
from lightning_clip.metrics.evaluate import evaluate
from lightning_clip.metrics.gate import judge
from lightning_clip.metrics.schema import Json
from lightning_clip.serving.classifier import Classifier
from lightning_clip.serving.decisions import choices, choosing_statement, operating_point
from lightning_clip.serving.operating_points import Abstention, Recall
from lightning_clip.serving.probabilities import Probabilities
from lightning_clip.serving.set_aside import SetAside

SCARCE = 10  # labelled images of a group, below which its probabilities rest on the other groups


def add_figures(
    metrics: Json,
    run: Run,
    classifiers: Mapping[str, Classifier],
    aside: SetAside | None,
    found: Found | None,
) -> None:
    for name, result in metrics["methods"].items():
        result |= {"calibration": None, "decisions": None}
        if classifier := classifiers.get(name):
            result["calibration"] = _calibration(run, classifier, run.scores[name])
            result["decisions"] = _decisions(run, classifier, run.scores[name], aside, found)


def gate_verdict(
    metrics: Json, run: Run, classifiers: Mapping[str, Classifier], found: Found | None
) -> Json | None:
    """The limits apply to what the saved classifiers predict, which is what gets shipped.

    One that abstains is judged as if it never did. Else a worse one would pass by answering less.
    """
    moved = {}
    for name in run.config.gate.methods:
        classifier = classifiers.get(name)
        if classifier and choosing_statement(classifier) and not classifier.part(Abstention):
            answers = _answers(classifier, run.scores[name])
            moved[name] = torch.zeros_like(run.scores[name]).scatter_(1, answers[:, None], 1)
    if moved:
        run = replace(run, scores=run.scores | moved)
        metrics = metrics | with_found(evaluate(run), run, found)
    return judge(run.config.gate, metrics)


def _answers(classifier: Classifier, scores: Tensor) -> Tensor:
    return torch.cat([choices(classifier, scores[rows]) for rows in blocks(*scores.shape)])


def _calibration(run: Run, classifier: Classifier, scores: Tensor) -> Json | None:
    if not (part := classifier.part(Probabilities)):
        return None
    groups, pool = _groups(run, run.rows), _groups(run, run.data.pool_rows(classifier.method))
    names, sizes = pool.names, pool.layout.total(pool.cell_counts)
    named = np.unique(pool.layout.group_of_cell[:, : max(pool.shape[1] - 1, 1)])
    about = {
        "statement": part.statement(),
        "mix": part.mix,
        "class_shares": dict(zip(classifier.classes, part.shares, strict=True)),
        "held_out": part.images,
        "scarce_groups": [names[group] for group in named if sizes[group] < SCARCE],
    }
    if not len(groups.scored):
        return about
    tops = [part(scores[rows]).max(1) for rows in blocks(*scores.shape)]
    sure, best = (np.concatenate(column)[groups.scored] for column in zip(*tops, strict=True))
    weights = mix_weights(groups, part.mix, part.shares, pool)
    return about | calibration(groups, sure.astype(float), best == groups.labels, weights)


def _decisions(
    run: Run, classifier: Classifier, scores: Tensor, aside: SetAside | None, found: Found | None
) -> Json | None:
    """None if the classifier goes by the highest score, which the other figures are about."""
    if not (statement := choosing_statement(classifier)):
        return None
    groups, promise = _groups(run, run.rows), None
    if (point := operating_point(classifier)) and aside:
        is_recall = isinstance(point, Recall)
        promise = {
            "kind": "recall" if is_recall else "max_error",
            "class": classifier.classes[point.label] if isinstance(point, Recall) else None,
            **{key: getattr(point, key) for key in ("target", "confidence", "over", "threshold")},
            "set_aside": {name: len(rows) for name, rows in aside.samples.items()},
        }
        if is_recall:  # a recall is a figure of one class, even where groups are attributes
            groups = _groups(run, run.rows, worst_over="groups")
    answers = _answers(classifier, scores).numpy()
    units = run.data.column("unit", run.rows).numpy()
    scored = units[groups.scored], groups.labels, answers[groups.scored]
    return {
        "statement": statement,
        "promise": promise,
        "classes": achieved(groups.labels, classifier.classes, *scored),
        "groups": achieved(groups.index, groups.names, *scored),
        "found_groups": achieved(found.index[groups.scored], found.names, *scored) if found else {},
    }


def _groups(run: Run, rows: Tensor, **changes: str) -> Groups:
    labels, attributes = (run.data.column(name, rows).numpy() for name in ("label", "attribute"))
    return Groups(labels, attributes, run.data.task.model_copy(update=changes))
