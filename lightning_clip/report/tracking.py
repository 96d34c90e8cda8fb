"""Weights & Biases: offline unless asked, and never a reason to lose results."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import pandas as pd

from lightning_clip.config.run import Config
from lightning_clip.embedding.embedded import Run
from lightning_clip.metrics.schema import SUMMARY, Json, labels_used, pool_used
from lightning_clip.report import wandb_run
from lightning_clip.report.results import SHARED, write_results
from lightning_clip.report.wandb_run import shareable_config
from lightning_clip.utils.apart import run_apart
from lightning_clip.utils.console import log
from lightning_clip.utils.guest import is_guest

CALLERS_RUN = ("WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_RESUME", "WANDB_SWEEP_", "WANDB_LAUNCH")
"""How the variables start by which W&B would take our run for the caller's."""

_STARTED_WITHIN_A_RUN = "WANDB_SERVICE" in os.environ  # later on, the service may be our own

GROUPS_IN_SUMMARY = 32


def check(config: Config) -> None:
    """Refuse what would fail only after the work is done. It contacts no server."""
    mode, options = _mode(config), config.wandb
    if mode == "online" or (mode == "offline" and (options.project or options.tags)):
        _call(partial(wandb_run.check, mode, options))


@dataclass(frozen=True)
class Tracker:
    """Gathers one W&B run. Without one, as when W&B is disabled, every call does nothing."""

    run: wandb_run.Record | None = None
    folder: str | None = None  # for copies of files, since the run is sent only at the end

    def summary(self, values: Mapping[str, float | None]) -> None:
        if self.run:
            known = {name: value for name, value in values.items() if value is not None}
            self.run.entries.append(("summary", "", known))

    def table(self, name: str, table: pd.DataFrame) -> None:
        if self.run:
            rows = table.to_numpy(object).tolist()  # given the frame, W&B looks up cell by cell
            self.run.entries.append(("table", name, (list(table), rows)))

    def plot(self, name: str, path: Path) -> None:
        """A PNG or HTML file."""
        if self.run:
            self.run.entries.append(("plot", name, self._copy(path)))

    def files(self, name: str, paths: Sequence[Path]) -> None:
        """Copy files into an artifact."""
        if self.run:
            self.run.entries.append(("files", name, [self._copy(path) for path in paths]))

    def _copy(self, path: Path) -> Path:
        return shutil.copyfile(path, Path(mkdtemp(dir=self.folder), path.name))


@contextmanager
def track(
    config: Config,
    name: str | None = None,
    group: str | None = None,
    values: Mapping[str, Any] | None = None,
    job: str = "predict",
) -> Iterator[Tracker]:
    """A run under output_dir/wandb, whose W&B config is `config` and the further `values`.

    Write results to disk first. If W&B fails, that is a warning and the command goes on.
    """
    mode, options = _mode(config), config.wandb
    if mode == "disabled":
        yield Tracker()
        return
    identity = {
        "name": name or options.name or os.environ.get("WANDB_NAME") or config.output_dir.name,
        "group": options.group or os.environ.get("WANDB_RUN_GROUP") or group,
        "job_type": job,
        "config": shareable_config(config) | dict(values or {}),
    }
    record = wandb_run.Record(mode, options, config.output_dir, identity)
    with TemporaryDirectory() as folder:
        yield Tracker(record, folder)
        _call(partial(wandb_run.send, record))


def _mode(config: Config) -> str:
    asked = config.wandb.mode or os.environ.get("WANDB_MODE")
    return asked if asked in ("online", "disabled") else "offline"


def _call(work: Callable[[], None]) -> None:
    """W&B has one session for a process and its children, and that may be the caller's."""
    if not (is_guest.get() or _STARTED_WITHIN_A_RUN):
        work()
        return
    environment = {k: v for k, v in os.environ.items() if not k.startswith(CALLERS_RUN)}
    if status := run_apart(work, environment | _callers_account()):
        log.warning("W&B's process stopped with status %d. The results do not need it.", status)


def _callers_account() -> dict[str, str]:
    """The server and key of the caller's open run, which may have been given in code alone."""
    run = getattr(sys.modules.get("wandb"), "run", None)
    if run is None or not run.settings.api_key:
        return {}
    return {"WANDB_BASE_URL": run.settings.base_url, "WANDB_API_KEY": run.settings.api_key}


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
        tracker.files("results", [folder / name for name in SHARED])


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
