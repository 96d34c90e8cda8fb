"""Images to classify or embed: all that the locations hold, whatever labels lie beside them."""

from pathlib import Path

import pandas as pd

from lightning_clip.config.section import absolute
from lightning_clip.data.listing import paths_under, warn_left_out
from lightning_clip.data.locations import expand, is_shard, is_url, public
from lightning_clip.data.sources.root import (
    UNSUPPORTED,
    Contents,
    contents_of,
    is_metadata,
    sort_files,
    tables_in,
)
from lightning_clip.data.sources.shards import ShardSet, find_shards, read_samples
from lightning_clip.utils.errors import UserError


def list_unlabelled(locations: list[str], cache_dir: Path) -> pd.DataFrame:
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
        if contents.images and any(map(is_metadata, tables_in(path))):
            shards = ShardSet(location, path, [])  # a tar is the archive that they came in
    else:
        folder, files = expand(path)
        names = [file.relative_to(folder).as_posix() for file in files]
        # A file that is named outright is taken for an image whatever its suffix.
        is_named = files == [path] and not is_shard(path.name)
        contents = Contents(folder, names) if is_named else sort_files(folder, names)
        shards = ShardSet(location, folder, [file for file in files if is_shard(file.name)])
    images = contents.all_images()
    warn_left_out(location, {UNSUPPORTED: contents.unsupported})
    if not (images or shards.paths):
        raise UserError(f"{public(location)} holds no images or .tar shards. Check the path.")
    parts = [_samples(shards, cache_dir)] if shards.paths else []
    return [_files(shards.folder, images), *parts] if images else parts


def _files(folder: Path, names: list[str]) -> pd.DataFrame:
    keys = pd.Series(names, dtype="str")
    return pd.DataFrame(
        {"key": keys, "_path": paths_under(folder, keys), "origin": folder.as_posix()}
    )


def _samples(shards: ShardSet, cache_dir: Path) -> pd.DataFrame:
    table, _ = read_samples(shards, cache_dir)
    return table.drop(columns="shard").assign(origin=shards.name)
