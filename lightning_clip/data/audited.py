"""The further columns by which results are broken down: their values, or their numbers' bins."""

import numpy as np
import pandas as pd

from lightning_clip.config.run import Config
from lightning_clip.config.task import Task
from lightning_clip.data.attributes import Coded, binned, find_edges
from lightning_clip.data.dataset import Dataset, further_columns
from lightning_clip.data.labels import plain_values
from lightning_clip.data.listing import unreserved
from lightning_clip.data.locations import natural_order
from lightning_clip.data.tables import find_column
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError, some

Bins = dict[str, list[float]]


def cells_of(table: pd.DataFrame, name: str) -> pd.Series | None:
    """The text of a further column of `Dataset.table`, by the name that the user gave it."""
    column = find_column(further_columns(table), unreserved(name))
    return None if column is None else table[column].astype("str").fillna("")


def edges_of(bins: Bins, name: str) -> list[float] | None:
    column = find_column(bins, name)
    return None if column is None else bins[column]


def audit_bins(dataset: Dataset, config: Config) -> Bins:
    """The edges for `report.audit`: given, or found over all splits. No prompt depends on them."""
    given, own, bins = config.task.bins, dataset.task.bins, {}
    for name in given:
        if not (config.task.attributes or find_column([*own, *config.report.audit], name)):
            raise UserError(
                f"task.bins has {name!r}, which is not in data.attribute_column or report.audit. "
                "Add it to one of them."
            )
    for name in config.report.audit:
        if (cells := cells_of(dataset.table, name)) is None or find_column(own, name):
            continue
        source = f"{dataset.source}, column {name!r}"
        if (edges := edges_of(given, name)) is not None:
            bins[name] = edges
        elif edges := find_edges(cells, source):
            bins[name] = edges
            log.info(
                f"{source}: the numbers are cut at {', '.join(f'{edge:g}' for edge in edges)}. "
                "task.bins sets other edges, or with [] keeps a column's values."
            )
        values = pd.Series(coded(cells, name, bins, source)[1], dtype="str")
        if len(alike := values[values.str.casefold().duplicated(keep=False)]):
            log.warning(
                f"{source}: {some(alike)} count as different values. Spell alike ones alike."
            )
    return bins


def without_audit_bins(config: Config) -> Task:
    """For data that has no table, by which to tell the audited columns from the attribute's."""
    task, data = config.task, config.data
    own = [*data.columns.values(), *data.attribute_parts.values()]
    audited = [name for name in config.report.audit if not find_column(own, name)]
    bins = {name: edges for name, edges in task.bins.items() if not find_column(audited, name)}
    return task if bins == task.bins else task.replace(bins=bins)


def coded(cells: pd.Series, name: str, bins: Bins, source: str = "") -> Coded:
    if edges := edges_of(bins, name):
        return binned(cells, edges, name, source)
    codes, uniques = pd.factorize(cells)
    values = plain_values(list(uniques))
    names = sorted(set(values) - {""}, key=lambda value: (natural_order(value), value))
    return np.asarray(pd.Index(names, dtype="str").get_indexer(values))[codes], names
