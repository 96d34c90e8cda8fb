"""The files that hold a run's results."""

import json
from pathlib import Path

from lightning_clip.analysis.schema import Json
from lightning_clip.config.load import dump_config
from lightning_clip.config.run import Config
from lightning_clip.encoded import Run
from lightning_clip.files import CONFIG_HEADER
from lightning_clip.report.predict.lists import write_lists
from lightning_clip.report.predict.page import render
from lightning_clip.report.predict.predictions import write_predictions

RESULTS = ("metrics.json", "predictions.parquet", "report.html")


def write_config(config: Config, folder: Path) -> None:
    text = f"{CONFIG_HEADER} Pass it to --config to repeat the run.\n{dump_config(config)}"
    (folder / "config.yaml").write_text(text, "utf-8")


def write_results(run: Run, metrics: Json, folder: Path, anonymous: bool = False) -> None:
    """metrics.json, predictions.parquet, report.html, and the lists that name images.

    `anonymous` leaves images, file names, captions and scores out of them.
    """
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "metrics.json").write_text(json.dumps(metrics, indent=1, allow_nan=False) + "\n")
    write_predictions(run, folder / "predictions.parquet", anonymous)
    if not anonymous:
        write_lists(run.data, folder)
    page = render(run, metrics, images=run.config.report.images and not anonymous)
    (folder / "report.html").write_text(page, encoding="utf-8", errors="backslashreplace")
