"""sweep: a grid over one method's settings, as files, curves, a table and runs in W&B."""

import json
import shlex
from math import ceil
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lightning_clip import pipeline
from lightning_clip.config.run import Config
from lightning_clip.methods.lineup import refuse_leaks
from lightning_clip.methods.registry import method_class
from lightning_clip.metrics.schema import SUMMARY, number
from lightning_clip.report import tracking
from lightning_clip.report.canvas import BLUE, GREY, RED, Numbers, new_figure, save_figure, short
from lightning_clip.report.folder import check_output, saving
from lightning_clip.report.formatting import Screen, counted, percent
from lightning_clip.report.wording import headings_for
from lightning_clip.studies.sweep.grid import Sweep, grid_points, sweep
from lightning_clip.utils.ownership import in_folder
from lightning_clip.utils.save import save_json, save_parquet

FILES = in_folder("sweep", "sweep.json", "sweep.parquet", "curves.pdf", "curves.png")
SHOWN = ("worst_group", "mean")  # in the terminal and in the curves
MAX_TICKS = 8
MAX_LINES = 12


def run(config: Config) -> None:
    options = config.sweep
    points = grid_points(options, config.settings.get(options.method, {}))
    methods = [method_class(options.method)(**settings) for settings in points]
    refuse_leaks(methods, "test")  # val is held out in folds, so a pool may hold it
    check_output(config, FILES)
    tracking.check(config)
    test = config.data.evaluate == "test"
    data = pipeline.encode(config, methods, ["val", "test"] if test else ["val"])
    if data is None:
        return
    result = sweep(data, options.method, methods, list(options.grid), options.folds, test)
    with saving(config, FILES, data) as (config, staged):
        write_sweep(result, staged / "sweep")
    folder = config.output_dir / "sweep"
    log_sweep(result, config, folder)
    print_sweep(result, folder)


def as_json(settings: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(settings, default=str))


def as_text(value: Any) -> str:
    if isinstance(value, tuple | list):
        return "+".join(map(as_text, value))
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def sweep_table(sweep: Sweep) -> pd.DataFrame:
    """A setting's column is numeric if all its values are, and text otherwise."""
    columns = {}
    for name in sweep.settings[0]:
        values = [settings[name] for settings in sweep.settings]
        numeric = all(isinstance(value, int | float) for value in values)
        column = f"settings.{name}" if name in ("rank", *sweep.results) else name
        columns[column] = values if numeric else [as_text(value) for value in values]
    rank = pd.Series(range(1, len(sweep.settings) + 1), index=sweep.ranking, name="rank")
    return pd.concat([pd.DataFrame(columns), rank, sweep.results], axis=1)


def summaries(sweep: Sweep, index: int) -> dict[str, dict[str, float | None]]:
    return {
        split: {name: number(sweep.results.at[index, f"{split}_{name}"]) for name in SUMMARY}
        for split in sweep.sizes
    }


def write_sweep(sweep: Sweep, folder: Path) -> None:
    groups = [table.add_prefix(f"{split}_group/") for split, table in sweep.groups.items()]
    save_parquet(folder / "sweep.parquet", pd.concat([sweep_table(sweep), *groups], axis=1))
    best = sweep.ranking[0]
    numbers = {
        "method": sweep.method,
        "combinations": len(sweep.settings),
        "chosen_on": sweep.chosen_on,
        "images": sweep.sizes,
        "worst_of": sweep.nouns,
        "folds": sweep.folds if sweep.results["held_out"].any() else None,
        "chosen": {"settings": as_json(sweep.settings[best])} | summaries(sweep, best),
        "curves": {name: curve(sweep, name) for name in sweep.swept},
    }
    save_json(folder / "sweep.json", numbers)
    save_figure(draw_curves, numbers, folder / "curves")


def curve(sweep: Sweep, name: str) -> list[Numbers]:
    """The combinations that differ from the chosen one in this setting alone."""
    best = sweep.settings[sweep.ranking[0]]
    line = [i for i, settings in enumerate(sweep.settings) if settings | {name: best[name]} == best]
    if all(isinstance(sweep.settings[index][name], int | float) for index in line):
        line.sort(key=lambda index: sweep.settings[index][name])
    return [
        {"value": as_json(sweep.settings[index])[name], "chosen": sweep.settings[index] == best}
        | summaries(sweep, index)
        for index in line
    ]


def draw_curves(numbers: Numbers) -> Figure:
    curves = numbers["curves"]
    columns = min(len(curves), 3)
    rows = ceil(len(curves) / columns)
    figure = new_figure(0.6 + 1.8 * rows, width=(3.6, 5, 6.5)[columns - 1])
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False)
    for axes, (name, points) in zip(grid.flat, curves.items(), strict=False):
        _panel(axes, name, points, numbers["worst_of"])
    for axes in grid.flat[len(curves) :]:
        axes.remove()
    for axes in grid[:, 0]:
        axes.set_ylabel("Accuracy (%)")
    keys, per_row = grid[0, 0].get_legend_handles_labels(), 3 if columns < 3 else 5
    figure.legend(*keys, loc="outside upper center", ncols=per_row, fontsize=7, columnspacing=1)
    if len(curves) > 1:
        figure.supxlabel("In each panel the other settings keep their chosen values.", size=8)
    return figure


