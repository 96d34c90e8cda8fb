"""Whether two images are one picture, told by their pixels.

Saving and resizing add fine noise that averages out. Another exposure of the same scene differs
in its shading, which does not. Another picture on the same background differs in some detail.
"""

import io
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from lightning_clip.data.images import decode

THUMBNAIL = 16  # pixels a side; every image is squashed to a square
SHADING, DETAIL = 64, 256  # the sizes at which those two are compared
# Each limit lies between copies and the nearest distinct images. benchmarks/job/copies.py checks.
MAX_SHADING, MAX_COLOUR, MIN_CORRELATION = 0.115, 10, 0.5
MAX_DETAIL, MAX_RESIZED_DETAIL = 0.35, 0.6
UNKNOWN_STEP = 24  # for formats that lose information without saying how much
LOSSY_FORMATS = ("WEBP", "AVIF", "GIF", "JPEG2000")


def thumbnail(data: bytes) -> np.ndarray:
    """[THUMBNAIL, THUMBNAIL] grey levels."""
    return np.asarray(_squashed(data, THUMBNAIL, "L")[0])


@dataclass
class Pixels:
    """As much of an image as a comparison needs."""

    planes: np.ndarray  # [3, DETAIL, DETAIL], uint8: brightness and two colour differences
    size: tuple[int, int]  # of the image itself
    step: float  # by which its format rounded the brightness of a block, in JPEG's units

    @classmethod
    def of(cls, data: bytes) -> "Pixels":
        image, size = _squashed(data, DETAIL, "RGB")
        with Image.open(io.BytesIO(data)) as file:
            tables = getattr(file, "quantization", None)
            step = (
                tables[min(tables)][0] if tables else UNKNOWN_STEP * (file.format in LOSSY_FORMATS)
            )
        return cls(np.moveaxis(np.asarray(image.convert("YCbCr")), 2, 0).copy(), size, step)

    @cached_property
    def blocks(self) -> np.ndarray:
        """[3, 64, 64]: for each plane, 8 x 8 blocks of 8 x 8 pixels."""
        return np.stack([_blocks(self.plane(index, SHADING), 8) for index in range(3)])

    @cached_property
    def is_flat(self) -> np.ndarray:
        """[64]: blocks in which all pixels are rounded alike, so that no error averages out."""
        return (np.abs(np.diff(self.blocks[0])) < 0.05).mean(1) > 0.4

    def details(self, side: int) -> np.ndarray:
        """[blocks, 16]: the brightness at about that size, in blocks of 4 x 4 pixels."""
        return _blocks(self.plane(0, int(np.clip(side // 4 * 4, 4, DETAIL))), 4)

    def plane(self, index: int, side: int) -> np.ndarray:
        levels = Image.fromarray(self.planes[index]).convert("F")
        return np.asarray(levels.resize((side, side), Image.Resampling.BILINEAR))


def are_one_picture(first: Pixels, second: Pixels) -> bool:
    return all(agree(first, second) for agree in (_in_shading, _in_colour, _in_detail))


def _in_shading(first: Pixels, second: Pixels) -> bool:
    """The blocks' means differ by little, against the noise within them."""
    difference, *colour_errors = first.blocks - second.blocks
    difference -= difference.mean().clip(-0.5, 0.5)  # some programs round down
    contrast = np.minimum(first.blocks[0].std(1), second.blocks[0].std(1))
    # Errors at edges and in colours are clipped at black and white, and then shift the mean.
    clipping = contrast / 45 + np.abs(colour_errors).mean((0, 2)) / 4
    aliasing = (12 + contrast) / min(*first.size, *second.size) * (first.size != second.size)
    allowed = (first.step + second.step) / 128 + clipping + aliasing
    excess = (np.abs(difference.mean(1)) - allowed) / (difference.std(1) + 0.3)
    return bool(np.mean(excess.clip(0, 0.6) * ~(first.is_flat | second.is_flat)) < MAX_SHADING)


def _in_colour(first: Pixels, second: Pixels) -> bool:
    side = int(np.clip(min(*first.size, *second.size) // 16, 2, 8))
    gaps = (np.abs(first.plane(index, side) - second.plane(index, side)) for index in (1, 2))
    return all(gap.max() < MAX_COLOUR for gap in gaps)


def _in_detail(first: Pixels, second: Pixels) -> bool:
    """The 4 x 4 blocks show the same pattern, and none differs by much against its contrast."""
    side, limit = min(*first.size, *second.size), MAX_DETAIL
    one, other = (pixels.details(max(side // 2, min(side, 32))) for pixels in (first, second))
    weaker, stronger = sorted(np.linalg.norm(_centred(blocks)) for blocks in (one, other))
    if first.size != second.size or weaker < 0.95 * stronger:  # perhaps shrunk and enlarged again
        # Resizing filters blur and alias, each in its own way, so they get a coarser look.
        one, other = (pixels.details(max(side // 4, 12)) for pixels in (first, second))
        limit = MAX_RESIZED_DETAIL
    error = np.sqrt(np.square(one - other).mean(1)) - 5 - (first.step + second.step) / 8
    is_close = np.all(error < limit * np.maximum(one.std(1), other.std(1)))
    # Any two dark or even images differ by little, so that alone proves nothing.
    one, other = _centred(one), _centred(other)
    norms = np.linalg.norm(one), np.linalg.norm(other)
    return bool(
        is_close and min(norms) >= 1 and np.vdot(one, other) >= MIN_CORRELATION * np.prod(norms)
    )


def _centred(blocks: np.ndarray) -> np.ndarray:
    return blocks - blocks.mean(1, keepdims=True)


def _blocks(plane: np.ndarray, side: int) -> np.ndarray:
    count = len(plane) // side
    return plane.reshape(count, side, count, side).swapaxes(1, 2).reshape(count**2, side**2)


def _squashed(data: bytes, side: int, mode: str) -> tuple[Image.Image, tuple[int, int]]:
    """The upright picture as a square, and its own sides, the shorter first."""

    def squash(image: Image.Image, box: Any = None) -> Image.Image:
        return image.convert(mode).resize((side, side), Image.Resampling.BILINEAR, box)

    with suppress(Exception), Image.open(io.BytesIO(data), formats=["JPEG"]) as jpeg:
        size = min(jpeg.size), max(jpeg.size)
        # A JPEG decodes quicker at a fraction of its size. The box leaves out the padding.
        _, box = jpeg.draft(mode, (max(2 * side, 56),) * 2) or (None, None)
        return ImageOps.exif_transpose(squash(jpeg, box)), size
    return decode(data, lambda image: (squash(image), (min(image.size), max(image.size))))
