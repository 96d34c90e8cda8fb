"""What the table and the chart of `coverage` both show."""

import pandas as pd

MEASURES = {  # a title, and what its logarithm is taken of
    "corpus": ("Caption corpus", "count per caption"),
    "card": ("Data card", "share of the card"),
    "language_model": ("Language model", "probability"),
}


def selection(table: pd.DataFrame, limit: int) -> pd.DataFrame:
    """Class names and further terms first; then subclasses, evenly from rare to common."""
    named = table[table["kind"] != "subclass"].head(limit)
    finer, room = table[table["kind"] == "subclass"], limit - len(named)
    if len(finer) > room:
        finer = finer.iloc[[round(i * (len(finer) - 1) / max(room - 1, 1)) for i in range(room)]]
    return table.loc[sorted([*named.index, *finer.index])]
