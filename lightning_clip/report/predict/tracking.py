"""A run of `predict` in W&B, which takes flat names and tables."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from lightning_clip.analysis.schema import Json, labels_used, pool_used
from lightning_clip.encoded import Run
from lightning_clip.metrics import SUMMARY
from lightning_clip.report.predict.files import RESULTS, write_results
from lightning_clip.report.tracking import track

GROUPS_IN_SUMMARY = 32


def log_run(run: Run, metrics: Json) -> None:
    """The figures, the config, the tables, and the result files as an artifact."""
    with track(run.config) as tracker, TemporaryDirectory() as scratch:
        if not tracker.run:
            return
        tracker.summary(_summary(metrics))
        for name, table in _tables(metrics).items():
            tracker.table(name, table)
        folder = run.config.output_dir
        if not run.config.wandb.images:
            folder = Path(scratch)
            write_results(run, metrics, folder, anonymous=True)
        tracker.plot("report", folder / "report.html")
        tracker.files("results", [folder / name for name in RESULTS])


def _summary(metrics: Json) -> dict[str, float | None]:
    values = {f"samples/{name}": count for name, count in metrics["samples"].items()}
    if not metrics["samples"]["scored"]:
        return values
    results = dict(metrics["methods"])
    results |= {f"fine_grained_prompts/{k}": v for k, v in metrics["fine_grained"].items()}
    if prompt_sets := metrics["prompt_sets"]:
        results |= {f"prompt_sets/{name}": v for name, v in prompt_sets["sets"].items()}
        values["prompt_sets/spread"] = prompt_sets["spread"]["worst_group"]
    for name, result in results.items():
        values |= {f"{name}/{key}": value for key, value in _figures(result).items()}
        if len(groups := result.get("groups", {})) <= GROUPS_IN_SUMMARY:
            values |= {f"{name}/groups/{key}": group["accuracy"] for key, group in groups.items()}
    return values


def _tables(metrics: Json) -> dict[str, pd.DataFrame]:
    if not metrics["samples"]["scored"]:
        return {}
    methods = [
        {"method": name, "labels": labels_used(result), "pool": pool_used(result)}
        | _figures(result)
        for name, result in metrics["methods"].items()
    ]
    audit = [
        {"columns": " x ".join(entry["columns"])} | row
        for entry in metrics["audit"]
        for row in _group_rows(entry)
    ]
    found = {"methods": methods, "groups": _group_rows(metrics), "audit": audit}
    return {name: pd.DataFrame(rows) for name, rows in found.items() if rows}


def _figures(result: Json) -> Json:
    low, high = result["worst_group_interval"]
    figures = {name: result[name] for name in (*SUMMARY, "gap")}
    return figures | {"worst_group_low": low, "worst_group_high": high}


def _group_rows(breakdown: Json) -> list[Json]:
    return [
        {"method": method, "group": name}
        | {key: value for key, value in group.items() if key != "interval"}
        | dict(zip(("low", "high"), group["interval"], strict=True))
        for method, result in breakdown["methods"].items()
        for name, group in result["groups"].items()
        if group["count"]
    ]
