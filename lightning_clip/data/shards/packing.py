"""The cache's own shards, which hold a copy of each image that a run has needed."""

import tarfile
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any
from uuid import uuid4

import pandas as pd
import pyarrow as pa

from lightning_clip.data.decoding import (
    UnreadableImageError,
    read_file,
)
from lightning_clip.data.shards.in_place import OnRead, addressed_in_place, file_key
from lightning_clip.data.shards.index import (
    ADDRESS_COLUMNS,
    ANY_IMAGE,
    INDEX,
    TEXT_MEMBERS,
    index_entry,
    index_shard,
)
from lightning_clip.data.shards.write import ShardWriter
from lightning_clip.utils.cache import write_entry
from lightning_clip.utils.console import log, progress
from lightning_clip.utils.digests import SEAL, digest, digest_json, read_note, write_note
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.files import PARTIAL
from lightning_clip.utils.versions import part_folder

ReadImages = Callable[[pd.Series], Iterator[tuple[str, bytes]]]  # keys -> each with its bytes


def with_addresses(
    table: pd.DataFrame, source: object, cache_dir: Path, on_read: OnRead | None = None
) -> pd.DataFrame:
    """The table with each image's address, after packing the files that are new or changed.

    `source` names the dataset, whose shards share a folder. `_fault` is the reason why a file could
    not be packed, and is empty for the others.
    """
    table = table.assign(_fault="")
    if "_path" not in table:
        return table
    loose = table["_path"].dropna()
    if are_our_copies(loose, cache_dir):
        return addressed_in_place(table, cache_dir, on_read)
    keys = pd.Series([file_key(Path(path)) for path in loose], loose.index, dtype=str)
    faults, sizes = dict[Any, str](), list[int]()

    def read(new: pd.Series) -> Iterator[tuple[str, bytes]]:
        rows = zip(new.index, loose[new.index], new, strict=True)
        for row, path, key in progress("Packing", len(new), iterable=rows, delay=1):
            try:
                sizes.append(len(data := read_file(Path(path))))
                yield key, data
            except UnreadableImageError as error:
                faults[row] = str(error)

    drop_unfinished(source, cache_dir)
    found = cached_copies(keys, read, source, cache_dir, on_read)
    tell_copied(sizes, cache_dir)
    table.loc[list(faults), "_fault"] = list(faults.values())
    located = found.combine_first(table[table.columns.intersection(ADDRESS_COLUMNS)])
    located = located.fillna({"_shard": "", "_digest": "", "_start": 0, "_end": 0})
    return table.assign(**located.astype({"_start": "int64", "_end": "int64"}))


def are_our_copies(paths: pd.Series, cache_dir: Path) -> bool:
    """The files of an unpacked archive need no further copy."""
    return bool(paths.str.startswith(part_folder(cache_dir, "unpacked").as_posix()).all())


def tell_copied(sizes: list[int], cache_dir: Path) -> None:
    if sizes:
        folder = part_folder(cache_dir, "shards")
        log.info(f"Copied {len(sizes):,} images ({sum(sizes) / 1e6:,.1f} MB) into {folder}")


def cached_copies(
    keys: pd.Series,
    read: ReadImages,
    source: object,
    cache_dir: Path,
    on_read: OnRead | None = None,
) -> pd.DataFrame:
    """The address of each key's image among the cache's shards of `source`.

    `read` is asked for the keys that those lack. One that it leaves out has a null address.
    """
    packed = packed_images(source, cache_dir)
    if len(new := keys[~keys.isin(packed.index)]):
        with Packer(source, cache_dir) as packer:
            for key, data in read(new):
                packer.add(key, data, hashed := digest(data))
                if on_read:
                    on_read(key, data, hashed)
        packed = pd.concat([packed, _addresses_in([*packer.counts], cache_dir)])
    return packed[~packed.index.duplicated()].reindex(keys).set_axis(keys.index)


def packed_images(source: object, cache_dir: Path) -> pd.DataFrame:
    """The addresses in the cache's shards of `source`, by key."""
    return _addresses_in(sorted(_folder(source, cache_dir).glob("*.tar")), cache_dir)


def drop_unfinished(source: object, cache_dir: Path) -> None:
    """Remove the half shards of a killed run. The caller must hold the `source_lock`."""
    for shard in _folder(source, cache_dir).glob(f".*{PARTIAL}"):
        shard.unlink()


class Packer(ShardWriter):
    """New shards of `source`. Each is indexed as it is written, so it need not be read again."""

    def __init__(self, source: object, cache_dir: Path) -> None:
        super().__init__(_folder(source, cache_dir) / f"{uuid4().hex}.tar" for _ in count())
        self.cache_dir = cache_dir
        self.rows: list[dict[str, Any]] = []  # of the open shard

    def add(self, key: str, data: bytes, hashed: str) -> None:
        self.rows.append({"key": key, "_digest": hashed, "size": len(data)})
        self.write({"__key__": key, ANY_IMAGE[1:]: data})

    def on_whole(self, shard: Path) -> None:
        for row, end in zip(self.rows, self.ends, strict=True):
            last = end - -row["size"] % tarfile.BLOCKSIZE  # less the padding
            row |= {"_start": last - row["size"], "_end": last} | dict.fromkeys(TEXT_MEMBERS, "")
        write_entry(index_entry(shard, self.cache_dir), pa.Table.from_pylist(self.rows, INDEX))
        self.rows = []
        super().on_whole(shard)


def _folder(source: object, cache_dir: Path) -> Path:
    return part_folder(cache_dir, "shards") / digest_json(source)


def _addresses_in(shards: list[Path], cache_dir: Path) -> pd.DataFrame:
    """Addresses by key. A damaged shard is removed, to be rebuilt.

    Tar has no checksum for content, so a note beside each shard has that of its images' hashes.
    """
    indexes = [INDEX.empty_table().to_pandas().assign(_shard="")]
    for shard in shards:
        try:
            index, note = index_shard(shard, cache_dir), shard.with_suffix(SEAL)
            found = digest_json(index["_digest"].tolist())
            if not note.exists():  # it is new, or the run that packed it was killed
                write_note(note, found)
            elif read_note(note) != found:
                raise UserError(f"{shard} has changed.")
            indexes.append(index)
        except UserError:
            log.warning("%s: this cached shard is damaged, so its images are packed again.", shard)
            shard.unlink()
    return pd.concat(indexes).set_index("key")[ADDRESS_COLUMNS]
