"""The cache's own shards of a dataset that came as loose files."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import pandas as pd

from lightning_clip.cache_layout import part_folder
from lightning_clip.console import log, progress
from lightning_clip.data.images import UnreadableImageError
from lightning_clip.data.shards.addresses import ADDRESS_COLUMNS
from lightning_clip.data.shards.index import INDEX, index_shard
from lightning_clip.data.shards.write import Sample, image_member, write_shards
from lightning_clip.digests import SEAL, digest_json, is_intact, seal, stamp
from lightning_clip.errors import UserError


def with_addresses(table: pd.DataFrame, source: object, cache_dir: Path) -> pd.DataFrame:
    """The table with each image's address, after packing the files that are new or changed.

    `source` names the dataset, whose shards share a folder. `_fault` is the reason why a file could
    not be packed, and is empty for the others.
    """
    table = table.assign(_fault="")
    if "_path" not in table:
        return table
    loose = table["_path"].dropna()
    folder = part_folder(cache_dir, "shards") / digest_json(source)
    keys = pd.Series([_key(Path(path)) for path in loose], loose.index, dtype=str)
    packed = _addresses_in(sorted(folder.glob("*.tar")), cache_dir)
    if len(new := keys[~keys.isin(packed.index)]):
        shards, faults = _pack(loose[new.index], new, folder)
        table.loc[list(faults), "_fault"] = list(faults.values())
        packed = pd.concat([packed, _addresses_in(shards, cache_dir)])
    found = packed[~packed.index.duplicated()].reindex(keys).set_axis(loose.index)
    located = found.combine_first(table[table.columns.intersection(ADDRESS_COLUMNS)])
    located = located.fillna({"_shard": "", "_digest": "", "_start": 0, "_end": 0})
    return table.assign(**located.astype({"_start": "int64", "_end": "int64"}))


def _key(path: Path) -> str:
    with suppress(OSError):
        return stamp(path)
    return ""  # never packed; reading the file gives the reason


def _pack(paths: pd.Series, keys: pd.Series, folder: Path) -> tuple[list[Path], dict[Any, str]]:
    """The new shards, and for each row that could not be read, the reason."""
    faults: dict[Any, str] = {}

    def samples() -> Iterator[Sample]:
        rows = zip(paths.index, paths, keys, strict=True)
        for row, path, key in progress("Packing", len(paths), iterable=rows, delay=1):
            try:
                yield {"__key__": key, **image_member(Path(path))}
            except UnreadableImageError as error:
                faults[row] = str(error)

    names = iter(lambda: folder / f"{uuid4().hex}.tar", None)
    if written := write_shards(samples(), names):
        megabytes = sum(path.stat().st_size for path in written) / 1e6
        log.info(f"Copied {sum(written.values()):,} images ({megabytes:,.1f} MB) into {folder}")
    return list(written), faults


def _addresses_in(shards: list[Path], cache_dir: Path) -> pd.DataFrame:
    """Addresses by key. A damaged shard is removed, to be rebuilt."""
    indexes = [INDEX.empty_table().to_pandas().assign(_shard="")]
    for shard in shards:
        if not shard.with_suffix(SEAL).exists():  # it is new, or the run that packed it was killed
            seal(shard, cache_dir)
        try:
            if not is_intact(shard, cache_dir):
                raise UserError(f"{shard} has changed.")
            indexes.append(index_shard(shard, cache_dir))
        except UserError:
            log.warning("%s: this cached shard is damaged, so its images are packed again.", shard)
            shard.unlink()
    return pd.concat(indexes).set_index("key")[ADDRESS_COLUMNS]
