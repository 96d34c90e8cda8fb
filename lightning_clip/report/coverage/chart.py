"""The bar chart of `coverage`: a panel for each measure."""

from math import floor

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from lightning_clip.report.canvas import BLUE, GREY, INK, RED, Numbers, new_figure, short
from lightning_clip.report.coverage.selection import MEASURES, selection

KINDS = {"class": RED, "subclass": GREY, "further": BLUE}
MAX_BARS = 80


def draw_chart(numbers: Numbers) -> Figure:
    table = selection(pd.DataFrame(numbers["terms"]), MAX_BARS)
    names = list(numbers["measures"])
    figure = new_figure(1.2 + max(0.105 * len(table), 0.6), width=(3.6, 5.2, 6.5)[len(names) - 1])
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        _bars(axes, table.sort_values(f"{name}_rank", kind="stable"), name)
    kinds = [kind for kind in KINDS if kind in set(table["kind"])]
    keys = [Patch(color=KINDS[kind]) for kind in kinds]
    total = len(numbers["terms"])
    scope = f"{len(table)} of {total:,} terms" if len(table) < total else None
    figure.legend(keys, kinds, loc="outside upper center", ncols=3, title=scope)
    return figure


def _bars(axes: Axes, table: pd.DataFrame, name: str) -> None:
    values = table[f"{name}_log10"].astype(float)
    base = floor(values.min() - 0.2) if values.notna().any() else -1
    colours = table["kind"].map(KINDS).tolist()
    axes.barh(range(len(table)), (values - base).fillna(0), 0.75, base, color=colours)
    axes.set_yticks(range(len(table)), [short(term, 20) for term in table["term"]], size=6)
    for row, (label, colour) in enumerate(zip(axes.get_yticklabels(), colours, strict=True)):
        ink = INK if colour == GREY else colour
        label.set(color=ink, weight="normal" if colour == GREY else "bold")
        if pd.isna(values.iloc[row]):
            axes.text(base, row, " absent", va="center", size=6, style="italic", color=ink)
    title, quantity = MEASURES[name]
    axes.set(title=title, xlabel=f"log₁₀ {quantity}", ylim=(len(table) - 0.4, -0.6))
    axes.set_xlim(base, None if values.notna().any() else 0)
    axes.tick_params(axis="y", length=0)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.grid(axis="x")
