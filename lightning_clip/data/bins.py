"""A column of numbers as a few named ranges."""

import math
from collections.abc import Sequence
from decimal import Decimal
from itertools import count, pairwise

import numpy as np
import pandas as pd

from lightning_clip.data.labels import is_blank, plain_name
from lightning_clip.utils.errors import UserError

BINS = 3
SLACK = 0.05  # the share of rows by which an edge may move to be rounder
MAX_CODES = 20  # whole numbers with no more values than this are categories
MAX_LEVELS = 5  # the same for other numbers, such as 1.5 and 3 tesla
NUMBER = r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]{1,2})?"
THOUSANDS = r"[-+]?[1-9][0-9]{0,2},[0-9]{3}"
GROUPED = r"[-+]?[0-9]{1,3}([^0-9A-Za-z-][0-9]{3})+([.,][0-9]+)?"  # 1,234.5 and 1 234,5


def find_edges(cells: pd.Series, source: str) -> list[float]:
    """Round edges that cut the text `cells` into bins of similar size; none for categories."""
    values = pd.Series(cells[~is_blank(cells)].unique(), dtype="str")
    numbers = values[values.str.fullmatch(f"(?:{NUMBER}|{GROUPED})")].map(plain_name)
    if len(numbers) <= 0.8 * len(values) or numbers.str.match("0[0-9]").any():  # 007 is an id
        return []
    if numbers.nunique() <= (MAX_LEVELS if numbers.str.contains("[.,eE]").any() else MAX_CODES):
        return []
    distinct, sizes = np.unique(_numbers(cells, source).dropna(), return_counts=True)
    below = sizes.cumsum()[:-1] / sizes.sum()  # the share under each value but the lowest
    edges = {}
    for share in np.arange(1, BINS) / BINS:
        misses = abs(below - share)
        near = np.flatnonzero(misses <= misses.min() + SLACK)
        edge = _roundest(distinct[near[0]], distinct[near[-1] + 1], distinct[misses.argmin() + 1])
        edges[distinct.searchsorted(edge)] = edge  # many equal values can make two cuts one
    return sorted(edges.values())


def binned(
    cells: pd.Series, edges: Sequence[float], name: str, source: str
) -> tuple[np.ndarray, list[str]]:
    """Each cell's bin, -1 where blank, and the names of the bins. An edge opens the upper one."""
    numbers = _numbers(cells, source)
    shown = [np.format_float_positional(edge, trim="-") for edge in edges]
    inner = [f"{low} to under {high}" for low, high in pairwise(shown)]
    ranges = [f"under {shown[0]}", *inner, f"{shown[-1]} and over"]
    indices = np.where(numbers.isna(), -1, np.searchsorted(edges, numbers, "right"))
    return indices, [f"{name} {words}" for words in ranges]


def _numbers(cells: pd.Series, source: str) -> pd.Series:
    """NaN where blank."""
    filled = cells[~is_blank(cells)]
    if filled.str.startswith("-").any():  # then -1 is a number like the others
        filled = cells[~is_blank(cells) | cells.str.fullmatch(r"-1([.,]0+)?")]
    if len(words := filled[~filled.str.fullmatch(NUMBER)].unique()):
        raise UserError(
            f"{source}: {words[0]!r} is no plain number, so it fits no bin. Write it as in 1234.5, "
            "or leave the cell blank. To keep each value, give the column [] in task.bins."
        )
    commas = filled[filled.str.contains(",", regex=False)]
    has_points = filled.str.contains(".", regex=False).any()
    if len(commas) and (has_points or commas.str.fullmatch(THOUSANDS).all()):
        raise UserError(
            f"{source}: the comma in {commas.iloc[0]!r} may mark decimals or thousands. "
            "Write every number with a decimal point, and with no mark for thousands."
        )
    return filled.str.replace(",", ".").astype("float64").reindex(cells.index)


def _roundest(low: float, high: float, ideal: float) -> float:
    """The number above `low` and up to `high` that has the fewest digits, nearest to `ideal`."""
    exact = Decimal(str(ideal))
    powers = count(math.ceil(math.log10(max(abs(low), abs(high)))), -1)
    steps = (Decimal(10) ** power / parts for power in powers for parts in (1, 2))
    candidates = (
        float(multiple * step)
        for step in steps
        for multiple in (round(exact / step), math.floor(exact / step), math.ceil(exact / step))
    )
    return next(edge for edge in candidates if low < edge <= high)
