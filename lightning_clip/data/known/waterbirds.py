from pathlib import Path

from lightning_clip.data.listing import Listing, under, with_keys
from lightning_clip.data.tables import read_table

LOCATIONS = {"bamboo_forest": "bamboo forest", "forest": "forest", "lake": "lake", "ocean": "ocean"}


def read(folder: Path, path: Path) -> Listing:
    rows = read_table(path, "img_filename")
    table = with_keys(rows[["img_id", "place_filename"]], rows["img_filename"], path)
    table = table.assign(
        label=rows["y"],
        attribute=rows["place"],
        split=rows["split"].map({"0": "train", "1": "val", "2": "test"}),
        subclass=table["key"].str.extract(r"^\d+\.([^/]+)/")[0].str.replace("_", " "),
        subattribute=rows["place_filename"].str.split("/").str[2].map(LOCATIONS),
        _path=under(folder, table["key"]),
    )
    return Listing(table, path, ["landbird", "waterbird"], ["land", "water"])
