"""Seconds for each command and for the Python API, as whole processes."""

import argparse
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from measure import measure, ours, publish

API = "import lightning_clip; lightning_clip.classify('runs/waterbirds/classifiers/balanced', {!r})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="images in the Waterbirds layout")
    root = parser.parse_args().root.resolve()
    data = ("--config", "waterbirds.yaml", "--data.root", root)
    few = ("--data.max_per_group", 5, "--methods", "zero_shot", "--cache_dir", "few")
    image = next(root.rglob("*.jpg"))
    classify = ("--classifier", "runs/waterbirds/classifiers/balanced", "--output", "new.parquet")
    with TemporaryDirectory() as scratch:
        run, python = partial(ours, folder=Path(scratch)), partial(measure, folder=Path(scratch))
        run("predict", *data, "--output_dir", "untimed")  # fills the cache
        costs = {
            "`--help`": run("predict", "--help"),
            "a mistyped setting": run("predict", *data, "--settings.dat.kk", 1, fails=True),
            "`import lightning, open_clip` alone": python(
                sys.executable, "-c", "import lightning, open_clip"
            ),
            "`predict`, six methods, warm cache": run("predict", *data),
            "`predict`, 20 images, empty cache": run("predict", *data, *few),
            "`classify`, one new image": run(
                "classify", *classify, "--images", image, "--cache_dir", "one"
            ),
            "`lightning_clip.classify`, one cached image": python(
                sys.executable, "-c", API.format(str(image))
            ),
            "`classify`, all images, cached": run(
                "classify", *classify[:3], "all.parquet", "--images", root
            ),
            "`export`": run("export", *classify[:3], "model.onnx"),
            "`pack`": run("pack", *data, "--output", "shards"),
            "`sweep`, the DAT paper's grid": run(
                "sweep", *data[2:], "--config", "ablation_all.yaml"
            ),
            "`diagnose`": run("diagnose", *data),
        }
    rows = [
        {"command": name, "seconds": f"{cost.seconds:.2f}", "peak MB": f"{cost.peak_mb:,.0f}"}
        for name, cost in costs.items()
    ]
    publish("commands", "ViT-B/32, from start-up to exit, one run each.", rows)


if __name__ == "__main__":
    main()
