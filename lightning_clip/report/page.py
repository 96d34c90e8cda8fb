"""report.html: one file, with no script and nothing to fetch."""

from functools import cache
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from jinja2 import Template

from lightning_clip.embedding.encoded import Encoded, Run
from lightning_clip.metrics.schema import Json, labels_used
from lightning_clip.report import gallery, wording
from lightning_clip.report.formatting import counted, percent, points, templates
from lightning_clip.report.gallery import Examples

TABLE_CELLS = 4000
"""The most cells in the table of groups."""
CONFUSIONS = 10
MAX_TEXT = 300  # characters


def render(run: Run, metrics: Json, images: bool) -> str:
    return _template().render(
        metrics=metrics,
        methods=metrics["methods"],
        baseline=metrics["baseline"],
        model=run.config.model,
        title=run.config.output_dir.name,
        wording=wording,
        answer=_answer(metrics) if metrics["samples"]["scored"] else None,
        gallery=_gallery(run, metrics) if images else None,
        confusions=_confusions,
        max_rows=TABLE_CELLS // max(len(metrics["methods"]), 8),
    )


@cache  # compiling takes longer than rendering, and W&B gets a page of its own
def _template() -> Template:
    folder = Path(__file__).parent / "templates"
    environment = templates(folder, trim_blocks=True, lstrip_blocks=True, finalize=_shortened)
    environment.filters |= {
        "percent": percent,
        "points": points,
        "counted": counted,
        "thousands": "{:,}".format,
        "basename": lambda path: PurePath(path).name,
    }
    return environment.get_template("report.html")


def _shortened(value: Any) -> Any:
    """No name or caption, however long, can swell the page. Markup is not exactly `str`."""
    return value[:MAX_TEXT] + "…" if type(value) is str and len(value) > MAX_TEXT else value


def _answer(metrics: Json) -> Json:
    """The method with the highest worst group, and the others that a reader should weigh."""
    methods, baseline = metrics["methods"], metrics["baseline"]
    others = wording.challengers(metrics)
    if not others:
        return {"best": None}
    versus = methods[others[0]]["versus"]
    free = [
        name
        for name in others
        if labels_used(methods[name]) == "none"
        and methods[name]["worst_group"] > methods[baseline]["worst_group"]
    ]
    return {
        "best": others[0],
        "gain": versus[baseline],
        "is_clear": versus[baseline]["worst_group_interval"][0] > 0,
        "level_with": [n for n in others[1:] if versus[n]["worst_group_interval"][0] <= 0],
        "best_free": free[0] if free and free[0] != others[0] else None,
    }


def _confusions(matrix: list[list[int]]) -> list[tuple[int, int, int]]:
    """The commonest errors: true class, predicted class and count."""
    errors = np.array(matrix)
    np.fill_diagonal(errors, 0)
    labels, predicted = np.nonzero(errors)
    counts = errors[labels, predicted]
    order = np.argsort(-counts, kind="stable")[:CONFUSIONS]
    return [(int(labels[i]), int(predicted[i]), int(counts[i])) for i in order]


def _gallery(run: Run, metrics: Json) -> Json:
    examples, scored = Examples(run, metrics), metrics["samples"]["scored"]
    strips = examples.mistakes() if scored else examples.confident()
    changes = examples.changes() if scored else {}
    every = [*strips, *(strip for pair in changes.values() for strip in pair)]
    found = gallery.thumbnails(run.data.picture, every)
    return {
        "strips": strips,
        "changes": changes,
        "image": lambda row: found.get((row, gallery.SIDE)),
        "reference": lambda row: found.get((row, gallery.REFERENCE_SIDE)),
        "about": lambda row: _about(run.data, row),
        "is_whole": all((e.row, gallery.SIDE) in found for s in every for e in s.examples),
    }


def _about(data: Encoded, row: int) -> Json:
    label, attribute = data.table["label"].iat[row], data.table["attribute"].iat[row]
    names = [data.task.classes[label]] if label >= 0 else []
    names += [data.task.attributes[attribute]] if attribute >= 0 else []
    captions = data.captions.texts[row] if data.captions else None
    return {
        "key": data.table["key"].iat[row],
        "group": "/".join(names),
        "label": names[0] if label >= 0 else None,
        "caption": captions[0] if captions else None,
    }
