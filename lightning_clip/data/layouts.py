"""Telling which layout data.root has."""

from pathlib import Path

from lightning_clip.config.run import Config
from lightning_clip.data.known import waterbirds
from lightning_clip.data.listing import Listing, keyed, under
from lightning_clip.data.tables import read_table
from lightning_clip.errors import UserError


def read_listing(config: Config) -> Listing:
    data = config.data
    if data.root is None:
        raise UserError("No images were given. Set data.root.")
    root = Path(data.root)
    path = Path(data.metadata or root / "metadata.csv")
    if data.dataset == "waterbirds":
        return waterbirds.read(root, path)
    table = keyed(read_table(path, data.file_column), data, path)
    return Listing(table.assign(_path=under(root, table["key"])), path)
