"""Writing images into shards: the cache's own, and those that `pack` exports."""

import json
import tarfile
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, starmap
from pathlib import Path
from typing import Any
from uuid import uuid4

import pandas as pd
import pyarrow as pa
from tqdm import tqdm

from lightning_clip.config.run import DataConfig
from lightning_clip.data.decoding import (
    HOW_TO_SKIP,
    IMAGE_SUFFIXES,
    UnreadableImageError,
    as_png,
    name_unreadable,
    read_file,
)
from lightning_clip.data.listing import Listing
from lightning_clip.data.locations import suffix_of
from lightning_clip.data.pixels.dicom import is_dicom
from lightning_clip.data.shards.in_place import OnRead, addressed_in_place, file_key
from lightning_clip.data.shards.index import (
    ADDRESS_COLUMNS,
    ANY_IMAGE,
    INDEX,
    TEXT_MEMBERS,
    Source,
    index_entry,
    index_shard,
    read_source,
    sources_of,
)
from lightning_clip.data.shards.sidecars import PACK_FILE, Pack
from lightning_clip.utils.cache import write_entry
from lightning_clip.utils.console import log, progress
from lightning_clip.utils.digests import SEAL, digest, digest_json, read_note, write_note
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.files import building, replacing
from lightning_clip.utils.versions import PACK_VERSION, part_folder

SHARD_SAMPLES = 5000
SHARD_BYTES = 512 * 2**20
SIGNATURES = {
    b"\xff\xd8\xff": ".jpg",
    b"\x89PNG": ".png",
}  # for a nameless image, as Parquet may hold

Sample = dict[str, Any]
ReadImages = Callable[[pd.Series], Iterator[tuple[str, bytes]]]  # keys -> each with its bytes


def image_member(image: Source, name: str = "") -> Sample:
    """Its bytes, under the member suffix that marks them as the sample's image."""
    data = read_source(image)
    suffix = suffix_of(image.name if isinstance(image, Path) else name)
    if suffix not in IMAGE_SUFFIXES:
        suffix = next((s for start, s in SIGNATURES.items() if data.startswith(start)), ANY_IMAGE)
    return {suffix[1:]: data}


def without_header(member: Sample) -> Sample:
    """Shards are passed on, so a DICOM file becomes a PNG of its picture."""
    (data,) = member.values()
    return {"png": as_png(data)} if is_dicom(data) else member


def write_shards(samples: Iterable[Sample], paths: Iterator[Path]) -> dict[Path, int]:
    """Fill as many of `paths` as it takes, each of them whole or not at all. Returns the counts."""
    samples = iter(samples)
    return {
        path: len(_write_shard(chain([first], samples), path))
        for first, path in zip(samples, paths, strict=False)
    }


def _write_shard(samples: Iterator[Sample], path: Path) -> list[int]:
    """Take samples until the shard is full. Returns the byte at which each one ends."""
    from webdataset import TarWriter  # imports torch

    ends = []
    with (
        replacing(path) as temporary,
        temporary.open("wb") as file,  # given a name, webdataset may hand it to a shell
        TarWriter(file, encoder=False, mtime=0) as writer,
    ):
        for sample in samples:
            writer.write(sample)
            ends.append(writer.tarstream.offset)
            if len(ends) >= SHARD_SAMPLES or ends[-1] >= SHARD_BYTES:
                break
    return ends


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
    if loose.str.startswith(part_folder(cache_dir, "unpacked").as_posix()).all():
        return addressed_in_place(table, cache_dir, on_read)  # they are our copies already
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

    found = cached_copies(keys, read, source, cache_dir, on_read)
    tell_copied(sizes, cache_dir)
    table.loc[list(faults), "_fault"] = list(faults.values())
    located = found.combine_first(table[table.columns.intersection(ADDRESS_COLUMNS)])
    located = located.fillna({"_shard": "", "_digest": "", "_start": 0, "_end": 0})
    return table.assign(**located.astype({"_start": "int64", "_end": "int64"}))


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
    folder = part_folder(cache_dir, "shards") / digest_json(source)
    packed = _addresses_in(sorted(folder.glob("*.tar")), cache_dir)
    if len(new := keys[~keys.isin(packed.index)]):
        shards = _pack(read(new), folder, cache_dir, on_read)
        packed = pd.concat([packed, _addresses_in(shards, cache_dir)])
    return packed[~packed.index.duplicated()].reindex(keys).set_axis(keys.index)


