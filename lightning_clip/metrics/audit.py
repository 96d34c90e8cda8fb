"""Accuracy by further metadata columns, alone and crossed."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
import pandas as pd

from lightning_clip.config.run import Config
from lightning_clip.data.attributes import Coded
from lightning_clip.data.audited import Bins, cells_of, coded, edges_of
from lightning_clip.data.dataset import UNDRAWN, further_columns
from lightning_clip.data.tables import find_column
from lightning_clip.embedding.encoded import Run
from lightning_clip.methods.parts.rows import join_names
from lightning_clip.metrics.breakdown import BLANK, Breakdown, Scorer
from lightning_clip.metrics.schema import Json
from lightning_clip.utils.errors import UserError, suggest

MAX_GROUPS = 2000


def check_audit(config: Config, table: pd.DataFrame, bins: Bins) -> None:
    """Refuse columns that cannot be audited. It needs only `Dataset.table`, so it can run early."""
    known = further_columns(table)
    evaluated = table[table["split"].isin([config.data.evaluate, UNDRAWN])]
    for name in config.report.audit:
        if (column := find_column(known, name)) is None:
            hint = suggest(name, known) if known else "It has only files, labels and splits."
            if find_column(_attribute_columns(config), name):
                hint = "It is the attribute, which is always audited, so take it out."
            raise UserError(f"report.audit: the metadata has no further column {name!r}. {hint}")
        if not edges_of(bins, name) and (values := evaluated[column].nunique()) > MAX_GROUPS:
            raise UserError(
                f"report.audit: the column {name!r} has {values:,} values, and the limit is "
                f"{MAX_GROUPS:,}. Put them into ranges in a new column."
            )


def column_names(run: Run) -> Json:
    """As the config has them. Without attributes, it has no column for them."""
    config = run.config
    return {
        "label": config.data.label_column,
        "attribute": _attribute_columns(config) if run.data.task.attributes else [],
        "audit": list(dict.fromkeys(config.report.audit)),
    }


def audited_cells(config: Config, table: pd.DataFrame) -> dict[str, pd.Series]:
    """The text of the attribute's columns, if it has several, and of the audited ones."""
    names = [*config.data.attribute_parts.values(), *config.report.audit]
    cells = {name: cells_of(table, name) for name in names}
    return {name: column for name, column in cells.items() if column is not None}


def audited_columns(run: Run, rows: np.ndarray) -> dict[str, Coded]:
    """The same as values or bins, for these rows."""
    data, found = run.data, {}
    for name, cells in audited_cells(run.config, data.table).items():
        codes, values = coded(cells, name, data.task.bins | data.audit_bins)
        found[name] = codes[rows], values
    return found


def gap_columns(run: Run, audited: dict[str, Coded], rows: np.ndarray) -> dict[str, Coded]:
    """The attribute or each of its columns, and the audited ones, each once."""
    found, names = {}, column_names(run)["attribute"]
    if len(names) == 1:
        found[names[0]] = run.data.table["attribute"].to_numpy()[rows], run.data.task.attributes
    for name, column in audited.items():
        if not find_column(found, name):
            found[name] = column
    return found


def audit(
    names: Json, audited: dict[str, Coded], scorer: Scorer, correct: dict[str, np.ndarray]
) -> list[Json]:
    """One entry for each crossing. `audited` and `correct` hold the scored images."""
    groups, task = scorer.groups, scorer.groups.task
    own = {"label": (groups.labels, task.classes)}
    if groups.layout.over != "classes":
        own["attribute"] = (groups.attributes, [*task.attributes, BLANK])
    further = {name: _with_blank(*audited[name]) for name in names["audit"]}
    axes = own | further
    titles = {"label": names["label"], "attribute": " x ".join(names["attribute"])}
    return [
        {"columns": list(crossing), "title": " x ".join(titles.get(n, n) for n in crossing)}
        | _breakdown([axes[n] for n in crossing], scorer, correct)
        for crossing in _crossings(list(own), list(further))
    ]


def _attribute_columns(config: Config) -> list[str]:
    names = config.data.attribute_column
    return [names] if isinstance(names, str) else names


def _with_blank(codes: np.ndarray, values: list[str]) -> Coded:
    return codes + 1, [BLANK, *values]


def _crossings(own: list[str], further: list[str]) -> Iterator[tuple[str, ...]]:
    """Each column alone, each pair that involves one, and everything at once."""
    everything = (*own, *further)
    yield from ((name,) for name in further)
    yield from (pair for pair in combinations(everything, 2) if pair[1] in further)
    if further and len(everything) > 2:
        yield everything


def _breakdown(axes: list[Coded], scorer: Scorer, correct: dict[str, np.ndarray]) -> Json:
    # Number the combinations that occur, an axis at a time so that the numbers cannot overflow.
    # `index` [S] is each image's group, and `first` [G] an image of each group.
    index = np.zeros_like(scorer.units)
    for codes, values in axes:
        _, first, index = np.unique(
            index * len(values) + codes, return_index=True, return_inverse=True
        )
    if len(first) > MAX_GROUPS:
        return {"group_count": len(first), "groups": {}, "methods": {}}
    names = join_names([values[codes[row]] for codes, values in axes] for row in first)
    breakdown = Breakdown(index, scorer.units, names, np.ones(len(names), dtype=bool))
    return {
        "group_count": len(names),
        "groups": breakdown.sizes(range(len(names))),
        "methods": {
            method: breakdown.worst(breakdown.ranked.estimate(right))
            | {"groups": breakdown.groups(right)}
            for method, right in correct.items()
        },
    }
