"""The files of `coverage`."""

from pathlib import Path

import pandas as pd

from lightning_clip.analysis.coverage.measures import Measure
from lightning_clip.report.canvas import Numbers, save_figure
from lightning_clip.report.coverage.chart import draw_chart
from lightning_clip.report.formats import save_csv, save_json


def write_coverage(
    table: pd.DataFrame, measures: list[Measure], rare: list[Numbers], folder: Path
) -> None:
    numbers = {
        "measures": {measure.name: measure.source for measure in measures},
        "rare_classes": rare,
        "terms": table.astype(object).where(table.notna(), None).to_dict("records"),
    }
    save_json(folder / "coverage.json", numbers)
    save_csv(folder / "coverage.csv", table)
    save_figure(draw_chart, numbers, folder / "coverage")
