"""Writing images into shards, and the folder that `pack` exports."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm import tqdm

from lightning_clip.config.run import DataConfig
from lightning_clip.data.decoding import (
    HOW_TO_SKIP,
    IMAGE_SUFFIXES,
    UnreadableImageError,
    as_png,
    name_unreadable,
)
from lightning_clip.data.listing import Listing
from lightning_clip.data.locations import suffix_of
from lightning_clip.data.pixels.dicom import is_dicom
from lightning_clip.data.shards.index import (
    ADDRESS_COLUMNS,
    ANY_IMAGE,
    Source,
    read_source,
    sources_of,
)
from lightning_clip.data.shards.sidecars import PACK_FILE, Pack
from lightning_clip.utils.console import log, progress
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.files import building, replacing
from lightning_clip.utils.versions import PACK_VERSION

SHARD_SAMPLES = 5000
SHARD_BYTES = 512 * 2**20
SIGNATURES = {
    b"\xff\xd8\xff": ".jpg",
    b"\x89PNG": ".png",
}  # for a nameless image, as Parquet may hold

Sample = dict[str, Any]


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


class ShardWriter(ExitStack):
    """A context that fills as many of `paths` as it takes, each of them whole or not at all."""

    def __init__(self, paths: Iterator[Path]) -> None:
        super().__init__()
        self.paths = paths
        self.counts: dict[Path, int] = {}  # of the samples in each whole shard
        self.ends: list[int] = []  # the byte at which each sample of the open shard ends

    def write(self, sample: Sample) -> None:
        if not self.ends:
            self._open(next(self.paths))
        self.tar.write(sample)
        self.ends.append(self.tar.tarstream.offset)
        if len(self.ends) >= SHARD_SAMPLES or self.ends[-1] >= SHARD_BYTES:
            self.close()

    def on_whole(self, shard: Path) -> None:
        self.counts[shard], self.ends = len(self.ends), []

    def _open(self, shard: Path) -> None:
        from webdataset import TarWriter  # imports torch

        self.push(lambda error, *_: None if error else self.on_whole(shard))
        temporary = self.enter_context(replacing(shard))
        file = self.enter_context(temporary.open("wb"))  # webdataset may hand a name to a shell
        self.tar = self.enter_context(TarWriter(file, encoder=False, mtime=0))


def write_shards(samples: Iterable[Sample], paths: Iterator[Path]) -> dict[Path, int]:
    """Returns the samples in each shard."""
    with ShardWriter(paths) as writer:
        for sample in samples:
            writer.write(sample)
    return writer.counts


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
