"""How many re-saved and resized copies are found, and how many distinct images are merged."""

import argparse
import random
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from measure import publish
from PIL import Image

from lightning_clip.data.copies import picture_names

FILTERS = [Image.Resampling[name] for name in ("BILINEAR", "BICUBIC", "LANCZOS", "BOX", "NEAREST")]
COPIES = 1000


def names_of(paths: list[Path], cache_dir: Path) -> pd.Series:
    return picture_names(pd.DataFrame({"_path": map(str, paths)}), cache_dir)


def make_copy(source: Path, stem: Path, rng: random.Random) -> Path:
    """Two in three are resized, to between 0.3 and 2 times, and some of those are stretched."""
    image = Image.open(source).convert("RGB")
    if rng.random() < 2 / 3:
        scale, stretch = 0.3 * (2 / 0.3) ** rng.random(), rng.choice([1, 1, 1, 0.75, 1.33])
        size = round(image.width * scale * stretch), round(image.height * scale)
        image = image.resize(size, rng.choice(FILTERS))
    path = stem.with_suffix(rng.choice([".jpg", ".jpg", ".png", ".webp"]))
    image.save(path, quality=rng.randint(30, 95))
    return path


def accuracy(folder: Path, scratch: Path, seed: int) -> dict[str, object]:
    paths = sorted(path for path in folder.rglob("*") if path.suffix in (".jpg", ".png"))
    start = time.perf_counter()
    alone = names_of(paths, scratch)
    seconds = time.perf_counter() - start
    rng = random.Random(seed)
    sources = rng.choices(range(len(paths)), k=COPIES)
    copies = [make_copy(paths[row], scratch / str(n), rng) for n, row in enumerate(sources)]
    names = names_of(paths + copies, scratch).to_numpy()
    return {
        "images": f"{folder.name} ({len(paths):,})",
        "seconds": f"{seconds:.1f}",
        "merged": int(alone.duplicated(keep=False).sum()),
        "merged among the copies": int(pd.Series(names[: len(paths)]).duplicated(keep=False).sum()),
        f"found, of {COPIES:,} copies": f"{np.mean(names[len(paths) :] == names[sources]):.1%}",
    }


def growth(count: int, photos: list[np.ndarray], scratch: Path) -> dict[str, object]:
    """Small blends of two photos each, and a copy of every twentieth."""
    rng, paths, copies = random.Random(0), [], []
    for number, pair in enumerate(rng.sample(range(len(photos) ** 2), count * 20 // 21)):
        one, other = divmod(pair, len(photos))
        paths.append(scratch / f"{number}.jpg")
        Image.fromarray(photos[one] // 2 + photos[other][::-1] // 2).save(paths[-1], quality=90)
    copies = [make_copy(path, scratch / f"copy{path.stem}", rng) for path in paths[::20]]
    start = time.perf_counter()
    names = names_of(paths + copies, scratch).to_numpy()
    merged = sum(size for size in Counter(names[: len(paths)]).values() if size > 1)
    return {
        "images": f"{len(names):,}",
        "seconds": f"{time.perf_counter() - start:.1f}",
        "merged": merged,
        "copies found": f"{np.mean(names[len(paths) :] == names[: len(paths) : 20]):.1%}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="each a set of distinct images")
    parser.add_argument("--sizes", type=int, nargs="*", default=[20_000, 200_000])
    parser.add_argument("--seed", type=int, default=0)
    options, rows = parser.parse_args(), []
    for folder in options.folders:
        with TemporaryDirectory() as scratch:
            rows.append(accuracy(folder, Path(scratch), options.seed))
    publish("copies", "Copies as JPEG or WebP of quality 30 to 95, or as PNG.", rows)
    files = sorted(options.folders[0].rglob("*.jpg"))[:2000]
    photos = [np.asarray(Image.open(file).convert("RGB").resize((128, 128))) for file in files]
    rows = []
    for count in options.sizes:
        with TemporaryDirectory() as scratch:
            rows.append(growth(count, photos, Path(scratch)))
    if rows:
        publish("copies-growth", "Blends of two photos, 128 x 128, with an empty cache.", rows)


if __name__ == "__main__":
    main()
