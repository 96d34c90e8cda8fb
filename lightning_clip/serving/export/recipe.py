"""A backbone's preprocessing as steps that any program can take with Pillow.

Each library words its settings in its own way, so the steps are found by trying them.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

from lightning_clip.data.decoding import AsStored, decode
from lightning_clip.data.pixels import resizing
from lightning_clip.models.backbone import Backbone
from lightning_clip.utils.console import log

FILTERS = ("BICUBIC", "BILINEAR", "LANCZOS", "NEAREST")
TOLERANCE = 2  # levels of 255; torch's filters round otherwise than Pillow's
ROUNDINGS = {"even": "to the nearest even number", "down": "down"}
SHORT_WEIGHTS = (
    "Resize across and then down, and round to 8 bits after each. Pillow's pixels may be a level "
    "or two from ours, which can turn a near tie. For exactly ours, round the filter's weights to "
    "multiples of 1 / 2^n, with the largest n for which they all stay below 2^15 / 2^n."
)


@dataclass(frozen=True)
class Recipe:
    width: int
    height: int
    resize: tuple[int, int] | int  # a width and height, or the length of the shorter side
    filter: str  # of PIL.Image.Resampling
    rounding: str  # of the crop's offset, where it would be half a pixel

    def pixels(self, file: bytes, to_srgb: bool) -> np.ndarray:
        return decode(file, self if to_srgb else AsStored(self))

    def __call__(self, image: Image.Image) -> np.ndarray:  # RGB -> uint8 [3, H, W]
        size: Any = self.resize
        if isinstance(size, int):
            size = [size * side // min(image.size) for side in image.size]
        whole = round if self.rounding == "even" else int
        left, top = whole((size[0] - self.width) / 2), whole((size[1] - self.height) / 2)
        image = image.resize(size, Image.Resampling[self.filter])
        image = image.crop((left, top, left + self.width, top + self.height))
        return np.asarray(image).transpose(2, 0, 1)

    def steps(self) -> list[str]:
        goal = (
            f"so that its shorter side is {self.resize}, with the other rounded down"
            if isinstance(self.resize, int)
            else "to {} x {}, whatever its shape".format(*self.resize)
        )
        resize = (
            f"Resize it {goal}. Use Pillow's {self.filter} filter, or one that antialiases alike."
        )
        crop = (
            f"Cut out the middle {self.width} x {self.height}. Round an offset that ends in .5 "
            f"{ROUNDINGS[self.rounding]}."
        )
        return [resize] if self.resize == (self.width, self.height) else [resize, crop]


def describe_preprocessing(backbone: Backbone, recipe: Recipe | None) -> dict[str, Any]:
    """The steps in words, and the same as values."""
    crop = backbone.preprocessing.crop
    if recipe:
        is_short = isinstance(crop, resizing.Crop) and resizing.has_avx2()
        values, geometry = asdict(recipe) | {"short_weights": is_short}, recipe.steps()
        geometry[1:1] = [SHORT_WEIGHTS] * is_short
    else:
        log.warning(
            f"{backbone.name} does more to an image than resize it and cut out the middle. The "
            "description gives its library's settings in place of those steps."
        )
        values = {"settings": backbone.identity["preprocessing"]}
        geometry = ["Resize, crop or pad it as the model's library does with these settings."]
    to_srgb = not isinstance(crop, AsStored)
    steps = [
        "Decode the image, turn it upright by its EXIF orientation, and put it on white.",
        "Convert it to 8-bit sRGB."
        if to_srgb
        else "Convert it to 8-bit RGB, ignoring any profile.",
        *geometry,
        "Stack the images as uint8 [batch, 3, height, width]. The model normalises them.",
    ]
    return {"steps": steps, "to_srgb": to_srgb} | values


def find_recipe(backbone: Backbone) -> Recipe | None:
    crop = backbone.preprocessing.crop
    _, height, width = crop(Image.new("RGB", (64, 64))).shape
    random = np.random.default_rng(0)
    # Shapes whose offsets are rounded in different ways, both ways up.
    shapes = [(2 * height, 2 * width + more) for more in range(2, 18, 2)] + [
        (3 * height + 7, width)
    ]
    images = [Image.fromarray(random.integers(64, 192, (*shape, 3), np.uint8)) for shape in shapes]
    trials = [(image, crop(image).numpy().astype(int)) for image in images]
    for recipe in _candidates(width, height, backbone.identity["preprocessing"]):
        if all(np.abs(recipe(image) - wanted).max() <= TOLERANCE for image, wanted in trials):
            return recipe
    return None


def _candidates(width: int, height: int, settings: object) -> Iterator[Recipe]:
    """Some models resize to more than they keep, and their settings name that size."""
    named = map(int, re.findall(r"(?<![\d.])\d+(?![\d.])", json.dumps(settings)))
    sides = sorted({width, *(side for side in named if width < side < 2 * width)})
    sizes: list[tuple[int, int] | int] = [(width, height), *sides, *((s, s) for s in sides[1:])]
    return (Recipe(width, height, *rest) for rest in product(sizes, FILTERS, ROUNDINGS))
