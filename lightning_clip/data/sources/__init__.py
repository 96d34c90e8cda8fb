"""A reader for each form that `data.root` may have.

A reader takes a `Root`, and the `Files` unless that is a folder. It returns a `Listing`, or None if
the data has another form. The first listing counts. An archive is unpacked, and read as a folder.
To add a form, write its reader in a file here and put it in one of the two lists.
"""

from dataclasses import replace
from pathlib import Path

from lightning_clip.config.run import NO_IMAGES, Config
from lightning_clip.data.archives import several_archives
from lightning_clip.data.layouts import is_columnar
from lightning_clip.data.listing import Listing, file_columns, mostly_missing, warn_left_out
from lightning_clip.data.locations import Files, is_shard, is_url, is_zip
from lightning_clip.data.patients import with_headers
from lightning_clip.data.pixels.dicom import folder_of_index
from lightning_clip.data.sources import class_folders, hugging_face, known, shards, table_of_files
from lightning_clip.data.sources.opening import (
    open_location,
    own_names,
    through_archives,
    without_cache,
)
from lightning_clip.data.sources.root import UNSUPPORTED, Root, tables_beside
from lightning_clip.data.tables import mentions_column
from lightning_clip.utils.errors import UserError, some

FOLDER_READERS = (
    shards.read_packed,
    known.read_official,
    hugging_face.read_evident,
    table_of_files.read_main_table,
    table_of_files.read_other_tables,
    class_folders.read_class_folders,
    shards.read_in_folder,
    hugging_face.read_in_folder,
)
FILE_READERS = (shards.read_named, hugging_face.read_named)  # for a file, a pattern or a URL


def read_listing(config: Config) -> Listing:
    with own_names(config.cache_dir):
        root = _find_root(config)
        opened = open_location(root.location, config.cache_dir, _label_of_samples(root))
        listing = (
            _read_files(opened, root) if isinstance(opened, Files) else _read_any(opened, root)
        )
    source = without_cache(listing.source, config.cache_dir)
    listing = with_headers(replace(listing, source=source), config)
    return replace(listing, left_out=warn_left_out(source, listing.left_out))


def _label_of_samples(root: Root) -> str | None:
    """None if data.metadata labels samples by their keys, as only a shard has them."""
    table = root.given_table
    is_keyed = table and mentions_column(table, "key")
    is_keyed = table and is_keyed and not mentions_column(table, *file_columns(root.data))
    return None if is_keyed else root.data.label_column


def _read_files(files: Files, root: Root) -> Listing:
    for read in FILE_READERS:
        if listing := read(files, root):
            return listing
    if any(map(is_columnar, files.names())):
        raise UserError(
            f"{files.name} has no column of images. If it lists image files, give their folder as "
            "data.root, and the table as data.metadata."
        )
    raise UserError(
        f"{files.name} is neither a folder nor .tar shards, a table or one archive. "
        "Give the images' folder as data.root, and a table as data.metadata."
    )


def _read_any(folders: list[Path], root: Root) -> Listing:
    """The paths of data.metadata may start at any of the folders that wrap an archive's images."""
    for folder in folders:
        listing = _read_folder(replace(root, location=str(folder)))
        if not (
            root.given_table and "_path" in listing.table and len(mostly_missing(listing.table))
        ):
            break
    return listing


def _read_folder(root: Root) -> Listing:
    for read in [table_of_files.read_main_table] if root.is_working_folder else FOLDER_READERS:
        if listing := read(root):
            return listing
    raise UserError(_why_unread(root))


def _find_root(config: Config) -> Root:
    """Without data.root: the known dataset's folder in the cache, or the folder of the table."""
    data, table = config.data, _given_table(config)
    known.check_name(data.dataset)
    path = through_archives(Path(data.root or ""), config.cache_dir)
    if data.root and table_of_files.lists_files(path, data):
        if table:
            raise UserError(
                f"data.root is the table {data.root}, and data.metadata is one too. "
                "Give the images' folder as data.root."
            )
        return Root(str(path.parent), path, config)
    if data.root:
        return Root(folder_of_index(data.root), table, config)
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
    if not (path := through_archives(Path(location), config.cache_dir)).is_file():
        raise UserError(f"{location}: no such metadata file. Check data.metadata.")
    return path


def _why_unread(root: Root) -> str:
    folder, contents = root.folder, root.contents
    if dataset := known.DATASETS.get(root.data.dataset or ""):
        return f"{folder} does not hold {dataset.layout}. {dataset.how_to_get}"
    names = sorted(path.name for path in folder.iterdir())
    if not contents.images and (archives := [n for n in names if is_zip(n) or is_shard(n)]):
        return several_archives(folder, archives)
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
