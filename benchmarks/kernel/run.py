"""Check, then time, sphere_knn and its alternatives. Writes a table, JSON and a plot."""

import argparse
import json
import os
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import measure
from cases import SHAPES, Case
from contenders import OURS, PLAIN, contenders
from measure import BACKEND, DEVICE, MODES, SETTING, Job, Roofline

from sphere_knn import Mode

Row = dict[str, Any]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=measure.RESULTS, help="folder to write to")
    parser.add_argument("--seconds", type=float, default=6, help="of timing per shape, at least")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    stem = arguments.output / SETTING

    machine = f"{measure.describe_machine()}; load average {os.getloadavg()[0]:.1f} at the start"
    roofline, rows = Roofline.measure(), []
    for shape in SHAPES[SETTING]:
        case = Case.draw(shape, DEVICE)
        for mode in MODES:
            print(f"{shape}, {mode}", flush=True)
            rows.append(run_case(case, mode, roofline, arguments.seconds))
            results = {"version": 1, "machine": machine, "roofline": asdict(roofline), "rows": rows}
            stem.with_suffix(".json").write_text(json.dumps(results, indent=1) + "\n")
    report = describe(machine, roofline, rows)
    stem.with_suffix(".md").write_text(report)
    print(f"\n{report}")
    if find_spec("matplotlib"):
        plot(machine, rows, stem.with_suffix(".png"))


def run_case(case: Case, mode: Mode, roofline: Roofline, budget: float) -> Row:
    jobs: dict[str, Job] = {}
    for name, scorer in contenders(case, BACKEND, mode).items():
        case.check(name, scorer(case.queries), mode)
        jobs[name] = partial(scorer, case.queries)
    times, rounds = measure.median_seconds(jobs, budget)
    floor = roofline.floor_seconds(case.shape, mode)
    return {
        "shape": str(case.shape),
        "estimator": case.shape.estimator,
        "mode": mode,
        "rounds": rounds,
        "milliseconds": {name: 1e3 * time for name, time in times.items()},
        "peak_megabytes": {name: measure.peak_megabytes(job) for name, job in jobs.items()},
        "roofline_percent": {name: 100 * floor / time for name, time in times.items()},
    }


def describe(machine: str, roofline: Roofline, rows: list[Row]) -> str:
    return (
        f"# sphere_knn benchmark\n\n{machine}. Measured ceilings: {roofline.flops / 1e9:,.0f} "
        f"GFLOP/s, {roofline.bytes_per_second / 1e9:,.0f} GB/s.\n\n"
        "Written by `python benchmarks/kernel/run.py`. Times are medians of interleaved rounds. "
        "An alternative's column is its time divided by sphere_knn's.\n\n"
    ) + measure.markdown_table([table_row(row) for row in rows])


def table_row(row: Row) -> dict[str, str]:
    times, memory = row["milliseconds"], row["peak_megabytes"][OURS]
    others = [name for name in times if name not in (OURS, PLAIN)] + [PLAIN]
    return {
        "N x G x n": row["shape"],
        "score": f"{row['estimator']}, {row['mode']}",
        "rounds": str(row["rounds"]),
        "ms": f"{times[OURS]:,.2f}",
        "peak MB": "" if memory is None else f"{memory:,.0f}",
        "of roofline": f"{row['roofline_percent'][OURS]:.0f}%",
        **{name: f"{times[name] / times[OURS]:.2f}x" for name in others},
    }


def plot(machine: str, rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = {
        "milliseconds": ("time (ms)", "log"),
        "peak_megabytes": ("peak memory (MB)", "linear"),
        "roofline_percent": ("share of the roofline (%)", "linear"),
    }
    names = list(rows[0]["milliseconds"])
    figure = Figure(figsize=(12, 1.5 + 0.7 * len(rows)), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True)
    for axis, (key, (label, scale)) in zip(axes, panels.items(), strict=True):
        for place, name in enumerate(names):
            heights = [line + 0.8 * ((place + 0.5) / len(names) - 0.5) for line in range(len(rows))]
            axis.barh(heights, [row[key][name] or 0 for row in rows], 0.8 / len(names), label=name)
        axis.set(xlabel=label, xscale=scale)
    axes[0].set_yticks(range(len(rows)), [f"{row['shape']}\n{row['mode']}" for row in rows])
    axes[0].invert_yaxis()
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(names)
    )
    figure.suptitle(machine)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main()
