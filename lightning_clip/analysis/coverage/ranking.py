"""Terms from rare to common, and the classes whose names are far rarer than their subclasses'."""

from math import inf
from typing import Any

import numpy as np
import pandas as pd

from lightning_clip.analysis.coverage.measures import Measure
from lightning_clip.analysis.coverage.terms import Terms


def coverage_table(terms: Terms, measures: list[Measure]) -> pd.DataFrame:
    """A row for each term, the rarest first. Rank 1 is the commonest; an absent term has NaN."""
    table = pd.DataFrame({"term": list(terms.kinds), "kind": list(terms.kinds.values())})
    for measure in measures:
        if measure.counts is not None:
            table[f"{measure.name}_count"] = table["term"].map(measure.counts)
        values = table["term"].map(measure.log10)
        table[f"{measure.name}_log10"] = values.replace(-inf, np.nan)
        table[f"{measure.name}_rank"] = values.rank(method="max", ascending=False).astype(int)
    order = (-table.filter(like="_rank").mean(axis=1)).argsort(kind="stable")
    return table.iloc[order].reset_index(drop=True)


def rare_classes(terms: Terms, measures: list[Measure], factor: float) -> list[dict[str, Any]]:
    """Each class whose name is `factor` times rarer than the median of its subclasses' names."""
    found = []
    for name, finer in terms.subclasses.items():
        if not finer:
            continue
        for measure in measures:
            own = 10 ** measure.log10[terms.classes[name]]
            values = [10 ** measure.log10[term] for term in finer]
            median = float(np.median(values))
            if median > 0 and median >= factor * own:
                found.append(
                    {
                        "class": name,
                        "term": terms.classes[name],
                        "measure": measure.name,
                        "times_rarer": median / own if own else None,
                        "commoner_subclass_terms": sum(value > own for value in values),
                        "subclass_terms": len(finer),
                    }
                )
    return found
