"""Functional Map of the World (Christie et al. 2018), in the version of WILDS (Koh et al. 2021)."""

from pathlib import Path

import numpy as np
import pandas as pd

from lightning_clip.data.listing import Listing, paths_under
from lightning_clip.data.sources.known.base import RESTORE, KnownDataset, read_large
from lightning_clip.utils.errors import UserError

URL = (
    "https://worksheets.codalab.org/rest/bundles/0xaec91eb7c9d548ebb15e1b5e60f966ab/contents/blob/"
)
REGIONS = ["Asia", "Europe", "Africa", "Americas", "Oceania"]
YEARS = {"train": (0, 2012), "val": (2013, 2015), "test": (2016, 9999)}


def read(marker: Path, path: Path) -> Listing:
    rows = read_large(path, usecols=["split", "category", "timestamp", "country_code"], dtype="str")
    rows = rows[rows["split"] != "seq"]  # the index keeps the row numbers that name the images
    times = pd.to_datetime(rows["timestamp"], utc=True, format="ISO8601", errors="coerce")
    if times.isna().any():
        raise UserError(f"{path}: row {times.isna().idxmax() + 2} has no ISO timestamp. {RESTORE}")
    categories = sorted(rows["category"].unique())
    year = times.dt.year
    chosen = [(rows["split"] == split) & year.between(*span) for split, span in YEARS.items()]
    rows = rows.assign(year=year.astype("str"))[np.any(chosen, axis=0)]
    keys = "images/rgb_img_" + rows.index.to_series().astype("str") + ".png"
    table = rows[["split", "year", "country_code"]].assign(
        key=keys,
        label=pd.Index(categories).get_indexer(rows["category"]),
        attribute=_regions(rows["country_code"], marker.with_name("country_code_mapping.csv")),
        _path=paths_under(marker.parent, keys),
    )
    return Listing(table, path, [name.replace("_", " ") for name in categories], REGIONS)


def _regions(countries: pd.Series, path: Path) -> np.ndarray:
    """-1 for a country in none of the regions, which then stays out of the worst region."""
    mapping = read_large(path, usecols=["alpha-3", "region"], dtype="str")
    regions = countries.map(dict(zip(mapping["alpha-3"], mapping["region"], strict=True)))
    return pd.Index(REGIONS).get_indexer(regions)


FMOW = KnownDataset(
    title="FMoW",
    layout="WILDS' rgb_metadata.csv",
    how_to_get="Pass any copy of WILDS' fmow_v1.1 (rgb_metadata.csv, country_code_mapping.csv and "
    "images/) with --data.root FOLDER, or the path or URL of its 54 GB archive with --data.url. "
    f"The official one is at {URL}",
    markers=("rgb_metadata.csv",),
    read=read,
    columns={"label": "category"},
    counts={"train": [76863], "val": [19915], "test": [22108]},
)
