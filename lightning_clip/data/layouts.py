"""Telling which layout data.root has, and reading it."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from lightning_clip.config.run import NO_IMAGES, Config, DataConfig
from lightning_clip.config.section import absolute
from lightning_clip.data import folders, known
from lightning_clip.data.dataset import Listing, file_columns, name_left_out, under
from lightning_clip.data.demo import draw_demo
from lightning_clip.data.folders import (
    UNSUPPORTED,
    Contents,
    above,
    candidates,
    contents_of,
    default_table,
    is_metadata,
    metadata_tables,
    name_unread,
    sort_files,
    tables_in,
)
from lightning_clip.data.labels import is_storage
from lightning_clip.data.locations import expand, is_shard, is_url, public, shards_in, split_in_name
from lightning_clip.data.shards import sidecars
from lightning_clip.data.shards.index import ADDRESS_COLUMNS
from lightning_clip.data.shards.read import ShardSet, find_shards, read_samples, read_shards
from lightning_clip.data.tables import mentions_column
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError, some

DEMO = "demo"


def read_listing(config: Config) -> Listing:
    listing = _read(config)
    return replace(listing, left_out=name_left_out(listing.source, listing.left_out))


def _read(config: Config) -> Listing:
    data = config.data
    metadata = _given_table(config)
    root = data.root or str(_default_root(config, metadata))
    if is_url(root) or not Path(root).is_dir():
        shards = find_shards(root, config.cache_dir)
        if not is_url(root):
            name_unread(shards.folder, tables_in(shards.folder), [metadata])
        return read_shards(shards, metadata, config)
    folder = Path(root)
    is_pack = (folder / sidecars.PACK_FILE).is_file()
    if is_pack:
        table = None if data.dataset in known.DATASETS else metadata  # that one is in their form
    elif official := known.read_official(folder, metadata, data):
        return official
    else:
        table = metadata or default_table(folder)
    if not is_pack and (listing := _read_files(folder, table, data)):
        return listing
    contents = contents_of(folder)
    shards = find_shards(root, config.cache_dir)
    if not (shards.paths or is_pack):
        raise known.not_found(folder, data) or _no_layout(contents)
    name_unread(folder, contents.tables, [table])
    listing = read_shards(shards, table, config)
    loose = {"beside the shards, and not in one": contents.images + contents.unsupported}
    return replace(listing, left_out=listing.left_out | loose)


def _no_layout(contents: Contents) -> UserError:
    if tables := contents.tables + above(contents.folder):
        return UserError(
            f"{contents.folder} has no metadata.csv or class folders. To take the labels from "
            f"{some(tables)}, set data.metadata, data.file_column and data.label_column."
        )
    if contents.unsupported and not contents.images:
        return UserError(
            f"{contents.folder}: {some(contents.unsupported)} are {UNSUPPORTED}. "
            "Convert them to JPEG or PNG."
        )
    return UserError(
        f"{contents.folder} has no metadata.csv, <split>/<class>/ folders or .tar shards. "
        "Check data.root, set data.metadata, or use classify for images without labels."
    )


def _read_files(folder: Path, table: Path | None, data: DataConfig) -> Listing | None:
    """Loose images, unless the folder's data is in shards or should have been an official copy."""
    is_known = data.dataset in known.DATASETS
    if table is None:
        return None if is_known else _without_own_table(contents_of(folder), data)
    has_shards = bool(shards_in(folder))  # they may be the archive that the images came in
    if has_shards and not mentions_column(table, *file_columns(data)):
        return None
    if is_known and not mentions_column(table, data.file_column):
        return None
    rows = folders.read_with_table(folder, table, data)
    if len(folders.mostly_missing(rows)):
        return None if has_shards else Listing(rows, table)
    # Absolute paths need no root, and what lies around their table may be a whole disk.
    if folder == folder.parent or (not data.root and rows["_path"].equals(rows["key"])):
        return Listing(rows, table)
    contents = contents_of(folder)
    name_unread(folder, contents.tables, [table])
    return Listing(rows, table, left_out=folders.unlisted(rows, contents))


def _without_own_table(contents: Contents, data: DataConfig) -> Listing | None:
    """Labels from the tables that list the images, or from the names of folders."""
    folder = contents.folder
    parts = {
        name: part
        for name in candidates(contents, data)
        if (part := folders.read_part(folder, name, data)) is not None
    }
    if own := {name: part for name, part in parts.items() if is_metadata(name)}:
        return _joined(own, contents)
    # Folders have none of the columns that a config may name.
    listing = folders.read_class_folders(contents, DataConfig() if parts else data)
    classes = set(listing.table["label"]) - {""} if listing else set()
    if parts and (len(classes) < 2 or all(map(is_storage, classes)) or _names_columns(data)):
        return _joined(parts, contents)
    if listing is None or (len(classes) < 2 and shards_in(folder)):
        return None
    for name, part in parts.items():
        both = part[["key", "label"]].merge(listing.table[["key", "label"]], on="key")
        pairs = both[both["label_x"] != ""].drop(columns="key").drop_duplicates()
        if not (pairs["label_x"].is_unique and pairs["label_y"].is_unique):
            raise UserError(
                f"{folder / name} and the folders {some(sorted(classes))} give different classes. "
                "Set data.metadata to that table, or move it away to go by the folders."
            )
    name_unread(folder, contents.tables + above(folder), [])
    return listing


