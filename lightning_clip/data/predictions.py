"""Another model's predicted classes, from the columns that `data.prediction_columns` names."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from lightning_clip.data.dataset import UNDRAWN, further_columns
from lightning_clip.data.labels import prediction_indices
from lightning_clip.data.listing import Listing, name_rows, unreserved
from lightning_clip.data.tables import find_column
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError, some, suggest

PREDICTED = "_predicted "
"""Before a column's name in `Dataset.table`: its int64 class indices, -1 where blank."""

IMAGES_FOR_ORDER = 50


def index_predictions(listing: Listing, indexed: Listing, names: Sequence[str]) -> pd.DataFrame:
    """The table of `indexed`, which `index_listing` made of `listing`, with the columns read."""
    table, columns = listing.table.reset_index(drop=True), {}
    further = further_columns(indexed.table)
    for name in names:
        if (column := find_column(further, unreserved(name))) is None:
            hint = suggest(name, further) if further else "Give a table with one as data.metadata."
            raise UserError(
                f"data.prediction_columns: {listing.source} has no further column {name!r}. {hint}"
            )
        cells = table.filter(["key", "_row"]).assign(prediction=table[column].astype("str"))
        own = Listing(cells, f"{listing.source}, column {name!r}", listing.classes)
        columns[PREDICTED + name] = predicted = prediction_indices(own, indexed.classes)
        if cells["prediction"].str.fullmatch(r"[0-9]+([.,]0+)?").any():
            _warn_of_order(predicted, indexed.table["label"].to_numpy(), own.source)
    if (indexed.table["split"] == UNDRAWN).all():
        log.warning(
            f"{listing.source} gives no split, so the scored images may be ones that "
            f"{some(names)} learnt from, which would flatter it. If so, add a split column."
        )
    return indexed.table.assign(**columns)


def _warn_of_order(predicted: np.ndarray, labels: np.ndarray, source: Path | str) -> None:
    """A model that numbers the classes in its own way would look bad, and nothing would say why."""
    known = (predicted >= 0) & (labels >= 0)
    if known.sum() < IMAGES_FOR_ORDER:
        return
    from scipy.optimize import linear_sum_assignment  # slow to import

    counts = sparse.coo_array((np.ones(known.sum()), (predicted[known], labels[known]))).toarray()
    as_given, at_best = counts.trace(), counts[linear_sum_assignment(counts, maximize=True)].sum()
    if at_best - as_given > 0.2 * known.sum() and at_best > 0.6 * known.sum():
        log.warning(
            f"{source} agrees with {as_given / known.sum():.0%} of the labels, and would agree "
            f"with {at_best / known.sum():.0%} if its indices counted the classes in another "
            "order. If they do, write the classes' names."
        )


def predicted_in(table: pd.DataFrame) -> dict[str, np.ndarray]:
    """[N] for each prediction column of a `Dataset.table`, by its name."""
    own = [column for column in table if column.startswith(PREDICTED)]
    return {column.removeprefix(PREDICTED): table[column].to_numpy() for column in own}


def refuse_blanks(table: pd.DataFrame, split: str, source: str) -> None:
    """To pass over the images that a model did not answer would flatter it."""
    is_scored = ((table["split"] == split) & (table["label"] >= 0)).to_numpy()
    for name, predicted in predicted_in(table).items():
        if (is_blank := is_scored & (predicted < 0)).any():
            raise UserError(
                f"{source}: the column {name!r} is blank for {is_blank.sum():,} of the "
                f"{is_scored.sum():,} labelled {split} images: {name_rows(table[is_blank], 3)}. "
                "All methods are scored on the same images, so fill these in, or delete their rows."
            )
