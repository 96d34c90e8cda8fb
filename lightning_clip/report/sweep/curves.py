"""Accuracy against each setting, with the others at their chosen values."""

from math import ceil

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lightning_clip.analysis.sweep import Sweep
from lightning_clip.report.canvas import BLUE, GREY, RED, Numbers, new_figure, short
from lightning_clip.report.sweep.table import SHOWN, as_json, as_text, summaries

MAX_TICKS = 8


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
        shift = 0 if numeric else 0.16 * order - 0.08  # unjoined points stand side by side
        places = [place + shift for place in range(len(points))]
        for summary, dashes, face in zip(SHOWN, ("-", ":"), (colour, "white"), strict=True):
            accuracy = [100 * point[split][summary] for point in points]
            label, line = f"{split} {summary.replace('_', ' ')}", dashes if numeric else ""
            axes.plot(places, accuracy, f"o{line}", ms=3.5, lw=1.1, c=colour, mfc=face, label=label)
    chosen = next(place for place, point in enumerate(points) if point["chosen"])
    axes.axvspan(chosen - 0.3, chosen + 0.3, color=GREY, alpha=0.3, lw=0, label="chosen")
    ticks = range(0, len(points), ceil(len(points) / MAX_TICKS))
    axes.set_xticks(ticks, [short(as_text(points[place]["value"]), 12) for place in ticks])
    axes.set(xlabel=name.rstrip("_"), xlim=(-0.5, len(points) - 0.5))
    axes.grid(axis="y")
