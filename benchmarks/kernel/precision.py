"""Measure each backend's error against the float64 reference.

Without a GPU, set TRITON_INTERPRET=1 to include the Triton kernels.
"""

import argparse
from pathlib import Path

import measure
from cases import Case, Shape
from measure import BACKEND, DEVICE, MODES

from sphere_knn import Backend, DensityIndex, Mode, reference


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=measure.RESULTS, help="folder to write to")
    parser.add_argument("--queries", type=int, default=4000)
    arguments = parser.parse_args()

    shape = Shape(arguments.queries, 1, 128, 768, 10)
    subjects: list[tuple[Backend, Mode]] = [("torch", "accurate")]
    subjects += [(BACKEND, mode) for mode in MODES if BACKEND == "triton"]
    cases = [Case.draw(shape, DEVICE, spread) for spread in (0.7, 0.1)]
    rows = [errors(case, *subject) for subject in subjects for case in cases]
    where = " Triton ran in its interpreter, not on a GPU." if measure.REHEARSAL else ""
    report = (
        f"# sphere_knn precision\n\n{measure.describe_machine()}.{where}\n\n"
        f"Written by `python benchmarks/kernel/precision.py`. Largest errors on {shape}; SLOF's "
        "is relative, over rows with no tie for the k-th neighbour.\n\n"
    ) + measure.markdown_table(rows)
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / f"precision-{DEVICE.type}.md").write_text(report)
    print(report)


def errors(case: Case, backend: Backend, mode: Mode) -> dict[str, str]:
    queries, k = case.queries, case.shape.k
    index = DensityIndex(case.references, k)
    distances, indices = (part[:, 0] for part in index.neighbors(queries, backend, mode))
    exact, ranking = reference.distances(queries, case.references[0]).sort()
    error = (distances.double() ** 2 - exact[:, :k] ** 2).abs().max()
    same = (indices.sort().values == ranking[:, :k].sort().values).all(1)
    untied = exact[:, k] ** 2 - exact[:, k - 1] ** 2 > 4 * error
    expected = reference.score(queries, case.references, k)
    ratio = index.score(queries, "slof", backend, mode) / expected
    return {
        "backend": backend,
        "mode": mode,
        "median kdist": f"{exact[:, k - 1].median():.2f}",
        "squared distance": f"{error:.1e}",
        "SLOF": f"{(ratio[untied] - 1).abs().max():.1e}",
        "rows changing a neighbour": f"{1 - same.double().mean():.2%}",
    }


if __name__ == "__main__":
    main()
