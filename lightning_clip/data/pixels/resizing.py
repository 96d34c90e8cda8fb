"""A picture as a model takes it: resized, cut to its middle, and in sRGB."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from lightning_clip.data.pixels.colours import in_srgb, is_srgb, profile_of

if TYPE_CHECKING:
    from torch import Tensor

SPARE_DETAIL = 2
"""A JPEG that is decoded at a fraction of its size keeps this many times the pixels a side."""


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
        if image.mode != "RGB":
            image, profile = in_srgb(image, profile), None
        width, height = self._resized(image.size)
        if not has_avx2():
            image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        # Pillow keeps four bytes a pixel, and torch's AVX2 filter wants just that.
        pixels = torch.frombuffer(bytearray(image.tobytes("raw", "RGBX")), dtype=torch.uint8)
        pixels = pixels.view(1, image.height, image.width, 4).permute(0, 3, 1, 2)
        if (width, height) != image.size:
            pixels = torch.nn.functional.interpolate(
                pixels, (height, width), mode=self.interpolation, antialias=True
            )
        top, left = round((height - self.side) / 2), round((width - self.side) / 2)
        planes = pixels.numpy()[0, :3, top : top + self.side, left : left + self.side]
        if not is_srgb(profile):
            small = Image.merge("RGB", [Image.fromarray(plane) for plane in planes])
            planes = np.asarray(in_srgb(small, profile)).transpose(2, 0, 1)
        # NumPy copies in this thread. torch would start a team of its own in each decoding thread.
        return torch.from_numpy(planes.copy())

    def enough_of(self, size: tuple[int, int]) -> tuple[int, int]:
        """The size at which to decode a JPEG: down to an eighth, in whole pixels so none shifts."""
        for step in (8, 4, 2):
            if min(size) >= step * SPARE_DETAIL * self.side and not np.gcd(*size) % step:
                return size[0] // step, size[1] // step
        return size

    def _resized(self, size: tuple[int, int]) -> tuple[int, int]:
        if self.squashes:
            return self.side, self.side
        return self.side * size[0] // min(size), self.side * size[1] // min(size)
