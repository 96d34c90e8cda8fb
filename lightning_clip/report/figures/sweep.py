"""The table, the curves and the files of `sweep`."""

import json
import shlex
from math import ceil
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lightning_clip.analysis.schema import number
from lightning_clip.analysis.sweep import Sweep
from lightning_clip.config.run import Config
from lightning_clip.files import replacing
from lightning_clip.metrics import SUMMARY
from lightning_clip.report.figures.canvas import (
    BLUE,
    GREY,
    RED,
    Numbers,
    new_figure,
    save_figure,
    short,
)
from lightning_clip.report.figures.formats import FORMAT_VERSION, save_json
from lightning_clip.report.terminal import Screen
from lightning_clip.report.tracking import track
from lightning_clip.report.wording import counted, percent

MAX_LINES = 12
MAX_TICKS = 8
CURVES = ("worst_group", "mean")


def write_sweep(sweep: Sweep, folder: Path) -> None:
    groups = [table.add_prefix(f"{split}_group/") for split, table in sweep.groups.items()]
    table = pa.Table.from_pandas(pd.concat([_table(sweep), *groups], axis=1), preserve_index=False)
    with replacing(folder / "sweep.parquet") as path:
        pq.write_table(table.replace_schema_metadata({"format_version": str(FORMAT_VERSION)}), path)
    best = sweep.ranking[0]
    numbers = {
        "method": sweep.method,
        "combinations": len(sweep.settings),
        "chosen_on": sweep.chosen_on,
        "images": sweep.sizes,
        "folds": sweep.folds if sweep.results["held_out"].any() else None,
        "chosen": {"settings": _plain(sweep.settings[best])} | _summaries(sweep, best),
        "curves": {name: _curve(sweep, name) for name in sweep.swept},
    }
    save_json(folder / "sweep.json", numbers)
    save_figure(_curves, numbers, folder / "curves")


def print_sweep(sweep: Sweep, folder: Path) -> None:
    screen, ranking, choice = Screen(), sweep.ranking, sweep.chosen_on
    shown = range(len(ranking)) if len(ranking) <= MAX_LINES else ranking[:MAX_LINES]
    scope = "" if len(shown) == len(ranking) else f"the best {len(shown)} of "
    screen.say(
        f"Accuracy (%) of {sweep.method} with {scope}{counted(len(ranking), 'setting')}", "bold"
    )
    figures = [(split, name) for split in sweep.sizes for name in CURVES]
    header = [["", ""], *(["", name] for name in sweep.swept)]
    header += [[split, name.removesuffix("_group")] for split, name in figures]
    rows = [
        [">" if index == ranking[0] else ""]
        + [_label(sweep.settings[index][name]) for name in sweep.swept]
        + [percent(sweep.results.at[index, f"{split}_{name}"]) for split, name in figures]
        for index in shown
    ]
    screen.table(header, rows)
    screen.say()
    reported = ", and test is only reported" if "test" in sweep.sizes else ""
    screen.say(f"Chosen by the worst group of {sweep.sizes[choice]:,} {choice} images{reported}.")
    if sweep.results["held_out"].any():
        screen.say(
            f"Where pool holds {choice}, its figures come from {sweep.folds} held-out folds."
        )
    chosen = _plain({name: sweep.settings[ranking[0]][name] for name in sweep.swept})
    flags = [
        part
        for name, value in chosen.items()
        for part in (f"--settings.{sweep.method}.{name}", json.dumps(value).strip('"'))
    ]
    screen.say(f"To use it: {shlex.join(flags)}", wrap=False)
    screen.say(f"Results: {folder}", wrap=False)


def track_sweep(sweep: Sweep, config: Config, folder: Path) -> None:
    """A W&B run takes far longer than a combination, so only the best get one of their own."""
    group = f"{config.wandb.name or config.output_dir.name}-sweep"
    with track(config, name=group, group=group, job="sweep") as tracker:
        tracker.summary(_flat(sweep, sweep.ranking[0]))
        tracker.table("sweep", _table(sweep))
        tracker.plot("curves", folder / "curves.png")
        tracker.files("sweep", [folder / "sweep.json", folder / "sweep.parquet"])
    for index in sweep.ranking[: config.sweep.tracked_runs]:
        settings = sweep.settings[index]
        name = " ".join(f"{name}={_label(settings[name])}" for name in sweep.swept)
        values = {"settings": {sweep.method: _plain(settings)}}
        with track(config, name=name, group=group, values=values, job="sweep-point") as tracker:
            tracker.summary(_flat(sweep, index))


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    """As JSON values."""
    return json.loads(json.dumps(settings, default=str))


