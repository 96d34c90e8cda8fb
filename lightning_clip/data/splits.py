"""Train, val and test: reading them, drawing them, and sampling from them."""

import numpy as np
import pandas as pd

from lightning_clip.config.data import DataConfig
from lightning_clip.config.section import SPLITS
from lightning_clip.console import log
from lightning_clip.data.listing import Listing, name_rows, own_name
from lightning_clip.data.tables import need_column
from lightning_clip.errors import UserError, some

SPLIT_NAMES: dict[str, str] = {split: split for split in SPLITS} | {
    "training": "train",
    "valid": "val",
    "validation": "val",
    "testing": "test",
}


def unit_names(listing: Listing, data: DataConfig) -> pd.Series:
    """Text that the rows of one unit share. A row without a unit stands alone."""
    alone = "image:" + listing.table["key"]
    if data.unit is None:
        return alone
    column = need_column(listing.table, own_name(data.unit), listing.source, "Set data.unit.")
    values = listing.table[column].astype("str")
    return ("unit:" + values).where(values != "", alone)


def assign_splits(listing: Listing, units: pd.Series, data: DataConfig, seed: int) -> pd.Series:
    """The data's own splits, or a drawn one. Labels in `listing` are indices by now."""
    table = listing.table
    if "split" not in table or (table["split"] == "").all():
        splits = _draw(table, units, data.split_fractions, seed)
        counts = ", ".join(f"{(splits == split).sum():,} {split}" for split in SPLITS)
        log.info(
            f"{listing.source} gives no split, so one was drawn with seed {seed}, stratified by "
            f"group: {counts}. Images without a label go to test."
        )
        return splits
    splits = table["split"].str.lower().map(SPLIT_NAMES)
    if splits.isna().any():
        rows = table[splits.isna()]
        raise UserError(
            f"{listing.source}: unknown split {some(rows['split'].unique())} in "
            f"{name_rows(rows, 3)}. Write train, val or test in every row."
        )
    _refuse_shared_units(listing, units, splits, data)
    return splits


def sample_groups(table: pd.DataFrame, limit: int, seed: int) -> pd.DataFrame:
    """At most `limit` rows of each group of each split, in their order."""
    shuffled = table.iloc[_shuffle(table["key"], f"sample {seed}")]
    return shuffled.groupby(["split", "label", "attribute"]).head(limit).sort_index()


def _shuffle(names: pd.Series, salt: str) -> np.ndarray:
    """A random order that depends on the names and the salt, but not on the order of the rows."""
    salted = (f"{salt}:" + names).to_numpy(object)
    return np.argsort(pd.util.hash_array(salted, categorize=False), kind="stable")


def _draw(
    table: pd.DataFrame, units: pd.Series, fractions: tuple[float, float, float], seed: int
) -> pd.Series:
    labelled = table[["label", "attribute"]].assign(unit=units)[table["label"] >= 0]
    labelled["size"] = labelled.groupby(["label", "attribute"])["unit"].transform("size")
    # A unit counts for its rarest group, since that is the one a split could run out of.
    drawn = labelled.sort_values(["size", "label", "attribute"]).drop_duplicates("unit")
    drawn = drawn.iloc[_shuffle(drawn["unit"], f"split {seed}")]
    groups = drawn.groupby(["label", "attribute"])["unit"]
    place = (groups.cumcount() / groups.transform("size")).to_numpy() + 1e-9
    # Test fills first and train next, so that the smallest groups are still scored and fitted.
    train, _, test = np.array(fractions) / sum(fractions)
    names = np.array(["test", "train", "val"])[np.searchsorted([test, test + train], place)]
    splits = units.map(dict(zip(drawn["unit"].tolist(), names.tolist(), strict=True)))
    return splits.astype("str").fillna("test")


def _refuse_shared_units(
    listing: Listing, units: pd.Series, splits: pd.Series, data: DataConfig
) -> None:
    if data.unit is None:
        return
    scored = splits == data.evaluate
    shared = np.intersect1d(units[scored].unique(), units[~scored].unique())
    if len(shared):
        is_first = units == shared[0]
        rows = listing.table[is_first].groupby(splits[is_first])
        places = " and ".join(f"{name_rows(part, 1)} in {split}" for split, part in rows)
        names = [unit.removeprefix("unit:") for unit in shared]
        raise UserError(
            f"{listing.source}: {data.unit} {some(names)} is in {data.evaluate} and in another "
            f"split, as with {places}. Move each {data.unit} to one split, or drop the split "
            "column to have one drawn."
        )
