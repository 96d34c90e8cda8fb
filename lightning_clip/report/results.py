"""The files that hold a run's results."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from lightning_clip.config.load import dump_config
from lightning_clip.config.run import Config
from lightning_clip.embedding.embedded import Encoded, Run
from lightning_clip.metrics.schema import Json
from lightning_clip.report.page import render
from lightning_clip.utils.formats import save_csv, save_text, write_parquet
from lightning_clip.utils.ownership import CONFIG_HEADER, Files, in_folder
from lightning_clip.utils.versions import PREDICTIONS_VERSION

SHARED = ("metrics.json", "predictions.parquet", "report.html")  # W&B gets these
BATCH = 32768


def run_files(methods: Iterable[str]) -> Files:
    """All that `predict` may write."""
    files = {"results": [*SHARED, "config.yaml", "left_out.csv", "copies.csv"]}
    for name in methods:
        files |= in_folder(f"classifiers/{name}", "classifier.json", "tensors.safetensors")
    return files


def write_config(config: Config, folder: Path) -> None:
    text = f"{CONFIG_HEADER} Pass it to --config to repeat the run.\n{dump_config(config)}"
    save_text(folder / "config.yaml", text)


def write_results(run: Run, metrics: Json, folder: Path, anonymous: bool = False) -> None:
    """metrics.json, predictions.parquet, report.html, and the lists that name images.

    `anonymous` leaves images, file names, captions and scores out of them.
    """
    save_text(folder / "metrics.json", json.dumps(metrics, indent=1, allow_nan=False) + "\n")
    write_predictions(run, folder / "predictions.parquet", anonymous)
    if not anonymous:
        write_lists(run.data, folder)
    page = render(run, metrics, images=run.config.report.images and not anonymous)
    (folder / "report.html").write_text(page, encoding="utf-8", errors="backslashreplace")


def write_predictions(run: Run, path: Path, anonymous: bool = False) -> None:
    """`anonymous` keeps labels and predictions alone: no keys, captions or scores."""
    rows = run.data.rows([run.config.data.evaluate]).numpy()
    parts = (slice(start, start + BATCH) for start in range(0, max(len(rows), 1), BATCH))
    batches = (_batch(run, rows, part, anonymous) for part in parts)
    write_parquet(path, batches, {"format_version": str(PREDICTIONS_VERSION)})


def _batch(run: Run, evaluated: np.ndarray, part: slice, anonymous: bool) -> pa.Table:
    rows, task, captions = evaluated[part], run.data.task, run.data.captions
    table = run.data.table.iloc[rows]
    columns = {} if anonymous else {"key": pa.array(table["key"].tolist(), pa.string())}
    columns["label"] = _named(table["label"].to_numpy(), task.classes)
    columns["attribute"] = _named(table["attribute"].to_numpy(), task.attributes)
    for name, scores in run.scores.items():
        columns[name] = _named(scores[part].argmax(1).numpy(), task.classes)
    if anonymous:
        return pa.table(columns)
    if captions and any(captions.texts[row] for row in evaluated):
        texts = [captions.texts[row] for row in rows]
        for index in range(len(captions.preambles)):
            column = [text[index] if text else None for text in texts]
            columns[f"caption_{index + 1}" if index else "caption"] = pa.array(column, pa.string())
    for name, scores in run.scores.items():
        by_class = zip(task.classes, scores[part].T.contiguous().numpy(), strict=True)
        columns |= {f"{name}:{label}": pa.array(values) for label, values in by_class}
    return pa.table(columns)


def _named(indices: np.ndarray, names: list[str]) -> pa.Array:
    return pa.array(names, pa.string()).take(pa.array(indices, mask=indices < 0))


def write_lists(data: Encoded, folder: Path) -> None:
    """Each only if it has a row."""
    left_out = [(key, reason) for reason, keys in data.left_out.items() for key in keys]
    if left_out:
        save_csv(folder / "left_out.csv", pd.DataFrame(left_out, columns=["key", "reason"]))
    copies = [(number, *image) for number, images in enumerate(data.copies, 1) for image in images]
    if copies:
        save_csv(folder / "copies.csv", pd.DataFrame(copies, columns=["picture", "key", "split"]))
