"""Each row's attribute: a column's value, the bin of its number, or a combination of those."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd

from lightning_clip.config.run import DataConfig
from lightning_clip.config.task import Task
from lightning_clip.data.bins import binned, find_edges
from lightning_clip.data.labels import label_indices, value_indices
from lightning_clip.data.listing import Listing, unreserved
from lightning_clip.data.tables import find_column
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError, some, suggest

NEEDS_COLUMN = re.compile(r"[\W\d]+|.|yes|no|true|false|none|.*,.*", re.IGNORECASE)
"""A value that says nothing in a combination's name, without its column's."""

Coded = tuple[np.ndarray, list[str]]
"""Each row's index, -1 where blank, and the names."""


def index_attributes(listing: Listing, task: Task, data: DataConfig) -> Listing:
    """With `attribute` as indices into `attributes`, and the `bins` that were used."""
    table, parts = listing.table, data.attribute_parts or {"attribute": data.columns["attribute"]}
    cells = {name: table[part].astype("str") for part, name in parts.items() if part in table}
    sources = {name: f"{listing.source}, column {name!r}" for name in cells}
    is_named = bool(task.attributes or listing.attributes)
    bins = listing.bins | _given_bins(task, list(parts.values()), is_named)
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
    kept = {} if data.attribute_parts else {unreserved(name): cells[name] for name in cells}
    table = table.drop(columns=list(parts)).assign(**kept, attribute=indices)
    return replace(listing, table=table, attributes=names, bins=bins)


def _given_bins(task: Task, columns: list[str], is_named: bool) -> dict[str, list[float]]:
    """Where the attributes are named already, `task.bins` may only tell how they were made."""
    for name in task.bins:
        if not (is_named or find_column(columns, name)):
            raise UserError(
                f"task.bins has {name!r}, which is not in data.attribute_column. "
                f"{suggest(name, columns)}"
            )
    return {find_column(columns, name) or name: edges for name, edges in task.bins.items()}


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
