"""The tables to fill in, each with a page that shows its images.

Someone may be at work on one at any time, so none is ever replaced, moved or deleted. A table with
other rows gets the next number.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pandas as pd
from torch import Tensor

from lightning_clip.data.more_labels import as_key_cell, has_answers, label_files
from lightning_clip.embedding.encoded import Run
from lightning_clip.finding.labelling import to_check, to_label
from lightning_clip.metrics.schema import Json
from lightning_clip.report.formatting import templates
from lightning_clip.report.gallery import data_uri
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import some
from lightning_clip.utils.ownership import LABELLING
from lightning_clip.utils.save import csv_text, save_text

SIDE = 256  # pixels, at most
NUMBERED = re.compile(r"([0-9]+)-to_(label|check)\b")


def write_tables(run: Run) -> Json:
    """Into the output folder, which must be locked. Returns `labelling` of metrics.json."""
    steps: dict[str, Callable[[Run], Json | None]] = {"suggested": _suggested, "suspect": _suspect}
    written = {}
    for name, step in steps.items():
        try:
            if entry := step(run):
                written[name] = entry
        except Exception as error:  # they are extras, which must not cost the run its results
            log.warning("The table of %s labels could not be written: %s", name, error)
    with suppress(Exception):  # as it is only a reminder
        _name_unused(run)
    return written


def _suggested(run: Run) -> Json | None:
    """Without a guess at the class, which would sway whoever fills it in."""
    rows = to_label(run)
    return _write(run, "to_label", rows, {}) if len(rows) else None


def _suspect(run: Run) -> Json | None:
    if (suspects := to_check(run)) is None:
        return None
    classes = run.data.task.classes
    columns = {
        "given": [classes[at] for at in run.data.column("label", suspects.rows).tolist()],
        "likelier": [classes[at] for at in suspects.classes.tolist()],
        "estimated_doubt": [round(doubt, 2) for doubt in suspects.doubts.tolist()],
    }
    return _write(run, "to_check", suspects.rows, columns) | {"total": suspects.total}


def _write(run: Run, kind: str, rows: Tensor, columns: dict[str, list]) -> Json:
    keys = run.data.table["key"].iloc[rows.numpy()].map(as_key_cell).tolist()
    table = pd.DataFrame({"number": range(1, len(rows) + 1), "key": keys, "label": "", **columns})
    text = "\ufeff" + csv_text(table)  # without the mark, Excel misreads UTF-8
    path = _place(run.config.output_dir / LABELLING, kind, text)
    if not path.exists():
        save_text(path, text)
    entry = {"file": f"{LABELLING}/{path.name}", "count": len(rows)}
    if run.shows_images:
        if not (page := path.with_suffix(".html")).exists():
            save_text(page, _page(run, path, table, rows))
        entry["page"] = f"{LABELLING}/{page.name}"
    return entry


def _place(folder: Path, kind: str, text: str) -> Path:
    """The file that holds this very text, or else a number after all the others."""
    for path in folder.glob(f"*-{kind}.csv"):
        if path.is_file() and path.read_bytes() == text.encode():
            return path
    numbers = [int(found[1]) for path in folder.glob("*") if (found := NUMBERED.match(path.name))]
    return folder / f"{max(numbers, default=0) + 1}-{kind}.csv"


def _page(run: Run, path: Path, table: pd.DataFrame, rows: Tensor) -> str:
    def picture(row: int) -> str | None:
        with suppress(OSError, ValueError):  # gone since it was encoded
            return data_uri(run.data.picture(row), SIDE)
        return None

    files = run.data.table.iloc[rows.numpy()].get("_path", [None] * len(rows))
    links = [Path(file).absolute().as_uri() if isinstance(file, str) else None for file in files]
    images = table.assign(picture=list(map(picture, rows.tolist())), link=links).fillna("")
    environment = templates(Path(__file__).parent / "templates", trim_blocks=True)
    return environment.get_template("labelling.html").render(
        name=path.name,
        folder=path.parent,
        classes=run.data.task.classes,
        images=images.to_dict("records"),
        is_check="given" in table,
    )


def _name_unused(run: Run) -> None:
    folder, data = run.config.output_dir / LABELLING, run.config.data
    unread = set(label_files([folder])) - set(label_files(data.more_labels))
    if filled := sorted(path.name for path in unread if has_answers(path, data)):
        log.warning(
            f"This run did not use the labels in {some(filled)}. To use them, add {folder} to "
            "data.more_labels."
        )
