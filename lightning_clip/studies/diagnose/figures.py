"""A figure for each finding of `diagnose`. Their numbers list the worst group first."""

from math import ceil

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator

from lightning_clip.report.canvas import (
    BLUE,
    COLOURS,
    GREY,
    INK,
    RED,
    WIDTH,
    Numbers,
    new_figure,
    short,
)

MAX_CLASSES = 6
WORDS_SHOWN = 10
MAX_ROWS = 16
MAX_MATRIX_ROWS = 8
PROMPT_MARKERS = {"class": "*", "attribute": "s", "group": "^"}


def words(numbers: Numbers) -> Figure:
    together = [numbers["together"]] if numbers["together"] else []
    classes = [*together, *numbers["classes"]][:MAX_CLASSES]
    columns = min(len(classes), 2)
    rows = ceil(len(classes) / columns)
    figure = new_figure(0.5 + 2.1 * rows, width=5 if columns == 1 else WIDTH)
    for place, entry in enumerate(classes, start=1):
        axes = figure.add_subplot(rows, columns, place)
        best = entry["words"][:WORDS_SHOWN]
        colours = [RED if word["clear"] and word["fits"] else GREY for word in best]
        bars = axes.barh(range(len(best)), [word["gap"] for word in best], 0.7, color=colours)
        axes.bar_label(bars, [f"{word['auc']:.2f}" for word in best], padding=2, size=7, color=INK)
        axes.set_yticks(range(len(best)), [short(word["word"], 22) for word in best])
        axes.set_ylim(WORDS_SHOWN - 0.4, -0.6)
        axes.margins(x=0.16)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.tick_params(axis="y", length=0)
        counts = f"{entry['errors']:,} {numbers['compared']} in {entry['count']:,}"
        axes.set_title(f"{short(entry['class'], 34)}\n{counts}", size=8)
    shown, total = len(classes) - len(together), len(numbers["classes"])
    scope = f" {shown} of {total:,} classes." if total > shown else ""
    legend = f"Mean cosine to the word: {numbers['compared']} minus the rest.\nLabels give the AUC"
    figure.supxlabel(f"{legend}; grey is chance or a loose fit.{scope}", size=8)
    return figure


def rivalry(numbers: Numbers) -> Figure:
    figure = new_figure(2.4)
    captions = {
        "cosine": "Cosine to the prompt",
        "density": f"{numbers['estimator'].upper()} (lower is denser)",
        "dat": "DAT score",
    }
    panels = figure.subplots(1, 3)
    for axes, (name, caption) in zip(panels, captions.items(), strict=True):
        values = np.array([numbers["values"][name][side] for side in ("own", "rival")])
        if name == "dat":  # a power of the density, so it spans orders of magnitude
            positive = (values > 0).all()
            values = np.log10(values) if positive else np.arcsinh(values)
            caption += " (log₁₀)" if positive else " (asinh)"
        count = int(np.clip(1.5 * np.sqrt(values.shape[1]), 8, 40))
        bins = np.histogram_bin_edges(values, count).tolist()
        for side, colour in zip(values, (BLUE, RED), strict=True):
            axes.hist(side, bins, histtype="stepfilled", fc=(colour, 0.35), ec=colour, lw=0.9)
        axes.set(
            xlabel=caption, title=f"Own {numbers['noun']} wins {numbers['own_wins'][name]:.0%}"
        )
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.xaxis.set_major_locator(MaxNLocator(4))
    panels[0].set_ylabel("Images")
    keys = [Patch(fc=(colour, 0.35), ec=colour) for colour in (BLUE, RED)]
    labels = [f"own: {short(numbers['own'])}", f"rival: {short(numbers['rival'])}"]
    figure.legend(keys, labels, loc="outside upper center", ncols=2)
    return figure


def pca(numbers: Numbers) -> Figure:
    figure = new_figure(3.6)
    axes = figure.subplots()
    _legend(figure, _clouds(axes, numbers["groups"]), numbers)
    first, second = numbers["variance"]
    axes.set_xlabel(f"First component ({first:.1%} of the variance)")
    axes.set_ylabel(f"Second component ({second:.1%})")
    return figure


def modality_gap(numbers: Numbers) -> Figure:
    figure = new_figure(3)
    axes = figure.subplots()
    keys = _clouds(axes, numbers["groups"])
    for kind, marker in PROMPT_MARKERS.items():
        if points := [prompt["point"] for prompt in numbers["prompts"] if prompt["kind"] == kind]:
            size = 8 if kind == "class" else 4.5
            x, y = np.transpose(points)
            label = f"{kind} prompts"
            keys += axes.plot(x, y, marker, ms=size, mfc="none", mew=0.7, color=INK, label=label)
    gap = numbers["gap"]
    axes.annotate("", (gap, 0), (0, 0), arrowprops={"arrowstyle": "<->", "color": INK, "lw": 0.8})
    axes.annotate(f"gap {gap:.2f}", (gap / 2, 0), (0, 4), textcoords="offset points", ha="center")
    axes.set_xlabel("From the mean image towards the mean prompt")
    axes.set_ylabel("The images' first component across the gap")
    _legend(figure, keys, numbers)
    return figure


