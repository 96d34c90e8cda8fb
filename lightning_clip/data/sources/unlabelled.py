"""Images to classify or embed: all that the locations hold, whatever labels lie beside them."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from lightning_clip.config.run import DataConfig
from lightning_clip.config.section import absolute
from lightning_clip.data.layouts import is_columnar
from lightning_clip.data.listing import paths_under, warn_left_out
from lightning_clip.data.locations import Files, is_zip, public
from lightning_clip.data.patients import only_images
from lightning_clip.data.pixels.dicom import folder_of_index
from lightning_clip.data.sources import hugging_face
from lightning_clip.data.sources.opening import (
    open_location,
    own_names,
    through_archives,
    without_cache,
)
from lightning_clip.data.sources.root import (
    UNSUPPORTED,
    Contents,
    contents_of,
    is_metadata,
    sort_files,
    tables_in,
)
from lightning_clip.data.sources.shards import find_shards, read_samples, shards_among
from lightning_clip.data.sources.table_of_files import lists_files, read_files
from lightning_clip.utils.errors import UserError


def list_unlabelled(
    locations: list[str], cache_dir: Path, data: DataConfig | None = None
) -> pd.DataFrame:
    """`key` and the location columns of `Dataset.table`, for any of the forms of `data.root`.

    Among both files and shards, a row's other location columns are null. A key that several
    locations share gets its folder in front.
    """
    parts, data = list[pd.DataFrame](), data or DataConfig()
    with own_names(cache_dir):
        for where in locations:
            parts += _list(folder_of_index(absolute(str(where))), cache_dir, data)
    if not parts:
        raise UserError("No images were given. Name image files, folders or shards.")
    table = pd.concat(parts, ignore_index=True)
    places = [column for column in ("_path", "_shard", "_start") if column in table]
    table = table.drop_duplicates(places, ignore_index=True)
    shared = table["key"].duplicated(keep=False)
    origins = table["origin"].map(
        {o: without_cache(o, cache_dir) for o in table["origin"].unique()}
    )
    table["key"] = table["key"].mask(shared, origins + "/" + table["key"])
    source = public(str(locations[0])) + " and the rest" * (len(locations) > 1)
    table, left_out = only_images(table, source, cache_dir, data.skip_unreadable)
    warn_left_out(source, left_out)
    return table.drop(columns="origin").reset_index(drop=True)


def _list(location: str, cache_dir: Path, data: DataConfig) -> list[pd.DataFrame]:
    if lists_files(path := through_archives(Path(location), cache_dir), data):
        return [read_files(path, data).assign(origin=path.parent.as_posix())]
    opened = open_location(location, cache_dir)
    if isinstance(opened, Files) and all(map(is_zip, opened.names())):
        return [part for path in opened.paths for part in _list(str(path), cache_dir, data)]
    if isinstance(opened, Files):
        shards, names = shards_among(opened), opened.names()
        # A file that is named outright is taken for an image whatever its suffix.
        is_named = opened.paths == [path] and not (shards.paths or is_columnar(path.name))
        contents = Contents(opened.folder, names) if is_named else sort_files(opened.folder, names)
        is_dataset = not (contents.images or shards.paths)
    else:
        contents, shards = contents_of(opened[0]), find_shards(opened[0])
        is_dataset = hugging_face.is_evident(contents)
        if contents.images and any(map(is_metadata, tables_in(contents.folder))):
            shards = replace(shards, paths=[])  # a tar is the archive that they came in
    parts = [_files(contents.folder, images)] if (images := contents.all_images()) else []
    warn_left_out(location, {UNSUPPORTED: contents.unsupported})
    if shards.paths:
        parts.append(_samples(shards, cache_dir))
    if is_dataset:
        files = replace(hugging_face.files_in(contents), name=shards.name)
        if (rows := hugging_face.images_in(files, data, cache_dir)) is not None:
            parts.append(rows.assign(origin=shards.name))
    if not parts:
        raise UserError(f"{public(location)} holds no images or .tar shards. Check the path.")
    return parts


def _files(folder: Path, names: list[str]) -> pd.DataFrame:
    keys = pd.Series(names, dtype="str")
    return pd.DataFrame(
        {"key": keys, "_path": paths_under(folder, keys), "origin": folder.as_posix()}
    )


def _samples(shards: Files, cache_dir: Path) -> pd.DataFrame:
    table, _ = read_samples(shards, cache_dir)
    return table.drop(columns="shard").assign(origin=shards.name)
