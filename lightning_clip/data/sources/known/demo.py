"""The demo's synthetic images: circles and triangles, each with one of the two words on it.

In train the word mostly names the shape. CLIP reads it, and so fails where the two disagree.
"""

import random
from colorsys import hls_to_rgb
from itertools import product
from pathlib import Path

import pandas as pd
from PIL import Image, ImageDraw, ImageFont

from lightning_clip.utils.console import log
from lightning_clip.utils.digests import seal_folder
from lightning_clip.utils.files import building
from lightning_clip.utils.versions import part_folder

SHAPES = ("circle", "triangle")
COUNTS = {"train": (70, 20), "val": (15, 15), "test": (40, 40)}  # word agrees, disagrees
SIZE = 224


def draw_demo(cache_dir: Path) -> Path:
    """A folder with the images and their metadata.csv, the same on every call."""
    folder = part_folder(cache_dir, "datasets") / "demo"
    if folder.is_dir():
        return folder
    groups = [
        (shape, word, split)
        for split, shape, word in product(COUNTS, SHAPES, SHAPES)
        for _ in range(COUNTS[split][shape != word])
    ]
    log.info(f"Drawing {len(groups)} synthetic images into {folder}")
    rng = random.Random(0)
    rows = []
    with building(folder) as temporary:
        for number, (shape, word, split) in enumerate(groups):
            rows.append((f"{number:03}.jpg", shape, f"says {word}", split))
            _draw(shape, word, rng).save(temporary / rows[-1][0], quality=90)
        table = pd.DataFrame(rows, columns=["file", "label", "attribute", "split"])
        table.to_csv(temporary / "metadata.csv", index=False)
        seal_folder(temporary)
    return folder


def _draw(shape: str, word: str, rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (SIZE, SIZE), _colour(rng, lightness=0.92))
    pen = ImageDraw.Draw(image)
    centre = (SIZE / 2 + rng.uniform(-14, 14), SIZE / 2 + rng.uniform(-14, 14))
    radius, fill = rng.uniform(58, 78), _colour(rng, lightness=0.6)
    if shape == "circle":
        pen.circle(centre, radius, fill)
    else:
        pen.regular_polygon((*centre, 1.2 * radius), 3, rng.uniform(-15, 15), fill)
    font = ImageFont.load_default(rng.randint(32, 42))
    pen.text(centre, word, "black", font, anchor="mm")
    return image


def _colour(rng: random.Random, lightness: float) -> tuple[int, ...]:
    return tuple(round(255 * level) for level in hls_to_rgb(rng.random(), lightness, 0.7))
