"""Fit time and peak memory on synthetic embeddings, each case in a process of its own.

python benchmarks/methods/scaling.py
"""

import argparse
import json
import resource
import sys
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.config.task import Task
from lightning_clip.methods.base import UNKNOWN, Pool, Prompts, Queries
from lightning_clip.methods.parts.rows import blocks, generator
from lightning_clip.methods.registry import make_method


class Shape(NamedTuple):
    images: int
    classes: int
    attributes: int
    queries: int


SHAPES = {
    "small": Shape(5_000, 2, 2, 5_000),
    "medium": Shape(50_000, 62, 5, 22_000),
    "large": Shape(200_000, 62, 5, 22_000),  # FMoW's classes, regions and test split
    "wide": Shape(500_000, 1_000, 5, 22_000),
}
METHODS = ["label_free", "balanced", "balanced_star", "auto", "dat"]


def synthetic(shape: Shape, dim: int) -> tuple[Prompts, Pool]:
    """Half of the images have their class's usual attribute. Prompts are right but noisy."""

    def direction(word: str) -> Tensor:
        return normalize(torch.randn(dim, generator=generator(zlib.crc32(word.encode()))), dim=0)

    def embed(texts: Sequence[str]) -> Tensor:
        rows = [0.2 * sum(map(direction, text.split())) + direction(f"{text}.") for text in texts]
        return normalize(torch.stack(rows), dim=1)

    task = Task(
        classes=[f"c{y}" for y in range(shape.classes)],
        attributes=[f"a{a}" for a in range(shape.attributes)],
        class_prompts=["{class}"],
        attribute_prompts=["{attribute}"],
        group_prompts=["{class} {attribute}"],
    )
    source, rows = generator(0), torch.arange(shape.images)
    labels = torch.randint(shape.classes, rows.shape, generator=source)
    attributes = torch.randint(shape.attributes, rows.shape, generator=source)
    attributes = attributes.where(rows % 2 == 0, labels % shape.attributes)
    points = torch.randn(shape.images, dim, generator=source).mul_(dim**-0.5)
    of_class = torch.stack([direction(y) for y in task.classes])
    of_attribute = torch.stack([direction(a) for a in task.attributes])
    for some in blocks(shape.images, dim):  # a whole copy would hide the methods' own peak
        points[some] += 0.2 * of_class[labels[some]] + 0.3 * of_attribute[attributes[some]]
    pool = Pool(normalize(points, dim=1, out=points), labels, attributes, rows % 5 == 0, rows)
    return Prompts(task, embed), pool


def measure(name: str, shape: Shape, dim: int) -> dict[str, float]:
    prompts, pool = synthetic(shape, dim)
    method = make_method(name, {})
    if "attribute" not in method.uses:
        pool = replace(pool, attributes=torch.full_like(pool.attributes, UNKNOWN))
    start, cpu_start = time.perf_counter(), time.process_time()
    method.fit(prompts, pool)
    fitted, cpu = time.perf_counter(), time.process_time() - cpu_start
    method.score(Queries(pool.embeddings[: shape.queries]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS, KiB on Linux
    return {
        "fit_seconds": round(fitted - start, 2),
        "fit_cpu_seconds": round(cpu, 2),
        "score_seconds": round(time.perf_counter() - fitted, 2),
        "score_cpu_seconds": round(time.process_time() - cpu_start - cpu, 2),
        "peak_gb": round(peak * (1 if sys.platform == "darwin" else 1024) / 1e9, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=list(SHAPES))
    parser.add_argument("--dim", type=int, default=512)
    parser.add_argument(
        "--output", type=Path, default=Path(__file__).parent / "results/scaling.json"
    )
    arguments = parser.parse_args()

    cases = []
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as worker:
        for shape in (SHAPES[size] for size in arguments.shapes):
            for name in arguments.methods:
                figures = worker.submit(measure, name, shape, arguments.dim).result()
                cases.append({"method": name} | shape._asdict() | figures)
                print(*(f"{key}={value}" for key, value in cases[-1].items()), flush=True)
    results = {"dim": arguments.dim, "threads": torch.get_num_threads(), "cases": cases}
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
