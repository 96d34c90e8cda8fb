"""Waterbirds (Sagawa et al. 2020): CUB birds pasted on land and water scenes."""

from pathlib import Path

from lightning_clip.data.listing import Listing, paths_under, unreserved, with_keys
from lightning_clip.data.sources.known.base import (
    BINARY,
    SPLIT_CODES,
    KnownDataset,
    columns_of,
    meanings_of,
)
from lightning_clip.data.tables import read_table

URL = "https://nlp.stanford.edu/data/dro/waterbird_complete95_forest2water2.tar.gz"
SECOND_URL = URL.replace("nlp.stanford.edu/", "downloads.cs.stanford.edu/nlp/")


def read(marker: Path, path: Path) -> Listing:
    rows = read_table(path, "img_filename")
    needed = columns_of(rows, path, "img_filename", "y", "place", "split", "place_filename")
    files, labels, places, splits, scenes = needed
    further = rows.drop(columns=[column.name for column in needed[:4]]).rename(columns=unreserved)
    table = with_keys(further, files, path)
    table = table.assign(
        label=meanings_of(labels, BINARY, path),
        attribute=meanings_of(places, BINARY, path),
        split=meanings_of(splits, SPLIT_CODES, path),
        subclass=table["key"].str.extract(r"(?:^|/)\d+\.([^/]+)/")[0],  # 001.Sooty_Albatross/
        subattribute=scenes.str.extract(r"^[/\\]\w[/\\](\w+)")[0],  # /b/bamboo_forest/
        _path=paths_under(marker.parent, table["key"]),
    )
    for finer in ("subclass", "subattribute"):
        table[finer] = table[finer].fillna("").str.replace("_", " ")
    return Listing(table, path, ["landbird", "waterbird"], ["land", "water"])


WATERBIRDS = KnownDataset(
    title="Waterbirds",
    layout="Waterbirds' metadata.csv, with the columns img_filename, y, split, place and "
    "place_filename",
    how_to_get="Pass an unpacked copy of Waterbirds with --data.root FOLDER.",
    markers=("metadata.csv",),
    marker_columns=("img_filename", "place_filename"),
    read=read,
    columns={"file": "img_filename", "label": "y", "attribute": "place"},
    url=URL,
    second_urls={URL: SECOND_URL},
    counts={
        "train": [3498, 184, 56, 1057],
        "val": [467, 466, 133, 133],
        "test": [2255, 2255, 642, 642],
    },
)
