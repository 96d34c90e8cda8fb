"""A dataset as shards that stand alone: each image with its labels, one folder per split."""

import json
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import pandas as pd
from tqdm import tqdm

from lightning_clip.config.data import DataConfig
from lightning_clip.console import log, progress
from lightning_clip.data.images import HOW_TO_SKIP, UnreadableImageError, name_unreadable
from lightning_clip.data.listing import ROLES, Listing
from lightning_clip.data.shards.sidecars import PACK_FILE, PACK_VERSION, Pack
from lightning_clip.data.shards.write import Sample, image_member, write_shards
from lightning_clip.errors import UserError
from lightning_clip.files import building


def export(listing: Listing, output: Path, data: DataConfig) -> dict[str, int]:
    """Make the folder `output`, whole or not at all. Returns the images in each shard."""
    if "_path" not in listing.table:
        raise UserError(f"{listing.source} is in shards already. Use it as data.root.")
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise UserError(f"{output} exists and is not empty. Remove it, or choose another --output.")
    with building(output.resolve()) as staged:
        counts, faults = _write_splits(listing, staged)
        if faults and not (data.skip_unreadable and counts):
            raise UserError(f"{name_unreadable(faults)} {HOW_TO_SKIP}")
        if faults:
            log.warning("%s They are left out.", name_unreadable(faults))
        pack = Pack(
            version=PACK_VERSION,
            classes=listing.classes,
            attributes=listing.attributes,
            columns={role: getattr(data, f"{role}_column") for role in ROLES},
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
    fields = rows.drop(columns="_path").fillna("").to_dict("records")
    for number, path, row in zip(rows.index, rows["_path"], fields, strict=True):
        bar.update()
        try:
            image = image_member(Path(path))
        except UnreadableImageError as error:
            faults[row["key"]] = str(error)
        else:
            labels = {"json": json.dumps(row).encode(), **indices.get(row["label"], {})}
            yield {"__key__": f"{number:09d}", **image, **labels}
