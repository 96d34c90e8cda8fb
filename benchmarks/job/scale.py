"""How time and memory grow with the number of images, using a tiny random encoder."""

import argparse
import io
import json
import sys
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import open_clip
from measure import measure, ours, publish
from PIL import Image
from safetensors.torch import save_file

from lightning_clip.data.shards.write import Sample, write_shards
from lightning_clip.utils.cache import Cache

WIDTH = 512
TINY = {
    "embed_dim": WIDTH,
    "vision_cfg": {"image_size": 8, "patch_size": 8, "width": 64, "layers": 1},
    "text_cfg": {"width": 16, "heads": 2, "layers": 1},
}
SCORE_CACHED = """
import sys, numpy as np, lightning_clip
from pathlib import Path
from lightning_clip.utils.cache import Cache
import torch
from lightning_clip.config.run import TrainerConfig
from lightning_clip.serving.module import score
from lightning_clip.embedding.passes import single_device_trainer

keys = [f"{row:032x}" for row in range(int(sys.argv[1]))]
embeddings = torch.from_numpy(Cache(Path("million"), "embeddings", {}).read_vectors(keys))
method = lightning_clip.Classifier.load("runs/run/classifiers/dat").method
batches = map(lightning_clip.Queries, embeddings.split(8192))
score(method, batches, single_device_trainer(TrainerConfig()))
"""


def sample(number: int, random: np.random.Generator) -> Sample:
    Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).save(file := io.BytesIO(), "BMP")
    split = "train" if number % 10 == 0 else "test"
    fields = {"label": "ab"[number % 3 % 2], "attribute": "xy"[number % 7 % 2], "split": split}
    return {"__key__": str(number), "bmp": file.getvalue(), "json": json.dumps(fields).encode()}


def save_model(folder: Path) -> str:
    folder.mkdir()
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": TINY}))
    model = open_clip.create_model(f"local-dir:{folder}")
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    return f"local-dir:{folder}"


def fill_cache(folder: Path, size: int, random: np.random.Generator) -> None:
    cache = Cache(folder, "embeddings", {})
    for start in range(0, size, 8000):
        rows = random.standard_normal((8000, WIDTH), np.float32)
        keys = [f"{row:032x}" for row in range(start, start + 8000)]
        cache.append(keys, rows / np.linalg.norm(rows, axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--cached", type=int, default=1_000_000)
    options, random, costs = parser.parse_args(), np.random.default_rng(0), {}
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        job = (
            "--model.name",
            save_model(folder / "model"),
            "--methods",
            "[zero_shot, dat, balanced]",
        )
        for size in options.sizes:
            names = (folder / f"{size}/{number}.tar" for number in count())
            write_shards((sample(number, random) for number in range(size)), names)
            data = ("--data.root", size, "--cache_dir", f"cache-{size}", "--data.batch_size", 256)
            costs["`predict`, empty cache", size] = ours("predict", *job, *data, folder=folder)
            costs["`predict`, warm cache", size] = ours("predict", *job, *data, folder=folder)
        fill_cache(folder / "million", options.cached, random)
        command = (sys.executable, "-c", SCORE_CACHED, options.cached)
        costs["reading the cache and scoring `dat`", options.cached] = measure(
            *command, folder=folder
        )
    rows = [
        {
            "job": name,
            "images": f"{size:,}",
            "seconds": f"{cost.seconds:.1f}",
            "peak MB": f"{cost.peak_mb:,.0f}",
            "embeddings MB": f"{size * WIDTH * 4 / 2**20:,.0f}",
        }
        for (name, size), cost in costs.items()
    ]
    publish("scale", f"8 x 8 images in shards, {WIDTH}-wide embeddings, whole processes.", rows)


if __name__ == "__main__":
    main()
