"""Images to classify or embed: all that the locations hold, whatever labels lie beside them."""

from pathlib import Path

import numpy as np
import pandas as pd

from lightning_clip.config.run import DataConfig
from lightning_clip.config.section import absolute
from lightning_clip.data.decoding import UnreadableImageError, read_file
from lightning_clip.data.listing import paths_under, warn_left_out
from lightning_clip.data.locations import expand, is_shard, is_url, public
from lightning_clip.data.shards.index import WHOLE_FILE
from lightning_clip.data.shards.write import file_key
from lightning_clip.data.sources.root import (
    UNSUPPORTED,
    Contents,
    contents_of,
    is_metadata,
    sort_files,
    tables_in,
)
from lightning_clip.data.sources.shards import ShardSet, find_shards, read_samples
from lightning_clip.data.sources.table_of_files import lists_files, read_files
from lightning_clip.utils.cache import Cache
from lightning_clip.utils.console import progress
from lightning_clip.utils.digests import digest
from lightning_clip.utils.errors import UserError

FILES_PER_NOTE = 8192  # all that a killed run has to read again


def list_unlabelled(
    locations: list[str], cache_dir: Path, data: DataConfig | None = None
) -> pd.DataFrame:
    """`key` and the location columns of `Dataset.table`, for files, folders, tables and URLs.

    Among both files and shards, a row's other location columns are null. A key that several
    locations share gets its folder in front.
    """
    parts, data = list[pd.DataFrame](), data or DataConfig()
    for path in (absolute(str(where)) for where in locations):
        if lists_files(Path(path), data):
            parts.append(read_files(Path(path), data).assign(origin=Path(path).parent.as_posix()))
        else:
            parts += _list(path, cache_dir)
    if not parts:
        raise UserError("No images were given. Name image files, folders or shards.")
    table = pd.concat(parts, ignore_index=True)
    places = [column for column in ("_path", "_shard", "_start") if column in table]
    table = table.drop_duplicates(places, ignore_index=True)
    shared = table["key"].duplicated(keep=False)
    table["key"] = table["key"].mask(shared, table["origin"] + "/" + table["key"])
    return table.drop(columns="origin")


def addressed_in_place(table: pd.DataFrame, cache_dir: Path) -> pd.DataFrame:
    """As `with_addresses`, for files that are read where they lie: one pass is worth no copy."""
    table = table.assign(_fault="")
    if "_path" not in table:
        return table
    paths = table["_path"].dropna()
    digests, faults = _hashes(paths.tolist(), cache_dir)
    files = {"_shard": paths, "_start": 0, "_end": WHOLE_FILE, "_digest": digests, "_fault": faults}
    located = pd.DataFrame(files).combine_first(table[table.columns.intersection([*files])])
    return table.assign(**located.astype({"_start": "int64", "_end": "int64"}))


def _hashes(paths: list[str], cache_dir: Path) -> tuple[np.ndarray, np.ndarray]:
    """Each file's hash, or else why it cannot be read. An unchanged file is read only once."""
    known = Cache(cache_dir, "digests", {"of": "image files"})
    stamps = np.array([file_key(Path(path)) for path in paths], object)
    digests, faults = np.full((2, len(paths)), "", object)
    missing = known.missing(stamps.tolist())
    digests[~missing] = known.read_texts(stamps[~missing].tolist()) or ""

    def note(row: int) -> None:
        try:
            digests[row] = digest(read_file(Path(paths[row])))
        except UnreadableImageError as error:
            faults[row] = str(error)

    new = np.flatnonzero(missing)
    with progress("Reading", len(new), delay=1) as bar:
        for start in range(0, len(new), FILES_PER_NOTE):
            for row in (rows := new[start : start + FILES_PER_NOTE]):
                note(row)
                bar.update()
            if len(read := rows[(digests[rows] != "") & (stamps[rows] != "")]):
                known.append(stamps[read].tolist(), digests[read].tolist())
    return digests, faults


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