def _pack(
    images: Iterator[tuple[str, bytes]], folder: Path, cache_dir: Path, on_read: OnRead | None
) -> list[Path]:
    """New shards. Each is indexed as it is written, so that it need not be read again."""
    rows: list[dict[str, Any]] = []

    def sample(key: str, data: bytes) -> Sample:
        rows.append({"key": key, "_digest": digest(data), "size": len(data)})
        if on_read:
            on_read(key, data, rows[-1]["_digest"])
        return {"__key__": key, ANY_IMAGE[1:]: data}

    shards, samples = [], starmap(sample, images)
    for first in samples:
        shards.append(shard := folder / f"{uuid4().hex}.tar")
        for row, end in zip(rows, _write_shard(chain([first], samples), shard), strict=True):
            last = end - -row["size"] % tarfile.BLOCKSIZE  # less the padding
            row |= {"_start": last - row["size"], "_end": last} | dict.fromkeys(TEXT_MEMBERS, "")
        write_entry(index_entry(shard, cache_dir), pa.Table.from_pylist(rows, INDEX))
        rows.clear()
    return shards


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


def export(listing: Listing, output: Path, data: DataConfig) -> dict[str, int]:
    """Make the folder `output`, whole or not at all. Returns the images in each shard."""
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise UserError(f"{output} exists and is not empty. Remove it, or choose another --output.")
    with building(output.resolve()) as staged:
        counts, faults = _write_splits(listing, staged)
        if faults and not (data.skip_unreadable and counts):
            raise UserError(f"{name_unreadable(faults)} {HOW_TO_SKIP}")
        if faults:
            log.warning("%s They are left out.", name_unreadable(faults))
        columns = data.columns
        if listing.bins.get(columns.get("attribute", "")):  # its numbers are a further column
            del columns["attribute"]
        pack = Pack(
            version=PACK_VERSION,
            classes=listing.classes,
            attributes=listing.attributes,
            bins=listing.bins,
            columns=columns,
            shards=counts,
        )
        (staged / PACK_FILE).write_text(pack.model_dump_json(indent=1), "utf-8")
        if output.exists():
            output.rmdir()
    return counts


def _write_splits(listing: Listing, folder: Path) -> tuple[dict[str, int], dict[str, str]]:
    counts: dict[Path, int] = {}
    faults: dict[str, str] = {}
    with progress("Packing", len(listing.table), delay=1) as bar:
        for split, rows in listing.table.groupby("split"):
            names = (folder / f"{split}/{number:06d}.tar" for number in count())
            counts |= write_shards(_samples(rows, listing.classes, faults, bar), names)
    return {path.relative_to(folder).as_posix(): n for path, n in counts.items()}, faults


def _samples(
    rows: pd.DataFrame, classes: list[str], faults: dict[str, str], bar: tqdm
) -> Iterator[Sample]:
    """Keys are row numbers, since webdataset ends a key at its first dot."""
    indices = {name: {"cls": str(index).encode()} for index, name in enumerate(classes)}
    fields = rows.drop(columns=["_path", *ADDRESS_COLUMNS], errors="ignore").fillna("")
    for number, source, row in zip(
        rows.index, sources_of(rows), fields.to_dict("records"), strict=True
    ):
        bar.update()
        try:
            image = without_header(image_member(source, row["key"]))
        except UnreadableImageError as error:
            faults[row["key"]] = str(error)
        else:
            labels = {"json": json.dumps(row).encode(), **indices.get(row["label"], {})}
            yield {"__key__": f"{number:09d}", **image, **labels}
