"""Telling which layout data.root has, and reading it."""

from pathlib import Path

from lightning_clip.config.data import NO_IMAGES, DataConfig
from lightning_clip.config.run import Config
from lightning_clip.data import folders, known
from lightning_clip.data.demo import draw_demo
from lightning_clip.data.listing import Listing
from lightning_clip.data.locations import images_in, shards_in
from lightning_clip.data.remote.urls import is_url
from lightning_clip.data.shards import sidecars
from lightning_clip.data.shards.labels import read_shards
from lightning_clip.data.shards.sets import find_shards
from lightning_clip.data.tables import mentions_column
from lightning_clip.errors import UserError

DEMO = "demo"


def read_listing(config: Config) -> Listing:
    data = config.data
    metadata = _given_table(config)
    root = data.root or str(_default_root(config, metadata))
    if is_url(root) or not Path(root).is_dir():
        return read_shards(find_shards(root, config.cache_dir), metadata, config)
    folder = Path(root)
    if (folder / sidecars.PACK_FILE).is_file():
        table = None if data.dataset in known.DATASETS else metadata  # that one is in their form
        return read_shards(find_shards(root, config.cache_dir), table, config)
    if official := known.read_official(folder, metadata, data):
        return official
    table = metadata or folders.default_table(folder)
    if listing := _read_files(folder, table, data):
        return listing
    shards = find_shards(root, config.cache_dir)
    if shards.paths:
        return read_shards(shards, table, config)
    raise known.not_found(folder, data) or UserError(
        f"{folder} has no metadata.csv, <split>/<class>/ folders or .tar shards. "
        "Check data.root, set data.metadata, or use classify for images without labels."
    )


def _read_files(folder: Path, table: Path | None, data: DataConfig) -> Listing | None:
    """Loose images, unless the folder's data is in shards or should have been an official copy."""
    if table is None:
        listing = (
            None if data.dataset in known.DATASETS else folders.read_class_folders(folder, data)
        )
        is_stray = listing and len(set(listing.table["label"]) - {""}) < 2 and shards_in(folder)
        return None if is_stray else listing
    if shards_in(folder):  # they may just as well be the archive that the images came in
        if not (mentions_column(table, data.file_column) and images_in(folder)):
            return None
        listing = folders.read_with_table(folder, table, data)
        return None if len(folders.mostly_missing(listing.table)) else listing
    if data.dataset in known.DATASETS and not mentions_column(table, data.file_column):
        return None
    return folders.read_with_table(folder, table, data)


def _given_table(config: Config) -> Path | None:
    location = config.data.metadata
    if location is None:
        return None
    if is_url(location):
        from lightning_clip.data.remote.mirror import Mirror  # its HTTP client is slow to import

        return Mirror(location, config.cache_dir).file()
    if not Path(location).is_file():
        raise UserError(f"{location}: no such metadata file. Check data.metadata.")
    return Path(location)


def _default_root(config: Config, metadata: Path | None) -> Path:
    if config.data.dataset == DEMO:
        return draw_demo(config.cache_dir)
    if config.data.dataset:
        from lightning_clip.data.remote.downloads import download  # likewise

        return download(config.data.dataset, config.data.url, config.cache_dir)
    if metadata:
        return metadata.parent
    raise UserError(NO_IMAGES)
