"""The files of `sweep`."""

from pathlib import Path

import pandas as pd

from lightning_clip.analysis.sweep import Sweep
from lightning_clip.report.canvas import save_figure
from lightning_clip.report.formats import save_json, save_parquet
from lightning_clip.report.sweep.curves import curve, draw_curves
from lightning_clip.report.sweep.table import as_json, summaries, sweep_table


def write_sweep(sweep: Sweep, folder: Path) -> None:
    groups = [table.add_prefix(f"{split}_group/") for split, table in sweep.groups.items()]
    save_parquet(folder / "sweep.parquet", pd.concat([sweep_table(sweep), *groups], axis=1))
    best = sweep.ranking[0]
    numbers = {
        "method": sweep.method,
        "combinations": len(sweep.settings),
        "chosen_on": sweep.chosen_on,
        "images": sweep.sizes,
        "folds": sweep.folds if sweep.results["held_out"].any() else None,
        "chosen": {"settings": as_json(sweep.settings[best])} | summaries(sweep, best),
        "curves": {name: curve(sweep, name) for name in sweep.swept},
    }
    save_json(folder / "sweep.json", numbers)
    save_figure(draw_curves, numbers, folder / "curves")