def _names_columns(data: DataConfig) -> bool:
    return any(option.endswith("_column") for option in data.model_dump(exclude_defaults=True))


def _joined(parts: dict[str, pd.DataFrame], contents: Contents) -> Listing:
    """Tables that each list some of the images, such as one for each split."""
    folder = contents.folder
    owners = pd.concat(
        part[["_path"]].drop_duplicates().assign(table=n) for n, part in parts.items()
    )
    if len(rivals := owners["table"][owners["_path"].duplicated(keep=False)].unique()):
        raise UserError(
            f"{folder}: {some(rivals)} list the same images. Set data.metadata to one of them."
        )
    # Beside train.csv may lie a sample_submission.csv, whose labels are made up.
    odd = [name for name in parts if not (split_in_name(name) or is_metadata(name))]
    if odd and len({Path(name).name for name in parts}) > 1:
        raise UserError(
            f"{folder}: {some(parts)} each list some images. Set data.metadata to one of them, "
            "or name each after its split, as in train.csv and test.csv."
        )
    rows = pd.concat(parts.values(), ignore_index=True).fillna("")
    rows = folders.with_named_splits(rows.drop(columns="_split"), rows["_split"])
    log.info(f"{folder}: the labels are read from {some(parts)}.")
    name_unread(folder, contents.tables, [folder / name for name in parts])
    source = folder / next(iter(parts)) if len(parts) == 1 else folder
    return Listing(rows, source, left_out=folders.unlisted(rows, contents))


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


def _default_root(config: Config, metadata: Path | None) -> Path:
    if config.data.dataset == DEMO:
        return draw_demo(config.cache_dir)
    if config.data.dataset:
        from lightning_clip.data.remote.downloads import download

        return download(config.data.dataset, config.data.url, config.cache_dir)
    if metadata:
        return metadata.parent
    raise UserError(NO_IMAGES)


def load_unlabelled(locations: list[str], cache_dir: Path) -> pd.DataFrame:
    """`key` and the location columns of `Dataset.table`, for files, folders, patterns and URLs.

    Among both files and shards, a row's other location columns are null. A key that several
    locations share gets its folder in front.
    """
    parts = [part for where in locations for part in _list(absolute(str(where)), cache_dir)]
    if not parts:
        raise UserError("No images were given. Name image files, folders or shards.")
    table = pd.concat(parts, ignore_index=True)
    places = [column for column in ("_path", "_shard", "_start") if column in table]
    table = table.drop_duplicates(places, ignore_index=True)
    shared = table["key"].duplicated(keep=False)
    table["key"] = table["key"].mask(shared, table["origin"] + "/" + table["key"])
    return table.drop(columns="origin")


def _list(location: str, cache_dir: Path) -> list[pd.DataFrame]:
    path = Path(location)
    if is_url(location):
        return [_samples(find_shards(location, cache_dir), cache_dir)]
    if path.is_dir():
        contents, shards = contents_of(path), find_shards(location, cache_dir)
        if contents.images and metadata_tables(path):  # a tar is the archive that they came in
            shards = ShardSet(location, path, [])
    else:
        folder, files = expand(path)
        names = [file.relative_to(folder).as_posix() for file in files]
        # A file that is named outright is taken for an image whatever its suffix.
        is_named = files == [path] and not is_shard(path.name)
        contents = Contents(folder, names) if is_named else sort_files(folder, names)
        shards = ShardSet(location, folder, [file for file in files if is_shard(file.name)])
    images = contents.all_images()
    name_left_out(location, {UNSUPPORTED: contents.unsupported})
    if not (images or shards.paths):
        raise UserError(f"{public(location)} holds no images or .tar shards. Check the path.")
    parts = [_samples(shards, cache_dir)] if shards.paths else []
    return [_files(shards.folder, images), *parts] if images else parts


def _files(folder: Path, names: list[str]) -> pd.DataFrame:
    keys = pd.Series(names, dtype="str")
    return pd.DataFrame({"key": keys, "_path": under(folder, keys), "origin": folder.as_posix()})


def _samples(shards: ShardSet, cache_dir: Path) -> pd.DataFrame:
    table = read_samples(shards, cache_dir).table
    return table[["key", *ADDRESS_COLUMNS]].assign(origin=shards.name)