def distance_from_mean(numbers: Numbers) -> Figure:
    groups = numbers["groups"][:MAX_ROWS]
    figure = new_figure(0.9 + 0.27 * len(groups))
    axes = figure.subplots()
    for row, group in enumerate(groups):
        low, first, median, third, high = group["degrees"]
        colour = BLUE if row else RED
        axes.plot([low, high], [row, row], color=colour, lw=0.9)
        axes.barh(row, third - first, 0.5, first, color=colour)
        axes.plot(median, row, "o", ms=4.5, mfc="white", mec=colour)
    axes.set_yticks(range(len(groups)), [_with_accuracy(group) for group in groups])
    axes.use_sticky_edges = False
    axes.set_ylim(len(groups) - 0.4, -0.6)
    axes.set_xlabel("Angle to the mean image, in degrees (median, quartiles, 5% and 95%)")
    axes.set_title(_scope(len(groups), numbers))
    axes.grid(axis="x")
    return figure


def mahalanobis(numbers: Numbers) -> Figure:
    groups = numbers["groups"][:MAX_MATRIX_ROWS]
    columns = sorted({prompt for group in groups for prompt in group["prompts"]})
    prompts = [numbers["prompts"][column] for column in columns]
    distances = np.array([group["distances"] for group in groups])[:, columns]
    figure = new_figure(1.9 + 0.32 * len(groups), width=max(6.5, 2.8 + 0.3 * len(columns)))
    axes = figure.subplots()
    cells = axes.imshow(distances, cmap="Blues_r", aspect="auto")
    digits = 1 if len(columns) <= 10 else 0
    for (row, column), distance in np.ndenumerate(distances):
        colour = "white" if distance < distances.min() + 0.45 * np.ptp(distances) else INK
        text = f"{distance:.{digits}f}" if distance < 1e4 else "far"
        axes.text(column, row, text, ha="center", va="center", color=colour, size=7)
        if columns[column] in groups[row]["prompts"]:
            corner = (column - 0.45, row - 0.42)
            axes.add_patch(Rectangle(corner, 0.9, 0.84, fill=False, ec=RED, lw=1.1))
    for column in range(1, len(prompts)):
        if prompts[column]["kind"] != prompts[column - 1]["kind"]:
            axes.axvline(column - 0.5, color="white", lw=2.5, zorder=0.5)
    names = [short(prompt["name"], 24) for prompt in prompts]
    axes.set_xticks(range(len(names)), names, rotation=35, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(groups)), [f"{short(g['group'])}, n = {g['pool']:,}" for g in groups])
    kinds = ", ".join(dict.fromkeys(prompt["kind"] for prompt in prompts))
    axes.set_xlabel(f"Prompts ({kinds}); outlined where true of the row")
    axes.set_title(_scope(len(groups), numbers))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.colorbar(cells, label="Distance", pad=0.02).outline.set_visible(False)
    return figure


def _clouds(axes: Axes, groups: list[Numbers]) -> list[Line2D]:
    """The worst groups get a colour each. Points are shuffled, so that no group hides another."""
    colours = [COLOURS[rank] if rank < len(COLOURS) else GREY for rank in range(len(groups))]
    points = np.concatenate([group["points"] for group in groups])
    owners = np.repeat(np.arange(len(groups)), [len(group["points"]) for group in groups])
    order = np.random.default_rng(0).permutation(len(points))
    order = order[np.argsort(owners[order] < len(COLOURS), kind="stable")]  # grey lies beneath
    coloured = owners[order] < len(COLOURS)
    sizes = np.where(coloured & (coloured.sum() < 600), 14, 5)
    shades = np.array(colours)[owners[order]]
    x, y = points[order].T
    axes.scatter(x, y, s=sizes, c=shades, alpha=0.7, lw=0, rasterized=True)
    labels = [_with_accuracy(group) for group in groups[: len(COLOURS)]]
    if len(groups) > len(COLOURS):
        labels.append(f"{len(groups) - len(COLOURS)} more")
    return [
        Line2D([], [], ls="", marker="o", ms=5, color=colour, label=label)
        for colour, label in zip(colours, labels, strict=False)
    ]


def _legend(figure: Figure, keys: list[Line2D], numbers: Numbers) -> None:
    labels = [str(key.get_label()) for key in keys]
    title = f"{numbers['of'].capitalize()},\nwith the accuracy of {short(numbers['method'], 20)}"
    figure.legend(keys, labels, loc="outside right upper", title=title, alignment="left")


def _with_accuracy(group: Numbers) -> str:
    return f"{short(group['group'])} ({group['accuracy']:.0%})"


def _scope(shown: int, numbers: Numbers) -> str:
    total, kind = len(numbers["groups"]), numbers["of"]
    return f"The {shown} worst of {total:,} {kind}" if shown < total else kind.capitalize()
