"""report.html: one file, with no script and nothing to fetch."""

from datetime import date
from pathlib import PurePath

import numpy as np

from lightning_clip.config.section import SPLITS
from lightning_clip.data.dataset import has_patients
from lightning_clip.data.locations import last_part
from lightning_clip.embedding.encoded import Encoded, Run
from lightning_clip.finding.found import Found
from lightning_clip.metrics.schema import Json
from lightning_clip.report import decisions, gallery, gaps, gate, wording
from lightning_clip.report import found as found_groups
from lightning_clip.report.gallery import Examples
from lightning_clip.report.headline import Headline
from lightning_clip.report.templating import stylesheet, template

TABLE_CELLS = 4000
"""The most cells in the table of groups."""
CONFUSIONS = 10
PROMPTED_CLASSES, PROMPTS = 6, 3  # shown in the account of the run


def render(run: Run, metrics: Json, images: bool, found: Found | None = None) -> str:
    is_scored, order = metrics["samples"]["scored"] > 0, wording.subject_first(metrics)
    pictured = found if images else None
    return template("report.html").render(
        metrics=metrics,
        methods=metrics["methods"],
        baseline=wording.subject(metrics),
        order=wording.in_order(metrics),
        known=wording.known(metrics),
        title=run.config.output_dir.name,
        style=stylesheet(),
        source=_source(run),
        answer=Headline.of(metrics) if is_scored else None,
        here=PurePath(),
        found=found_groups.section(metrics, order, run.data, pictured) if is_scored else "",
        gaps=gaps.section(metrics) if is_scored else None,
        decisions=decisions,
        gate=gate.verdict(metrics),
        gallery=gallery_of(run, metrics, found) if images else None,
        confusions=_confusions,
        max_rows=TABLE_CELLS // max(len(metrics["methods"]), 8),
    )


def _source(run: Run) -> Json:
    """What was measured, and when. A page is passed on, so paths and URLs keep their last part."""
    config, task, sizes = run.config, run.data.task, run.data.table["split"].value_counts()
    model, data = last_part(config.model.name), config.data
    tag = "" if ":" in config.model.name else f" ({last_part(config.model.pretrained)})"
    prompts = zip(task.classes[:PROMPTED_CLASSES], task.class_texts(), strict=False)
    return {
        "data": last_part(data.source or ""),
        "table": last_part(data.metadata) if data.metadata else None,
        "splits": {split: sizes[split] for split in SPLITS if split in sizes},
        "unit": data.unit or ("patient" if has_patients(run.data.table) else None),
        "sample": data.max_per_group,
        "model": model + tag,
        "embeddings": data.embeddings and data.embeddings.name,
        "prompts": {name: (texts[:PROMPTS], len(texts[PROMPTS:])) for name, texts in prompts},
        "seed": config.seed,
        "date": date.today().isoformat(),
    }


def _confusions(matrix: list[list[int]]) -> list[tuple[int, int, int]]:
    """The commonest errors: true class, predicted class and count."""
    errors = np.array(matrix)
    np.fill_diagonal(errors, 0)
    labels, predicted = np.nonzero(errors)
    counts = errors[labels, predicted]
    order = np.argsort(-counts, kind="stable")[:CONFUSIONS]
    return [(int(labels[i]), int(predicted[i]), int(counts[i])) for i in order]


def gallery_of(run: Run, metrics: Json, found: Found | None, only: int | None = None) -> Json:
    """What gallery.html shows; with `only`, just the mistakes in that many groups."""
    examples, scored = Examples(run, metrics, found), metrics["samples"]["scored"]
    strips = examples.mistakes()[:only] if scored else examples.confident()
    changes = examples.changes() if scored and not only else {}
    every = [*strips, *(strip for pair in changes.values() for strip in pair)]
    uris = gallery.thumbnails(run.data.picture, [strip.thumbnails() for strip in every])
    return {
        "strips": strips,
        "changes": changes,
        "image": lambda row: uris.get((row, gallery.SIDE)),
        "reference": lambda row: uris.get((row, gallery.REFERENCE_SIDE)),
        "about": lambda row: _about(run.data, row),
        "is_whole": all((e.row, gallery.SIDE) in uris for s in every for e in s.examples),
    }


def _about(data: Encoded, row: int) -> Json:
    label, attribute = data.table["label"].iat[row], data.table["attribute"].iat[row]
    names = [data.task.classes[label]] if label >= 0 else []
    names += [data.task.attributes[attribute]] if attribute >= 0 else []
    captions = data.captions.texts[row] if data.captions else None
    return {
        "key": data.shown_key(row),
        "group": "/".join(names),
        "label": names[0] if label >= 0 else None,
        "caption": captions[0] if captions else None,
    }
