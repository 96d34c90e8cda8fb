"""A picture as a model takes it: resized, cut to its middle, and in sRGB."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from PIL import Image

from lightning_clip.data.pixels.colours import in_srgb, is_srgb, profile_of

if TYPE_CHECKING:
    from torch import Tensor

STRIP_PIXELS = 2**19  # a larger picture is narrowed strip by strip, and never copied whole


@cache
def has_avx2() -> bool:
    import torch

    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


@dataclass(frozen=True)
class Crop:
    """A PIL image to uint8 [3, side, side], as torchvision's Resize and CenterCrop would.

    They use Pillow's filter. torch has the same one with 16-bit weights, which is several times
    as fast with AVX2, and slower without.
    """

    side: int
    interpolation: str = "bicubic"  # or bilinear
    squashes: bool = False  # the whole picture is stretched, and nothing is cut off

    def __call__(self, image: Image.Image) -> "Tensor":
        import torch  # which listing and packing do without

        profile = profile_of(image)
        if image.mode == "CMYK":
            image, profile = in_srgb(image, profile), None
        elif image.mode not in ("L", "RGB"):
            image = image.convert("RGB")
        width, height = self._resized(image.size)
        top, left = round((height - self.side) / 2), round((width - self.side) / 2)
        kept = self._resize(image, width, height)[top : top + self.side, left : left + self.side]
        if not is_srgb(profile, image.mode):
            small = Image.fromarray(kept[..., 0] if image.mode == "L" else kept)
            kept = np.asarray(in_srgb(small.convert(image.mode), profile))
        # NumPy copies in this thread. torch would start a team of its own in each decoding thread.
        planes = np.empty((3, self.side, self.side), np.uint8)
        planes[:] = kept.transpose(2, 0, 1)[:3]
        return torch.from_numpy(planes)

    def _resized(self, size: tuple[int, int]) -> tuple[int, int]:
        if self.squashes:
            return self.side, self.side
        return self.side * size[0] // min(size), self.side * size[1] // min(size)

    def _resize(self, image: Image.Image, width: int, height: int) -> np.ndarray:
        if not has_avx2():
            filter_ = Image.Resampling[self.interpolation.upper()]
            return _as_array(image.resize((width, height), filter_))
        if (rows := max(STRIP_PIXELS // image.width, 1)) >= image.height:
            return self._filtered(_as_array(image), width, height)
        # The filter goes across and then down in any case, so strips change no pixel.
        edges = pairwise([*range(0, image.height, rows), image.height])
        strips = (_as_array(image.crop((0, top, image.width, end))) for top, end in edges)
        narrow = np.concatenate([self._filtered(strip, width, len(strip)) for strip in strips])
        return self._filtered(narrow, width, height)

    def _filtered(self, pixels: np.ndarray, width: int, height: int) -> np.ndarray:
        import torch

        if pixels.shape[:2] == (height, width):
            return pixels
        # NumPy's new axis would have no stride, and torch would miss that the channels come last.
        batch = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
        batch = torch.nn.functional.interpolate(
            batch, (height, width), mode=self.interpolation, antialias=True
        )
        return batch.numpy()[0].transpose(1, 2, 0)


def _as_array(image: Image.Image) -> np.ndarray:
    """[H, W, 1 or 4]. Pillow keeps RGB in four bytes a pixel, as torch's filter wants it."""
    import torch

    shape = image.height, image.width, -1
    if image.mode == "RGB" and not image.readonly:
        with suppress(ValueError):  # if Pillow has it in several blocks
            return torch.from_dlpack(pa.array(image).values).numpy().reshape(shape)  # no copy
    data = bytearray(image.tobytes("raw", "RGBX" if image.mode == "RGB" else "L"))
    return np.frombuffer(data, np.uint8).reshape(shape)
