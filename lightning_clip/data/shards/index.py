"""Where each image lies in a shard, with the checks for damage that `webdataset` leaves out.

A shard is walked once, to check it and to note each image's byte range and hash. After that any
rank reads just its own images, so one huge shard splits and resumes as well as many small ones.
"""

import gzip
import io
import os
import shutil
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import pandas as pd
import pyarrow as pa

from lightning_clip.data.decoding import (
    IMAGE_SUFFIXES,
    MAX_IMAGE_BYTES,
    UnreadableImageError,
    read_file,
)
from lightning_clip.utils.cache import read_entry, write_entry
from lightning_clip.utils.console import log
from lightning_clip.utils.digests import digest, is_intact, seal, stamp
from lightning_clip.utils.errors import UserError, some
from lightning_clip.utils.files import replacing
from lightning_clip.utils.versions import part_folder

TEXT_MEMBERS = ("cls", "txt", "json")
MAX_TEXT_BYTES = 16 * 2**20
ANY_IMAGE = ".img"  # for a packed file whose own suffix does not say that it is an image
WHOLE_FILE = -1  # the end of an address whose `shard` is itself the image's file
INDEX = pa.schema(
    [(name, pa.string()) for name in ("key", "_digest", *TEXT_MEMBERS)]
    + [("_start", pa.int64()), ("_end", pa.int64())]
)


class Address(NamedTuple):
    """Where an image's bytes lie, and their hash."""

    shard: str
    start: int
    end: int
    digest: str


ADDRESS_COLUMNS = [f"_{name}" for name in Address._fields]
Source = Path | Address


def index_shard(path: Path, cache_dir: Path) -> pd.DataFrame:
    """One row per sample: its key, its address columns, and the text of its cls, txt and json."""
    entry = index_entry(path, cache_dir)
    try:
        plain = _decompressed(path, cache_dir) if path.suffix in (".gz", ".tgz") else path
        if (index := read_entry(entry, INDEX.names)) is None:
            index = pa.Table.from_pylist(list(_walk(plain, path)), INDEX)
            write_entry(entry, index)
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise UserError(
            f"{path}: the shard is damaged ({error}). Copy or pack it again."
        ) from error
    if not len(index):
        log.warning("%s: the shard holds no samples.", path)
    return index.to_pandas().assign(_shard=str(plain))


def index_entry(shard: Path, cache_dir: Path) -> Path:
    return part_folder(cache_dir, "indexes") / f"{stamp(shard)}.parquet"


def addresses(rows: pd.DataFrame) -> list[Address]:
    return list(map(Address._make, zip(*(rows[c].tolist() for c in ADDRESS_COLUMNS), strict=True)))


def sources_of(rows: pd.DataFrame) -> Sequence[Source]:
    """Each row's file, or else its address."""
    return list(map(Path, rows["_path"].tolist())) if "_path" in rows else addresses(rows)


def read_source(source: Source) -> bytes:
    return read_image(source) if isinstance(source, Address) else read_file(source)


def read_image(address: Address) -> bytes:
    if address.end == WHOLE_FILE:
        if digest(data := read_file(Path(address.shard))) != address.digest:
            raise UnreadableImageError("it changed while in use")
        return data
    with open(address.shard, "rb") as shard:  # noqa: PTH123
        shard.seek(address.start)
        if digest(data := shard.read(address.end - address.start)) == address.digest:
            return data
    raise UserError(
        f"{address.shard}: the shard changed while in use. Run the command again, and if this "
        "recurs, first `python -m lightning_clip cache --clear shards indexes`."
    )


def _decompressed(path: Path, cache_dir: Path) -> Path:
    """A plain copy, since gzip cannot be read from the middle."""
    plain = part_folder(cache_dir, "shards") / "decompressed" / f"{stamp(path)}.tar"
    if not is_intact(plain, cache_dir):
        with gzip.open(path) as source, replacing(plain) as temporary, temporary.open("wb") as copy:
            shutil.copyfileobj(source, copy)
        seal(plain, cache_dir)
    return plain


class _BoundedReader(io.BufferedReader):
    """tarfile reads an extended header whole, whatever size it claims."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size and size > MAX_IMAGE_BYTES:
            raise tarfile.ReadError(f"a header claims {size:,} bytes")
        return super().read(size)


def _walk(plain: Path, path: Path) -> Iterator[dict[str, Any]]:
    """`plain` is `path`, decompressed if need be."""
    from webdataset.tariterators import group_by_keys  # imports torch

    def refuse(error: Exception) -> bool:
        name = str(error.args[0]).partition(": duplicate")[0]
        raise UserError(f"{path}: the member {name!r} occurs twice. Rename one.") from error

    with _BoundedReader(io.FileIO(plain)) as file, tarfile.open(fileobj=file, mode="r:") as tar:
        for sample in group_by_keys(members_of(tar), handler=refuse):
            members = {name: m for name, m in sample.items() if isinstance(m, tarfile.TarInfo)}
            yield _describe(path, tar, sample["__key__"], members)
        check_end(file, tar.offset)


def members_of(tar: tarfile.TarFile) -> Iterator[dict[str, Any]]:
    """Headers in the form that `group_by_keys` takes, without the hidden files of macOS."""
    while (member := tar.next()) is not None:
        tar.members.clear()  # type: ignore[attr-defined]
        if not member.isdir() and not PurePosixPath(member.name).name.startswith("."):
            yield {"fname": member.name.removeprefix("./"), "data": member, "__url__": ""}


def _describe(
    path: Path, tar: tarfile.TarFile, key: str, members: dict[str, tarfile.TarInfo]
) -> dict[str, Any]:
    def read(member: tarfile.TarInfo, limit: int) -> bytes:
        if member.size > limit:
            raise UserError(f"{path}: {member.name!r} is over the limit of {limit >> 20} MiB.")
        if member.issparse():
            raise UserError(f"{path}: {member.name!r} is stored with holes. Use tar without -S.")
        if not member.isreg():
            raise UserError(f"{path}: {member.name!r} is a link. Use tar -h --hard-dereference.")
        return tar.extractfile(member).read()  # type: ignore[union-attr]

    images = [member for name, member in members.items() if _is_image(name)]
    if len(images) != 1:
        if not images and tar.offset >= os.fstat(tar.fileobj.fileno()).st_size:  # type: ignore[attr-defined]
            raise tarfile.ReadError(f"it ends inside sample {key!r}")
        raise UserError(
            f"{path}: sample {key!r} needs one image and has the members {some(members)}. "
            "A key ends at the first dot, and its members must lie together (tar --sort=name)."
        )
    image = images[0]
    return {
        "key": key.encode(errors="backslashreplace").decode(),
        "_digest": digest(read(image, MAX_IMAGE_BYTES)),
        "_start": image.offset_data,
        "_end": image.offset_data + image.size,
    } | {
        name: read(members[name], MAX_TEXT_BYTES).decode("utf-8-sig", "replace")
        if name in members
        else ""
        for name in TEXT_MEMBERS
    }


def _is_image(name: str) -> bool:
    suffix = "." + name.rpartition(".")[2].lower()
    return suffix in IMAGE_SUFFIXES or suffix == ANY_IMAGE


def check_end(file: IO[bytes], offset: int, blocks: int = 2) -> None:
    """tarfile stops in silence at a cut, at a corrupt header and at the end of a first archive."""
    file.seek(offset)
    if len(tail := file.read(2**20)) < blocks * tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it is cut short: the end-of-archive marker is missing")
    while tail:
        if tail.strip(b"\0"):
            raise tarfile.ReadError(f"a corrupt header or a second archive follows byte {offset}")
        tail = file.read(2**20)
