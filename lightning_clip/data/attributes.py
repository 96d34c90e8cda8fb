"""Each row's attribute: a column's value, the bin of its number, or a combination of those."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import count, pairwise

import numpy as np
import pandas as pd

from lightning_clip.config.run import DataConfig
from lightning_clip.config.task import Task
from lightning_clip.data.dataset import further_columns
from lightning_clip.data.labels import is_blank, label_indices, plain_name, value_indices
from lightning_clip.data.listing import Listing, unreserved
from lightning_clip.data.tables import find_column
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError, some, suggest

NEEDS_COLUMN = re.compile(r"[\W\d]+|.|yes|no|true|false|none|.*,.*", re.IGNORECASE)
"""A value that says nothing in a combination's name, without its column's."""

BINS = 3
SLACK = 0.05  # the share of rows by which an edge may move to be rounder
MAX_CODES = 20  # whole numbers with no more values than this are categories
MAX_LEVELS = 5  # the same for other numbers, such as 1.5 and 3 tesla
NUMBER = r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]{1,2})?"
THOUSANDS = r"[-+]?[1-9][0-9]{0,2},[0-9]{3}"
GROUPED = r"[-+]?[0-9]{1,3}([^0-9A-Za-z-][0-9]{3})+([.,][0-9]+)?"  # 1,234.5 and 1 234,5

Coded = tuple[np.ndarray, list[str]]
"""Each row's index, -1 where blank, and the names."""


def index_attributes(listing: Listing, task: Task, data: DataConfig) -> Listing:
    """With `attribute` as indices into `attributes`, and the `bins` that were used."""
    table, parts = listing.table, data.attribute_parts or {"attribute": data.columns["attribute"]}
    cells = {name: table[part].astype("str") for part, name in parts.items() if part in table}
    sources = {name: f"{listing.source}, column {name!r}" for name in cells}
    is_named = bool(task.attributes or listing.attributes)
    bins = listing.bins | _given_bins(task, list(parts.values()), listing, is_named)
    for name in cells:
        if name not in bins and (data.attribute_parts or not is_named):
            bins |= {name: edges} if (edges := find_edges(cells[name], sources[name])) else {}
    # Shards of `pack` hold the names of their bins, and not the numbers.
    is_packed = bool(listing.attributes) and bins == listing.bins
    if not data.attribute_parts and (is_packed or not any(map(bins.get, cells))):
        indices, names = label_indices(listing, "attribute", task.attributes)
        return replace(listing, table=table.assign(attribute=indices), attributes=names, bins=bins)

    columns = {
        name: binned(column, bins[name], name, sources[name])
        if bins.get(name)
        else value_indices(Listing(table.assign(attribute=column), sources[name]))
        for name, column in cells.items()
    }
    uses = Counter(value for _, values in columns.values() for value in values)
    for name, (indices, values) in columns.items():
        is_unclear = any(uses[value] > 1 or NEEDS_COLUMN.fullmatch(value) for value in values)
        if not bins.get(name) and (name in bins or is_unclear):
            columns[name], bins[name] = (indices, [f"{name}={value}" for value in values]), []
    bins = {name: bins[name] for name in cells if name in bins}
    indices, names = _combined(list(columns.values()))
    # A known dataset's config lists the values of its usual column, which no longer apply.
    if task.attributes and task.attributes != listing.attributes:
        indices, names = _in_given_order((indices, names), task.attributes, listing)
    _tell(listing, (indices, names), list(cells), any(bins.values()))
    kept = {unreserved(name): cells[name] for name in cells}
    if data.attribute_parts:  # most are further columns already
        kept = {name: kept[name] for name in kept if not find_column(table.columns, name)}
    table = table.drop(columns=list(parts)).assign(**kept, attribute=indices)
    return replace(listing, table=table, attributes=names, bins=bins)


def _given_bins(
    task: Task, columns: list[str], listing: Listing, is_named: bool
) -> dict[str, list[float]]:
    """Less those of further columns, which are for `report.audit`. Where the attributes are named
    already, `task.bins` may only tell how they were made.
    """
    given = {
        name: edges
        for name, edges in task.bins.items()
        if find_column([*columns, *listing.bins], name)
        or not find_column(further_columns(listing.table), unreserved(name))
    }
    for name in given:
        if not (is_named or find_column(columns, name)):
            raise UserError(
                f"task.bins has {name!r}, which is not in data.attribute_column or report.audit. "
                f"{suggest(name, [*columns, *further_columns(listing.table)])}"
            )
    return {find_column(columns, name) or name: edges for name, edges in given.items()}


def _combined(columns: list[Coded]) -> Coded:
    """The combinations that occur, the last column varying fastest."""
    codes = np.stack([indices for indices, _ in columns], axis=1)  # [N, columns]
    is_whole = (codes >= 0).all(axis=1)
    indices = np.full(len(codes), -1)
    found, indices[is_whole] = np.unique(codes[is_whole], axis=0, return_inverse=True)
    values = [names for _, names in columns]
    return indices, [", ".join(v[at] for v, at in zip(values, row, strict=True)) for row in found]


def _in_given_order(coded: Coded, given: list[str], listing: Listing) -> Coded:
    indices, names = coded
    positions = pd.Index(given).get_indexer(names)
    if missing := [name for name, at in zip(names, positions, strict=True) if at < 0]:
        raise UserError(
            f"{listing.source} gives the attributes {some(missing, 3)}, which task.attributes "
            "lacks. Set task.attributes to [], and give any words of your own in task.phrases."
        )
    return np.append(positions, -1)[indices], given


def _tell(listing: Listing, coded: Coded, columns: list[str], is_binned: bool) -> None:
    indices, names = coded
    blank, *sizes = np.bincount(indices + 1, minlength=len(names) + 1)
    if not names:
        raise UserError(
            f"{listing.source}: no row has a value for {' and '.join(map(repr, columns))}. "
            "Check data.attribute_column."
        )
    shown = [f"{name} ({size:,})" for name, size in zip(names[:6], sizes, strict=False)]
    shown += [f"and {len(names) - 6:,} more"] * (len(names) > 6)
    log.info(
        f"{listing.source}: the attribute is made from {some(columns)}: {'; '.join(shown)}."
        + f" It is blank for {blank:,} of the images." * bool(blank)
        + " task.bins sets other edges, or with [] keeps a column's values." * is_binned
    )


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


def binned(cells: pd.Series, edges: Sequence[float], name: str, source: str) -> Coded:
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
