"""Figures of zero-shot's errors: the words that go with them, and the worst group's rival."""

from math import ceil

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from lightning_clip.report.canvas import BLUE, GREY, INK, RED, WIDTH, Numbers, new_figure, short

MAX_CLASSES = 6
WORDS_SHOWN = 10


def words(numbers: Numbers) -> Figure:
    together = [numbers["together"]] if numbers["together"] else []
    classes = [*together, *numbers["classes"]][:MAX_CLASSES]
    columns = min(len(classes), 2)
    rows = ceil(len(classes) / columns)
    figure = new_figure(0.5 + 2.1 * rows, width=5 if columns == 1 else WIDTH)
    for place, entry in enumerate(classes, start=1):
        axes = figure.add_subplot(rows, columns, place)
        best = entry["words"][:WORDS_SHOWN]
        colours = [RED if word["clear"] else GREY for word in best]
        bars = axes.barh(range(len(best)), [word["gap"] for word in best], 0.7, color=colours)
        axes.bar_label(bars, [f"{word['auc']:.2f}" for word in best], padding=2, size=7, color=INK)
        axes.set_yticks(range(len(best)), [short(word["word"], 22) for word in best])
        axes.set_ylim(WORDS_SHOWN - 0.4, -0.6)
        axes.margins(x=0.16)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.tick_params(axis="y", length=0)
        counts = f"{entry['errors']:,} errors in {entry['count']:,}"
        axes.set_title(f"{short(entry['class'], 34)}\n{counts}", size=8)
    shown, total = len(classes) - len(together), len(numbers["classes"])
    scope = f" {shown} of {total:,} classes." if total > shown else ""
    legend = "Mean cosine to the word: errors minus the rest.\nLabels give the AUC"
    figure.supxlabel(f"{legend}; grey could be chance.{scope}", size=8)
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
        axes.set(xlabel=caption, title=f"Own group wins {numbers['own_wins'][name]:.0%}")
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.xaxis.set_major_locator(MaxNLocator(4))
    panels[0].set_ylabel("Images")
    keys = [Patch(fc=(colour, 0.35), ec=colour) for colour in (BLUE, RED)]
    labels = [f"own group: {short(numbers['own'])}", f"rival: {short(numbers['rival'])}"]
    figure.legend(keys, labels, loc="outside upper center", ncols=2)
    return figure
