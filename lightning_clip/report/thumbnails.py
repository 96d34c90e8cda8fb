"""Small copies of the images as the model saw them, to embed in a page."""

import time
from base64 import b64encode
from collections.abc import Callable, Sequence
from io import BytesIO

from PIL.Image import Image

from lightning_clip.report.examples import PER_STRIP, Strip

SIDE = 160
REFERENCE_SIDE = 64
SECONDS = 1.5
BYTES = 2_500_000


def thumbnails(
    picture: Callable[[int], Image], strips: Sequence[Strip]
) -> dict[tuple[int, int], str]:
    """Data URIs by (row, side), as many as fit the time and the size allowed.

    Large or remote images are slow to read, so every strip gets one before any gets a second.
    """
    wanted = [
        key
        for place in range(PER_STRIP)
        for strip in strips
        for example in strip.examples[place : place + 1]
        for key in [(example.row, SIDE), *((row, REFERENCE_SIDE) for row in example.references)]
    ]
    found: dict[tuple[int, int], str] = {}
    deadline, size = time.monotonic() + SECONDS, 0
    for row, side in wanted:
        if time.monotonic() > deadline or size > BYTES:
            break
        if (row, side) not in found:
            try:
                found[row, side] = _data_uri(picture(row), side)
            except (OSError, ValueError):  # gone since it was encoded; its scores still stand
                continue
        size += len(found[row, side])
    return found


def _data_uri(image: Image, side: int) -> str:
    small, buffer = image.convert("RGB"), BytesIO()
    small.thumbnail((side, side))
    small.save(buffer, "JPEG", quality=70)
    return f"data:image/jpeg;base64,{b64encode(buffer.getvalue()).decode()}"
