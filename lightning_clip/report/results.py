"""A run's results, as files and in W&B."""

import json
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa

from lightning_clip.config.load import dump_config
from lightning_clip.config.run import Config
from lightning_clip.data.dataset import has_patients
from lightning_clip.embedding.encoded import Encoded, Run
from lightning_clip.finding.found import Found
from lightning_clip.metrics.audit import audited_cells
from lightning_clip.metrics.schema import SUMMARY, Json, labels_used, pool_used
from lightning_clip.report import gaps, tracking, wording
from lightning_clip.report.page import render
from lightning_clip.utils.ownership import CONFIG_HEADER, Files, in_folder
from lightning_clip.utils.save import save_csv, save_text, write_parquet
from lightning_clip.utils.versions import PREDICTIONS_VERSION

SHARED = ("metrics.json", "predictions.parquet", "report.html")  # W&B gets these
BATCH = 32768  # rows of predictions.parquet in memory at a time
GROUPS_IN_SUMMARY = 32


def run_files(methods: Iterable[str]) -> Files:
    """All that `predict` may write."""
    files = {"results": [*SHARED, "config.yaml", "left_out.csv", "copies.csv"]}
    for name in methods:
        files |= in_folder(f"classifiers/{name}", "classifier.json", "tensors.safetensors")
    return files


def write_config(config: Config, folder: Path) -> None:
    text = f"{CONFIG_HEADER} Pass it to --config to repeat the run.\n{dump_config(config)}"
    save_text(folder / "config.yaml", text)


def write_results(
    run: Run, metrics: Json, folder: Path, anonymous: bool = False, found: Found | None = None
) -> None:
    """metrics.json, predictions.parquet, report.html, and the lists that name images.

    `anonymous` leaves images, file names, captions and scores out of them.
    """
    save_text(folder / "metrics.json", json.dumps(metrics, indent=1, allow_nan=False) + "\n")
    write_predictions(run, folder / "predictions.parquet", anonymous, found)
    if not anonymous:
        write_lists(run.data, folder)
    page = render(run, metrics, run.shows_images and not anonymous, found)
    (folder / "report.html").write_text(page, encoding="utf-8", errors="backslashreplace")


def write_predictions(
    run: Run, path: Path, anonymous: bool = False, found: Found | None = None
) -> None:
    """`anonymous` keeps labels and predictions alone: no keys, found groups, captions or scores."""
    rows, predictions = run.rows.numpy(), run.predictions()
    parts = (slice(start, start + BATCH) for start in range(0, max(len(rows), 1), BATCH))
    batches = (_batch(run, rows, predictions, part, anonymous, found) for part in parts)
    write_parquet(path, batches, {"format_version": str(PREDICTIONS_VERSION)})


def _batch(
    run: Run,
    evaluated: np.ndarray,
    predictions: dict[str, np.ndarray],
    part: slice,
    anonymous: bool,
    found: Found | None,
) -> pa.Table:
    rows, task, captions = evaluated[part], run.data.task, run.data.captions
    table = run.data.table.iloc[rows]
    columns = {} if anonymous else {"key": pa.array(table["key"].tolist(), pa.string())}
    columns["label"] = _named(table["label"].to_numpy(), task.classes)
    columns["attribute"] = _named(table["attribute"].to_numpy(), task.attributes)
    for name, predicted in predictions.items():
        columns[name] = _named(predicted[part], task.classes)
    if anonymous:
        return pa.table(columns)
    if found:
        columns["found_group"] = _named(found.index[part], found.names)
    if captions and any(captions.texts[row] for row in evaluated):
        texts = [captions.texts[row] for row in rows]
        for index in range(len(captions.preambles)):
            column = [text[index] if text else None for text in texts]
            columns[f"caption_{index + 1}" if index else "caption"] = pa.array(column, pa.string())
    for name in run.methods:
        by_class = zip(task.classes, run.scores[name][part].T.contiguous().numpy(), strict=True)
        columns |= {f"{name}:{label}": pa.array(values) for label, values in by_class}
    for name, cells in audited_cells(run.config, table).items():
        while name in columns:
            name += "_original"
        columns[name] = pa.array(cells.mask(cells == ""), pa.string())
    return pa.table(columns)


