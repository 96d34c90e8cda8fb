"""Build, check and time other tile sizes against the shipped ones.

Winners belong in `TILES_BY_CARD`, in kernels/sphere_knn/triton_launch.py. To rehearse without a
GPU, set TRITON_INTERPRET=1.
"""

import argparse
from functools import partial
from pathlib import Path
from unittest.mock import patch

import measure
from cases import SHAPES, Case
from measure import DEVICE, MODES, REHEARSAL, SETTING

from disassembly import build, disassemble
from sphere_knn import DensityIndex, triton_backend, triton_launch
from sphere_knn.triton_launch import Kind, Tiles, Variant

# Each kernel with the position in SHAPES of the shape that stresses it.
CANDIDATES: dict[tuple[Kind, int], list[Tiles]] = {
    ("prepare", 0): [Tiles(64, 16, 32, 4, 3), Tiles(128, 16, 32, 8, 3), Tiles(128, 16, 32, 4, 2)],
    ("score128", 0): [
        Tiles(128, 128, 64, 8, 4),
        Tiles(64, 128, 64, 4, 3),
        Tiles(128, 128, 32, 4, 4),
    ],
    ("score64", 1): [Tiles(128, 64, 64, 4, 3), Tiles(256, 64, 64, 8, 3), Tiles(64, 64, 64, 4, 4)],
    ("search16", 2): [
        Tiles(128, 128, 64, 8, 4, slots=16),
        Tiles(64, 128, 64, 4, 3, slots=16),
        Tiles(128, 64, 64, 8, 4, slots=16),
    ],
    ("search64", -1): [Tiles(64, 64, 64, 4, 3, slots=64), Tiles(128, 64, 64, 8, 4, slots=64)],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=measure.RESULTS, help="folder to write to")
    output = parser.parse_args().output
    if SETTING == "cpu":
        raise SystemExit("The tile sweep needs a GPU. To rehearse it, set TRITON_INTERPRET=1.")
    output.mkdir(parents=True, exist_ok=True)

    capability = triton_launch.capability_of(DEVICE)
    shipped = {
        variant.kind: variant.tiles for variant in triton_launch.shipped_variants(capability)
    }
    rows = []
    for (kind, position), candidates in CANDIDATES.items():
        case = Case.draw(SHAPES[SETTING][position], DEVICE)
        for tiles in [shipped[kind], *candidates]:
            with patch.dict(triton_launch.TILES_BY_CARD, {(capability, kind): tiles}):
                label = f"{tuple(tiles)} shipped" if tiles is shipped[kind] else str(tuple(tiles))
                rows.append({"kernel": kind, "tiles": label} | trial(case, kind, capability))
            print(*rows[-1].values(), flush=True)
            heading = f"# Tile sweep\n\n{measure.describe_machine()}. Tiles: {Tiles._fields}.\n\n"
            (output / f"tiles-{SETTING}.md").write_text(heading + measure.markdown_table(rows))


def trial(case: Case, kind: Kind, capability: int) -> dict[str, str]:
    """Times and faults of `kind` with the tiles now in force."""
    shape = case.shape
    index, row, faults = DensityIndex(case.references, shape.k), {}, []
    for mode in MODES:
        plan = triton_launch.plan_score(case.queries, shape.size, shape.k, mode)
        assert plan is not None and kind in (plan.prepare.kind, plan.main.kind)
        if not triton_backend.passes_self_check(plan, case.queries.device):
            return {f"{mode} ms": "" for mode in MODES} | {"faults": "failed its self-check"}
        job = partial(index.score, case.queries, shape.estimator, "triton", mode)
        case.check(kind, job(), mode)
        best = min(measure.seconds(job) for _ in range(1 if REHEARSAL else 7))
        row[f"{mode} ms"] = f"{1e3 * best:.2f}"
    if not REHEARSAL:  # the interpreter compiles nothing
        variant: Variant = plan.prepare if kind == "prepare" else plan.main
        faults = disassemble(build(variant, capability)).faults
    return row | {"faults": ", ".join(faults)}


if __name__ == "__main__":
    main()
