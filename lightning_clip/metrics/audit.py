"""Accuracy by further metadata columns, alone and crossed."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
import pandas as pd

from lightning_clip.config.run import Config
from lightning_clip.data.attributes import Coded
from lightning_clip.data.dataset import UNDRAWN, further_columns
from lightning_clip.data.tables import find_column
from lightning_clip.methods.parts.rows import join_names
from lightning_clip.metrics.breakdown import BLANK, Breakdown, Scorer
from lightning_clip.metrics.schema import Json
from lightning_clip.utils.errors import UserError, suggest

MAX_GROUPS = 2000


def check_audit(config: Config, table: pd.DataFrame) -> None:
    """Refuse columns that cannot be audited. It needs only `Dataset.table`, so it can run early."""
    known = further_columns(table)
    evaluated = table[table["split"].isin([config.data.evaluate, UNDRAWN])]
    for name in config.report.audit:
        if (column := find_column(known, name)) is None:
            hint = suggest(name, known) if known else "It has only files, labels and splits."
            raise UserError(f"report.audit: the metadata has no further column {name!r}. {hint}")
        if (values := evaluated[column].nunique()) > MAX_GROUPS:
            raise UserError(
                f"report.audit: the column {name!r} has {values:,} values, and the limit is "
                f"{MAX_GROUPS:,}. Put them into ranges in a new column."
            )


def audit(
    columns: list[str], table: pd.DataFrame, scorer: Scorer, correct: dict[str, np.ndarray]
) -> list[Json]:
    """One entry for each crossing. `table` and `correct` hold the scored images."""
    groups, task = scorer.groups, scorer.groups.task
    own = {"label": (groups.labels, task.classes)}
    if groups.layout.over != "classes":
        own["attribute"] = (groups.attributes, [*task.attributes, BLANK])
    further = {name: _coded(table[find_column(further_columns(table), name)]) for name in columns}
    axes = own | further
    return [
        {"columns": list(crossing)} | _breakdown([axes[n] for n in crossing], scorer, correct)
        for crossing in _crossings(list(own), list(further))
    ]


def _coded(column: pd.Series) -> Coded:
    codes, values = pd.factorize(column.astype("string").fillna("").replace("", BLANK), sort=True)
    return codes, list(values)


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
