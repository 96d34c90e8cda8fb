"""Train, val and test: reading them, drawing them, and sampling from them."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lightning_clip.config.run import DataConfig
from lightning_clip.config.section import SPLITS
from lightning_clip.data.dataset import UNDRAWN, has_patients, patients_of
from lightning_clip.data.labels import is_blank
from lightning_clip.data.listing import Listing, name_rows, unreserved
from lightning_clip.data.locations import SPLIT_NAMES
from lightning_clip.data.tables import need_column
from lightning_clip.utils.errors import UserError, some

FILLED_FIRST = ("test", "train", "val")  # so that the smallest groups are still scored and fitted


def unit_names(table: pd.DataFrame, source: Path | str, data: DataConfig) -> pd.Series:
    """Each row's `data.unit`, or else its patient; "" if it has none."""
    if data.unit is None:
        return patients_of(table)
    if data.unit == "key" and unreserved("key") not in table:
        return pd.Series("", table.index, dtype="str")
    column = need_column(table, unreserved(data.unit), source, "Set data.unit.")
    values = table[column].astype("str")
    return values.mask(is_blank(values), "")


def number_units(names: pd.Series, keys: pd.Series) -> np.ndarray:
    """[N], whatever the order of the rows. A row without a unit stands alone."""
    return pd.factorize(("unit:" + names).where(names != "", "image:" + keys), sort=True)[0]


def join_units(numbers: np.ndarray, pictures: pd.Series) -> np.ndarray:
    """[N]: the units, with those that share a picture made one, under their lowest number."""
    units = pd.Series(numbers, pictures.index)
    linked = units.groupby(pictures).transform("first").where(pictures != "", units)
    size = numbers.max(initial=0) + 1
    _, joined = connected_components(
        coo_array((np.ones(len(units)), (units, linked)), (size, size))
    )
    return units.groupby(joined[units]).transform("min").to_numpy()


def given_splits(listing: Listing, units: pd.Series, data: DataConfig) -> pd.Series:
    """The data's own splits, or `UNDRAWN` in every row. `units` are their names."""
    table = listing.table
    if "split" not in table or (table["split"] == "").all():
        return pd.Series(UNDRAWN, table.index, dtype="str")
    splits = table["split"].str.lower().map(SPLIT_NAMES)
    if splits.isna().any():
        rows = table[splits.isna()]
        raise UserError(
            f"{listing.source}: unknown split {some(rows['split'].unique())} in "
            f"{name_rows(rows, 3)}. Write train, val or test in every row."
        )
    _refuse_shared_units(listing, units, splits, data)
    return splits


def _refuse_shared_units(
    listing: Listing, units: pd.Series, splits: pd.Series, data: DataConfig
) -> None:
    scored = splits == data.evaluate
    shared = sorted(set(units[scored].unique()) & set(units[~scored].unique()) - {""})
    if shared:
        is_first = units == shared[0]
        rows = listing.table[is_first].groupby(splits[is_first])
        places = " and ".join(f"{name_rows(part, 1)} in {split}" for split, part in rows)
        unit = data.unit or "patient"
        who = f"a {unit}" if has_patients(listing.table) else f"{unit} {some(shared)}"
        raise UserError(
            f"{listing.source}: {who} is in {data.evaluate} and in another split, as with "
            f"{places}. Move each {unit} to one split, or drop the split column to have one drawn."
            + " To ignore the patients, set data.unit to key."
            * (data.unit is None)
        )


def draw_splits(
    table: pd.DataFrame, names: pd.Series, fractions: tuple[float, float, float], seed: int
) -> pd.Series:
    """Each unit draws its own lot, from the seed and the lowest of its rows' `names`.

    No other image and no label has a say, unless a group would be missing from a split.
    """
    shares = dict(zip(SPLITS, np.array(fractions) / sum(fractions), strict=True))
    named = table[["label", "attribute", "unit"]].assign(name=names).sort_values("name")
    named["name"] = named.groupby("unit")["name"].transform("first")
    rows = named[named["label"] >= 0].drop_duplicates()
    rows = rows.assign(lot=_lots(rows["name"], f"split {seed}")).sort_values("lot", kind="stable")
    bounds = [shares["test"], 1 - shares["val"]]
    drawn = np.array(FILLED_FIRST)[np.searchsorted(bounds, rows["lot"], "right")]
    split_of = dict(zip(rows["unit"].tolist(), drawn.tolist(), strict=True))
    groups = rows.groupby(["label", "attribute"])["unit"].agg(list)
    settled: set[int] = set()
    for units in sorted(groups, key=len):
        _fill_empty_splits(units, split_of, shares, settled)
    return table["unit"].map(split_of).astype("str").fillna("test")


def _fill_empty_splits(
    units: list[int], split_of: dict[int, str], shares: dict[str, float], settled: set[int]
) -> None:
    """Give each split one of a group's units. Those that a rarer group relies on are `settled`."""
    members = defaultdict(list)
    for unit in units:
        members[split_of[unit]].append(unit)
    for rank, split in enumerate(FILLED_FIRST):
        is_due = len(units) * shares[split] >= 1 if split == "val" else shares[split] > 0
        donors = [s for s in FILLED_FIRST if len(members[s]) > 1 or s in FILLED_FIRST[rank + 1 :]]
        donors.sort(key=lambda donor: -len(members[donor]))
        spare = (unit for donor in donors for unit in members[donor] if unit not in settled)
        if is_due and not members[split] and (moved := next(spare, None)) is not None:
            members[split_of[moved]].remove(moved)
            members[split].append(moved)
            split_of[moved] = split
    settled.update(held[0] for held in members.values() if held)


def sample_groups(table: pd.DataFrame, names: pd.Series, limit: int, seed: int) -> pd.DataFrame:
    """At most `limit` rows of each group of each split, in their order."""
    shuffled = table.iloc[np.argsort(_lots(names, f"sample {seed}"), kind="stable")]
    return shuffled.groupby(["split", "label", "attribute"]).head(limit).sort_index()


def _lots(names: pd.Series, salt: str) -> np.ndarray:
    """[N] in [0, 1): a random number that depends on the name and the salt alone."""
    salted = (f"{salt}:" + names).to_numpy(object)
    return (pd.util.hash_array(salted, categorize=False) >> 11) / 2**53