def _named(indices: np.ndarray, names: list[str]) -> pa.Array:
    return pa.array(names, pa.string()).take(pa.array(indices, mask=indices < 0))


def write_lists(data: Encoded, folder: Path) -> None:
    """Each only if it has a row."""
    left_out = [(key, reason) for reason, keys in data.left_out.items() for key in keys]
    if left_out:
        save_csv(folder / "left_out.csv", pd.DataFrame(left_out, columns=["key", "reason"]))
    copies = [(number, *image) for number, images in enumerate(data.copies, 1) for image in images]
    if copies:
        save_csv(folder / "copies.csv", pd.DataFrame(copies, columns=["picture", "key", "split"]))


def log_run(run: Run, metrics: Json) -> None:
    """Give W&B the figures, the tables, the page and the files, which must be on disk by now."""
    if tracking.mode_of(run.config) == "disabled":
        return
    with TemporaryDirectory() as scratch:
        folder = run.config.output_dir
        if not run.config.wandb.images or has_patients(run.data.table):
            folder = Path(scratch)
            write_results(run, _without_causes(metrics), folder, anonymous=True)
        entry = tracking.Entry(
            "predict",
            figures=_summary(metrics) | gaps.summary(metrics),
            tables=_tables(metrics) | gaps.tables(metrics),
            plots={"report": folder / "report.html"},
            artifacts={"results": [folder / name for name in SHARED]},
        )
        tracking.send(run.config, entry)


def _without_causes(metrics: Json) -> Json:
    """A method's error message may quote paths."""
    failures = dict.fromkeys(metrics.get("failures", ()), "The run's own metrics.json says why.")
    return metrics | {"failures": failures} if failures else metrics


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
        figures = _figures(result)
        if metrics["worst_over"] == "classes":
            figures["worst_class"] = result["worst_group"]
        for kind in ("groups", "found_groups"):
            if len(groups := result.get(kind, {})) <= GROUPS_IN_SUMMARY:
                figures |= {f"{kind}/{key}": group["accuracy"] for key, group in groups.items()}
        values |= {f"{name}/{key}": value for key, value in figures.items()}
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
        {"columns": entry["title"]} | row
        for entry in metrics["audit"]
        for row in _group_rows(entry)
    ]
    headings = wording.headings_for(wording.known(metrics).noun)
    tables = {
        "methods": pd.DataFrame(methods).rename(columns=headings),
        "groups": pd.DataFrame(_group_rows(metrics)).rename(columns=headings),
        "found_groups": pd.DataFrame(_found_rows(metrics)),
        "audit": pd.DataFrame(audit),
    }
    return {name: table for name, table in tables.items() if len(table)}


def _figures(result: Json) -> Json:
    figures = {name: result[name] for name in (*SUMMARY, "gap")}
    for name in ("worst_group", "worst_found_group"):
        if name in result:
            low, high = result[f"{name}_interval"]
            figures |= {name: result[name], f"{name}_low": low, f"{name}_high": high}
    return figures


def _group_rows(breakdown: Json, kind: str = "groups") -> list[Json]:
    return [
        {"method": method, kind.removesuffix("s"): name}
        | {key: value for key, value in group.items() if key != "interval"}
        | dict(zip(("low", "high"), group["interval"], strict=True))
        for method, result in breakdown["methods"].items()
        for name, group in result.get(kind, {}).items()
        if group["count"]
    ]


def _found_rows(metrics: Json) -> list[Json]:
    described = ("class", "looks", "against")
    return [
        row | {key: metrics["found_groups"][row["found_group"]][key] for key in described}
        for row in _group_rows(metrics, "found_groups")
    ]
