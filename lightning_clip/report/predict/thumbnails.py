"""Small copies of the images as the model saw them, to embed in a page."""

import time
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from io import BytesIO
from itertools import zip_longest

from PIL.Image import Image

from lightning_clip.report.predict.examples import Strip

SIDE = 160
REFERENCE_SIDE = 64
SECONDS = 1.5
BYTES = 2_500_000


def thumbnails(
    picture: Callable[[int], Image], strips: Sequence[Strip]
) -> dict[tuple[int, int], str]:
    """Data URIs by (row, side), as many as fit the time and the size allowed."""
    found: dict[tuple[int, int], str] = {}
    deadline, size = time.monotonic() + SECONDS, 0
    for row, side in _in_turns(strips):
        if time.monotonic() > deadline or size > BYTES:
            break
        if (row, side) not in found:
            try:
                found[row, side] = _data_uri(picture(row), side)
            except (OSError, ValueError):  # gone since it was encoded; its scores still stand
                continue
        size += len(found[row, side])
    return found


def _in_turns(strips: Sequence[Strip]) -> Iterator[tuple[int, int]]:
    """Rows and sides. Images may be slow to read, so each strip gets one before any gets two."""
    for turn in zip_longest(*(strip.examples for strip in strips)):
        for example in filter(None, turn):
            yield example.row, SIDE
            yield from ((row, REFERENCE_SIDE) for row in example.references)


def _data_uri(image: Image, side: int) -> str:
    small, buffer = image.convert("RGB"), BytesIO()
    small.thumbnail((side, side))
    small.save(buffer, "JPEG", quality=70)
    return f"data:image/jpeg;base64,{b64encode(buffer.getvalue()).decode()}"
