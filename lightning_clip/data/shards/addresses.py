"""Where an image lies in a shard, so that any rank can read just its own images."""

import io
import tarfile
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from lightning_clip.digests import digest
from lightning_clip.errors import UserError


class Address(NamedTuple):
    """Where an image lies, tar header included, and its hash."""

    shard: str
    start: int
    end: int
    digest: str


ADDRESS_COLUMNS = [f"_{name}" for name in Address._fields]


def addresses(rows: pd.DataFrame) -> list[Address]:
    return list(map(Address._make, zip(*(rows[c].tolist() for c in ADDRESS_COLUMNS), strict=True)))


def read_image(address: Address) -> bytes:
    from webdataset.tariterators import tar_file_iterator  # imports torch

    with Path(address.shard).open("rb") as shard:
        shard.seek(address.start)
        piece = io.BytesIO(shard.read(address.end - address.start))
    try:
        for member in tar_file_iterator(piece, skip_meta=None):
            if digest(member["data"]) == address.digest:
                return member["data"]
    except tarfile.TarError:
        pass
    raise UserError(
        f"{address.shard}: the shard changed while in use. Run the command again, and if this "
        "recurs, first `python -m lightning_clip cache --clear shards indexes`."
    )