def _label(value: Any) -> str:
    if isinstance(value, tuple | list):
        return "+".join(map(_label, value))
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def _table(sweep: Sweep) -> pd.DataFrame:
    """A setting's column is numeric if all its values are, and text otherwise."""
    columns = {}
    for name in sweep.settings[0]:
        values = [settings[name] for settings in sweep.settings]
        numeric = all(isinstance(value, int | float) for value in values)
        column = f"settings.{name}" if name in ("rank", *sweep.results) else name
        columns[column] = values if numeric else [_label(value) for value in values]
    rank = pd.Series(range(1, len(sweep.settings) + 1), index=sweep.ranking, name="rank")
    return pd.concat([pd.DataFrame(columns), rank, sweep.results], axis=1)


def _summaries(sweep: Sweep, index: int) -> dict[str, dict[str, float | None]]:
    return {
        split: {name: number(sweep.results.at[index, f"{split}_{name}"]) for name in SUMMARY}
        for split in sweep.sizes
    }


def _flat(sweep: Sweep, index: int) -> dict[str, float | None]:
    summaries = _summaries(sweep, index).items()
    return {f"{split}/{name}": value for split, found in summaries for name, value in found.items()}


def _curve(sweep: Sweep, name: str) -> list[Numbers]:
    """The combinations that differ from the chosen one in this setting alone."""
    best = sweep.settings[sweep.ranking[0]]
    line = [i for i, settings in enumerate(sweep.settings) if settings | {name: best[name]} == best]
    if all(isinstance(sweep.settings[index][name], int | float) for index in line):
        line.sort(key=lambda index: sweep.settings[index][name])
    return [
        {"value": _plain(sweep.settings[index])[name], "chosen": sweep.settings[index] == best}
        | _summaries(sweep, index)
        for index in line
    ]


def _curves(numbers: Numbers) -> Figure:
    curves = numbers["curves"]
    columns = min(len(curves), 3)
    rows = ceil(len(curves) / columns)
    figure = new_figure(0.6 + 1.8 * rows, width=(3.6, 5, 6.5)[columns - 1])
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False)
    for axes, (name, points) in zip(grid.flat, curves.items(), strict=False):
        _panel(axes, name, points, list(numbers["images"]))
    for axes in grid.flat[len(curves) :]:
        axes.remove()
    for axes in grid[:, 0]:
        axes.set_ylabel("Accuracy (%)")
    keys = grid[0, 0].get_legend_handles_labels()
    figure.legend(
        *keys,
        loc="outside upper center",
        ncols=3 if columns < 3 else 5,
        fontsize=7,
        columnspacing=1,
    )
    if len(curves) > 1:
        figure.supxlabel("In each panel the other settings keep their chosen values.", size=8)
    return figure


def _panel(axes: Axes, name: str, points: list[Numbers], splits: list[str]) -> None:
    """Values are spaced evenly, as grids tend to be geometric and to hold 0."""
    numeric = all(isinstance(point["value"], int | float) for point in points)
    for order, (split, colour) in enumerate(zip(splits, (BLUE, RED), strict=False)):
        places = [place + (0 if numeric else 0.16 * order - 0.08) for place in range(len(points))]
        for summary, dashes, face in zip(CURVES, ("-", ":"), (colour, "white"), strict=True):
            accuracy = [100 * point[split][summary] for point in points]
            look: dict[str, Any] = {
                "ls": dashes if numeric else "",
                "color": colour,
                "mfc": face,
                "lw": 1.1,
            }
            axes.plot(
                places,
                accuracy,
                marker="o",
                ms=3.5,
                label=f"{split} {summary.replace('_', ' ')}",
                **look,
            )
    chosen = next(place for place, point in enumerate(points) if point["chosen"])
    axes.axvspan(chosen - 0.3, chosen + 0.3, color=GREY, alpha=0.3, lw=0, label="chosen")
    ticks = range(0, len(points), ceil(len(points) / MAX_TICKS))
    axes.set_xticks(ticks, [short(_label(points[place]["value"]), 12) for place in ticks])
    axes.set(xlabel=name.rstrip("_"), xlim=(-0.5, len(points) - 0.5))
    axes.grid(axis="y")