def _panel(axes: Axes, name: str, points: list[Numbers], nouns: dict[str, str]) -> None:
    """Values are spaced evenly, as grids tend to be geometric and to hold 0."""
    numeric = all(isinstance(point["value"], int | float) for point in points)
    for order, (split, colour) in enumerate(zip(nouns, (BLUE, RED), strict=False)):
        shift = 0 if numeric else 0.16 * order - 0.08  # unjoined points stand side by side
        places = [place + shift for place in range(len(points))]
        for summary, dashes, face in zip(SHOWN, ("-", ":"), (colour, "white"), strict=True):
            accuracy = [100 * point[split][summary] for point in points]
            label = f"{split} {summary.replace('_group', f' {nouns[split]}')}"
            line = dashes if numeric else ""
            axes.plot(places, accuracy, f"o{line}", ms=3.5, lw=1.1, c=colour, mfc=face, label=label)
    chosen = next(place for place, point in enumerate(points) if point["chosen"])
    axes.axvspan(chosen - 0.3, chosen + 0.3, color=GREY, alpha=0.3, lw=0, label="chosen")
    ticks = range(0, len(points), ceil(len(points) / MAX_TICKS))
    axes.set_xticks(ticks, [short(as_text(points[place]["value"]), 12) for place in ticks])
    axes.set(xlabel=name.rstrip("_"), xlim=(-0.5, len(points) - 0.5))
    axes.grid(axis="y")


def print_sweep(sweep: Sweep, folder: Path) -> None:
    screen, choice = Screen(), sweep.chosen_on
    _table(screen, sweep)
    screen.say()
    reported = ", and test is only reported" if "test" in sweep.sizes else ""
    images = f"{sweep.sizes[choice]:,} {choice} images"
    screen.say(f"Chosen by the worst {sweep.nouns[choice]} of {images}{reported}.")
    if sweep.results["held_out"].any():
        screen.say(
            f"Where pool holds {choice}, its figures come from {sweep.folds} held-out folds."
        )
    screen.say(f"To use it: {_flags(sweep)}", wrap=False)
    screen.say(f"Results: {folder}", wrap=False)


def _table(screen: Screen, sweep: Sweep) -> None:
    """A small grid in its own order; of a large one, the best."""
    ranking = sweep.ranking
    shown = range(len(ranking)) if len(ranking) <= MAX_LINES else ranking[:MAX_LINES]
    scope = "" if len(shown) == len(ranking) else f"the best {len(shown)} of "
    screen.say(
        f"Accuracy (%) of {sweep.method} with {scope}{counted(len(ranking), 'setting')}", "bold"
    )
    figures = [(split, name) for split in sweep.sizes for name in SHOWN]
    header = [["", ""], *(["", name] for name in sweep.swept)]
    header += [[split, name.removesuffix("_group")] for split, name in figures]
    rows = [
        [">" if index == ranking[0] else ""]
        + [as_text(sweep.settings[index][name]) for name in sweep.swept]
        + [percent(sweep.results.at[index, f"{split}_{name}"]) for split, name in figures]
        for index in shown
    ]
    screen.table(header, rows)


def _flags(sweep: Sweep) -> str:
    """The command line options that give the chosen settings to `predict`."""
    chosen, words = as_json(sweep.settings[sweep.ranking[0]]), []
    for name in sweep.swept:
        value = chosen[name]
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        words += [f"--settings.{sweep.method}.{name}", text]
    return shlex.join(words)


def log_sweep(sweep: Sweep, config: Config, folder: Path) -> None:
    """A W&B run takes far longer than a combination, so only the best get one of their own."""
    group = f"{config.wandb.name or config.output_dir.name}-sweep"
    headings = {
        f"{split}_{key}": f"{split}_{heading}"
        for split, noun in sweep.nouns.items()
        for key, heading in headings_for(noun).items()
    }
    whole = tracking.Entry(
        "sweep",
        name=group,
        group=group,
        figures=_flat(sweep, sweep.ranking[0]),
        tables={"sweep": sweep_table(sweep).rename(columns=headings)},
        plots={"curves": folder / "curves.png"},
        artifacts={"sweep": [folder / "sweep.json", folder / "sweep.parquet"]},
    )
    best = [
        tracking.Entry(
            "sweep-point",
            name=" ".join(f"{name}={as_text(sweep.settings[index][name])}" for name in sweep.swept),
            group=group,
            settings={sweep.method: as_json(sweep.settings[index])},
            figures=_flat(sweep, index),
        )
        for index in sweep.ranking[: config.sweep.tracked_runs]
    ]
    tracking.send(config, whole, *best)


def _flat(sweep: Sweep, index: int) -> dict[str, float | None]:
    return {
        f"{split}/{name}": value
        for split, figures in summaries(sweep, index).items()
        for name, value in figures.items()
    }
