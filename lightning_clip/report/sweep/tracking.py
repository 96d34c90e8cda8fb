"""A sweep in W&B: one group of runs."""

from pathlib import Path

from lightning_clip.analysis.sweep import Sweep
from lightning_clip.config.run import Config
from lightning_clip.report.sweep.table import as_json, as_text, summaries, sweep_table
from lightning_clip.report.tracking import track


def log_sweep(sweep: Sweep, config: Config, folder: Path) -> None:
    """A W&B run takes far longer than a combination, so only the best get one of their own."""
    group = f"{config.wandb.name or config.output_dir.name}-sweep"
    with track(config, name=group, group=group, job="sweep") as tracker:
        tracker.summary(_flat(sweep, sweep.ranking[0]))
        tracker.table("sweep", sweep_table(sweep))
        tracker.plot("curves", folder / "curves.png")
        tracker.files("sweep", [folder / "sweep.json", folder / "sweep.parquet"])
    for index in sweep.ranking[: config.sweep.tracked_runs]:
        settings = sweep.settings[index]
        name = " ".join(f"{name}={as_text(settings[name])}" for name in sweep.swept)
        values = {"settings": {sweep.method: as_json(settings)}}
        with track(config, name=name, group=group, values=values, job="sweep-point") as tracker:
            tracker.summary(_flat(sweep, index))


def _flat(sweep: Sweep, index: int) -> dict[str, float | None]:
    return {
        f"{split}/{name}": value
        for split, figures in summaries(sweep, index).items()
        for name, value in figures.items()
    }
