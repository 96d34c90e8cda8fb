"""Writing image files into WebDataset shards, byte for byte."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from stat import S_ISREG
from typing import Any

from lightning_clip.data.images import IMAGE_SUFFIXES, MAX_IMAGE_BYTES, UnreadableImageError
from lightning_clip.data.shards.index import ANY_IMAGE
from lightning_clip.files import replacing

SHARD_SAMPLES = 5000
SHARD_BYTES = 512 * 2**20

Sample = dict[str, Any]


def image_member(path: Path) -> Sample:
    """The file's bytes, under the member suffix that marks them as the sample's image."""
    try:
        status = path.stat()
        if not S_ISREG(status.st_mode):
            raise UnreadableImageError("not a file")
        if status.st_size > MAX_IMAGE_BYTES:
            raise UnreadableImageError(f"over the limit of {MAX_IMAGE_BYTES >> 20} MiB")
        suffix = path.suffix.lower() if path.suffix.lower() in IMAGE_SUFFIXES else ANY_IMAGE
        return {suffix[1:]: path.read_bytes()}
    except OSError as error:
        raise UnreadableImageError(error.strerror) from error


def write_shards(samples: Iterable[Sample], paths: Iterator[Path]) -> dict[Path, int]:
    """Fill as many of `paths` as it takes, each of them whole or not at all. Returns the counts."""
    from webdataset import TarWriter  # imports torch

    counts: dict[Path, int] = {}
    samples = iter(samples)
    for first, path in zip(samples, paths, strict=False):
        with (
            replacing(path) as temporary,
            temporary.open("wb") as file,  # given a name, webdataset may hand it to a shell
            TarWriter(file, encoder=False, mtime=0) as writer,
        ):
            for counts[path], sample in enumerate(chain([first], samples), 1):
                writer.write(sample)
                if counts[path] >= SHARD_SAMPLES or file.tell() >= SHARD_BYTES:
                    break
    return counts
