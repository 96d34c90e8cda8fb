"""A reader for each form that `data.root` may have.

A reader takes a `Root` and returns its `Listing`, or None if the data has another form. The first
listing counts. To add a form, write its reader in a file here and put it in one of the two lists.
"""

from dataclasses import replace
from pathlib import Path

from lightning_clip.config.run import NO_IMAGES, Config
from lightning_clip.data.listing import Listing, warn_left_out
from lightning_clip.data.locations import is_url
from lightning_clip.data.sources import class_folders, known, shards, table_of_files
from lightning_clip.data.sources.root import UNSUPPORTED, Root, tables_beside
from lightning_clip.utils.errors import UserError, some

FOLDER_READERS = (
    shards.read_packed,
    known.read_official,
    table_of_files.read_main_table,
    table_of_files.read_other_tables,
    class_folders.read_class_folders,
    shards.read_in_folder,
)
FILE_READERS = (shards.read_named,)  # for a file, a pattern or a URL


def read_listing(config: Config) -> Listing:
    root = _find_root(config)
    is_folder = not is_url(root.location) and root.folder.is_dir()
    for read in FOLDER_READERS if is_folder else FILE_READERS:
        if listing := read(root):
            return replace(listing, left_out=warn_left_out(listing.source, listing.left_out))
    raise UserError(_why_unread(root))


def _find_root(config: Config) -> Root:
    """Without data.root: the known dataset's folder in the cache, or the folder of the table."""
    data, table = config.data, _given_table(config)
    known.check_name(data.dataset)
    if data.root and table_of_files.lists_files(Path(data.root), data):
        if table:
            raise UserError(
                f"data.root is the table {data.root}, and data.metadata is one too. "
                "Give the images' folder as data.root."
            )
        return Root(str(Path(data.root).parent), Path(data.root), config)
    if data.root:
        return Root(data.root, table, config)
    if data.dataset:
        return Root(str(known.folder_of(data.dataset, data.url, config.cache_dir)), table, config)
    if table:
        return Root(str(table.parent), table, config)
    raise UserError(NO_IMAGES)


def _given_table(config: Config) -> Path | None:
    location = config.data.metadata
    if location is None:
        return None
    if is_url(location):
        from lightning_clip.data.remote.mirror import Mirror

        return Mirror(location, config.cache_dir).file()
    if not Path(location).is_file():
        raise UserError(f"{location}: no such metadata file. Check data.metadata.")
    return Path(location)


def _why_unread(root: Root) -> str:
    folder, contents = root.folder, root.contents
    if dataset := known.DATASETS.get(root.data.dataset or ""):
        return f"{folder} does not hold {dataset.layout}. {dataset.how_to_get}"
    if tables := contents.tables + tables_beside(folder):
        return (
            f"{folder} has no metadata.csv or class folders. To take the labels from "
            f"{some(tables)}, set data.metadata, data.file_column and data.label_column."
        )
    if contents.unsupported and not contents.images:
        return (
            f"{folder}: {some(contents.unsupported)} are {UNSUPPORTED}. "
            "Convert them to JPEG or PNG."
        )
    return (
        f"{folder} has no metadata.csv, <split>/<class>/ folders or .tar shards. "
        "Check data.root, set data.metadata, or use classify for images without labels."
    )
