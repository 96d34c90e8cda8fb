"""How the shortlist fares on real embeddings: what it measures, what it leaves, what it saves.

Each file's rows are shuffled and cut into queries and references. So are the rows of all files of
the first one's width together, and the same with a fifth and with all of them made near copies.
"""

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import measure
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sphere_knn import DensityIndex, Neighbors, reference, torch_backend
from sphere_knn.products import Bfloat16, Int8, Rounded, coarse_format
from sphere_knn.shortlist import Shortlist

QUERIES, K, ROUNDS = 1000, 10, 5


class EmulatedBfloat16(Bfloat16):
    """The same sums through float32, for a CPU whose own bf16 product would take minutes."""

    def products(self, numbers: Tensor) -> Tensor:
        return (numbers.float() @ self._points.float().T).bfloat16()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help=".npy files of embeddings [n, d]")
    parser.add_argument("--output", type=Path, default=measure.RESULTS, help="folder to write to")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    rows = [row for name, points in data(arguments.files) for row in compare(name, points)]
    report = (
        f"# The shortlist on real embeddings\n\n{measure.describe_machine()}.\n\n"
        f"Written by `python benchmarks/kernel/shortlist.py FILES`: {QUERIES:,} queries, k={K}, "
        "the chord metric, each format forced. Times are per query, medians of interleaved rounds. "
        "*Measured* is how many float32 distances a query needs. *Left* is the share of queries "
        "that get the full float32 search. *Same* is the share whose neighbours are those of that "
        "search; the others differ only in ties. A format that the CPU does not have is emulated, "
        "and only the time outside its product is given.\n\n"
    ) + measure.markdown_table(rows)
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "shortlist.md").write_text(report)
    print(report)


def data(files: list[Path]) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)
    sets = {file.stem: normalize(torch.from_numpy(np.load(file)).float()) for file in files}
    dim = sets[files[0].stem].shape[1]
    together = torch.cat([points for points in sets.values() if points.shape[1] == dim])
    sets["together"] = together
    for name, step in ("together, 20% copies of one", 5), ("together, all copies of one", 1):
        sets[name] = together.clone()
        sets[name][::step] = together[0] + 1e-5 * together[::step]
    for name, points in sets.items():
        yield name, points[torch.randperm(len(points), generator=generator)]


def compare(name: str, points: Tensor) -> Iterator[dict[str, str]]:
    queries, references = points[:QUERIES], points[QUERIES:]
    bf16 = Bfloat16 if coarse_format() is Bfloat16 else EmulatedBfloat16
    formats = {"float32": None, "bf16": bf16} | ({"int8": Int8} if coarse_format() else {})
    indexes = {label: DensityIndex([references], K, "chord") for label in formats}
    runs: dict[str, list] = {label: [] for label in formats}
    for _ in range(1 + ROUNDS):
        for label, coarse in formats.items():
            runs[label].append(search(indexes[label], queries, coarse))

    def microseconds(label: str, part: str) -> float:
        return 1e6 / QUERIES * statistics.median(counts[part] for _, counts in runs[label][1:])

    exact, exact_time = runs["float32"][0][0], microseconds("float32", "seconds")
    for label in list(formats)[1:]:
        (found, counts), total = runs[label][0], microseconds(label, "seconds")
        if (found.distances**2 - exact.distances**2).abs().max() > reference.SQUARED_ERROR[
            "accurate"
        ]:
            raise SystemExit(f"The {label} shortlist disagrees with float32 on {name}.")
        same = (found.indices.sort().values == exact.indices.sort().values).all(2)
        is_emulated = formats[label] is EmulatedBfloat16
        yield {
            "references": f"{name}: {len(references):,} x {points.shape[1]}",
            "format": label,
            "measured": f"{counts['measured'] / QUERIES:.0f}",
            "left": f"{counts['left'] / QUERIES:.1%}",
            "same": f"{same.float().mean():.1%}",
            "float32 alone, µs": f"{exact_time:.0f}",
            "outside the product, µs": f"{microseconds(label, 'outside'):.0f}",
            "gain": "not measured" if is_emulated else f"{exact_time / total:.2f}x",
        }


def search(
    index: DensityIndex, queries: Tensor, coarse: type[Rounded] | None
) -> tuple[Neighbors, Counter]:
    """The neighbours with this format forced, and counts of the work that they took."""
    counts: Any = Counter()

    def watch(owner: object, name: str, key: str, size: Callable[..., int] | None = None) -> Any:
        function = getattr(owner, name)

        def watched(*arguments: Any) -> Any:
            start = time.process_time()
            result = function(*arguments)
            counts[key] += size(*arguments) if size else time.process_time() - start
            return result

        return patch.object(owner, name, watched)

    with ExitStack() as stack:
        stack.enter_context(patch.object(torch_backend, "format_for", lambda *_: coarse))
        stack.enter_context(watch(torch_backend, "_search", "left", lambda rows, *_: len(rows)))
        stack.enter_context(watch(Shortlist, "_measure", "measured", lambda *given: len(given[-1])))
        stack.enter_context(watch(DensityIndex, "neighbors", "seconds"))
        if coarse:
            stack.enter_context(watch(coarse, "products", "product"))
        found = index.neighbors(queries)
    counts["outside"] = counts["seconds"] - counts["product"]
    return found, counts


if __name__ == "__main__":
    main()
