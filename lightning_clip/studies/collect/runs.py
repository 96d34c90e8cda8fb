"""Reading the runs that `predict` saved: a row for each dataset, model and method, over seeds."""

import glob
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from lightning_clip.config.load import merge
from lightning_clip.config.run import SPEED_OPTIONS, Config
from lightning_clip.data.locations import last_part
from lightning_clip.methods.registry import CATALOG, method_title
from lightning_clip.metrics.schema import labels_used, pool_used
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.ownership import EARLIER
from lightning_clip.utils.versions import METRICS_VERSION

FIGURES = ("worst_group", "mean", "gap", "train_weighted_mean", "mean_of_groups")


@dataclass(frozen=True)
class Result:
    """One method in one run."""

    folder: Path
    dataset: str
    data: str  # all that defines the task and its images, but for the seed
    model: str
    weights: str  # all that defines the embeddings
    method: str
    title: str
    settings: dict[str, Any]
    labels: str
    pool: str
    seed: int
    sampled: bool
    images: int
    worst_over: str  # groups, attributes or classes
    figures: dict[str, float | None]


def collect(paths: Iterable[Path]) -> pd.DataFrame:
    """Only runs that differ in their seed alone are averaged."""
    results = [result for folder in _run_folders(paths) for result in _read(folder)]
    if not results:
        raise UserError("None of these runs has labelled images, so there is nothing to collect.")
    datasets = _distinct(results, lambda r: r.dataset, lambda r: r.data)
    models = _distinct(results, lambda r: r.model, lambda r: r.weights)
    titles = _titles(results)
    places = {name: place for place, name in enumerate(CATALOG)}
    rows = []
    for cell in _split(results, lambda r: (r.data, r.weights, r.method)):
        variants = _split(cell, lambda r: _canonical(r.settings))
        for variant in variants:
            first = variant[0]
            settings = _differences(first, [others[0] for others in variants])
            names = {
                "dataset": datasets[first.data],
                "model": models[first.weights],
                "method": first.method + settings,
                "title": titles[first.method] + settings,
                "place": places.get(first.method, len(places)),  # in a paper's table
                "worst_over": first.worst_over,
            }
            rows.append(names | _summarise(_one_per_seed(variant)))
    return pd.DataFrame(rows)


def _split(results: list[Result], key: Callable[[Result], Hashable]) -> list[list[Result]]:
    parts = defaultdict(list)
    for result in results:
        parts[key(result)].append(result)
    return list(parts.values())


def _distinct(
    results: list[Result], name: Callable[[Result], str], identity: Callable[[Result], str]
) -> dict[str, str]:
    """A name for each identity. Those that would share one also get their first run's."""
    names: dict[str, str] = {}
    for namesakes in _split(results, name):
        firsts = [same[0] for same in _split(namesakes, identity)]
        runs = [_run_name(first.folder) for first in firsts]
        for place, (first, run) in enumerate(zip(firsts, runs, strict=True), start=1):
            tag = run if runs.count(run) == 1 else f"{run} {place}"
            names[identity(first)] = name(first) + (f" [{tag}]" if len(firsts) > 1 else "")
    return names


def _run_name(folder: Path) -> str:
    """Without the seed that `compare` adds."""
    return re.sub(r"-seed\d+$", "", folder.name)


def _titles(results: list[Result]) -> dict[str, str]:
    """Plug-ins that would share a title keep their full names."""
    titles = {result.method: result.title for result in results}
    uses = Counter(titles.values())
    return {name: title if uses[title] == 1 else name for name, title in titles.items()}


def _differences(result: Result, variants: list[Result]) -> str:
    """The settings in which this result differs from any of the variants."""
    shown = ", ".join(
        f"{name}={value}"
        for name, value in result.settings.items()
        if any(_canonical(other.settings.get(name)) != _canonical(value) for other in variants)
    )
    return f" ({shown})" if shown else ""


def _one_per_seed(results: list[Result]) -> list[Result]:
    """A repeat is no further seed: counting it would shrink the spread."""
    for first, *repeats in _split(results, lambda r: r.seed):
        if other := next((r for r in repeats if r.figures != first.figures), None):
            raise UserError(
                f"{first.folder} and {other.folder} ran {first.method} with the same config and "
                "seed, and their results differ. The data may have changed; leave one out."
            )
    return sorted({result.seed: result for result in results}.values(), key=lambda r: r.seed)


def _summarise(results: list[Result]) -> dict[str, Any]:
    figures = pd.DataFrame([result.figures for result in results], dtype=float)
    row: dict[str, Any] = {"labels": results[0].labels, "pool": results[0].pool}
    for name in FIGURES:
        row |= {name: figures[name].mean(), f"{name}_sd": figures[name].std()}
    return row | {
        "images": round(sum(result.images for result in results) / len(results)),
        "seeds": len(results),
        "seed_values": " ".join(str(result.seed) for result in results),
        "seed_varies": _seed_varies(results),
    }


def _seed_varies(results: list[Result]) -> str:
    """Judged by what differs between the runs."""
    if len(results) == 1:
        return ""
    if len({_scored_images(result.folder) for result in results}) > 1:
        what = "the sample of each group" if results[0].sampled else "the split"
        return f"{what}, and so the images that are scored"
    if all(result.figures == results[0].figures for result in results):
        return "nothing"
    draws = "the method's own random draws"
    return f"{draws} or the sample it is fitted on" if results[0].sampled else draws


def _scored_images(folder: Path) -> frozenset[str]:
    try:
        return frozenset(pd.read_parquet(folder / "predictions.parquet", columns=["key"])["key"])
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read {folder / 'predictions.parquet'}, which shows what the seed varies. "
            "Run predict again, or leave the folder out."
        ) from error


def _canonical(value: Any) -> str:
    """Equal for equal JSON values, 1 and 1.0 included, and hashable."""
    return json.dumps(json.loads(json.dumps(value), parse_int=float), sort_keys=True)


def _run_folders(paths: Iterable[Path]) -> list[Path]:
    folders = []
    for path in paths:
        found = [path] if path.name == "metrics.json" else _metrics_under(path)
        if not (found := [file.resolve().parent for file in found if file.is_file()]):
            raise UserError(f"{path} holds no metrics.json. Give the output folders of predict.")
        folders += found
    return list(dict.fromkeys(folders))


def _metrics_under(folder: Path) -> list[Path]:
    """Without the runs that were set aside, nor hidden folders, which hold unfinished ones."""
    names = glob.glob("**/metrics.json", root_dir=folder, recursive=True)  # noqa: PTH207
    return [folder / name for name in sorted(names) if EARLIER not in Path(name).parts]


def _read(folder: Path) -> list[Result]:
    try:
        metrics = json.loads((folder / "metrics.json").read_bytes())
        config = yaml.safe_load((folder / "config.yaml").read_bytes())
        config = merge(Config().model_dump(mode="json"), config)  # an older run lacks newer options
        if metrics["format_version"] != METRICS_VERSION:
            raise ValueError(f"its format is {metrics['format_version']}, not {METRICS_VERSION}")
        if not metrics["samples"]["scored"]:
            log.warning("%s is left out: it has no labelled images.", folder)
            return []
        return list(_results(folder, metrics, config))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise UserError(
            f"{folder} is not a whole run: {cause}. Run predict again, or leave the folder out."
        ) from error


def _results(folder: Path, metrics: dict[str, Any], config: dict[str, Any]) -> Iterator[Result]:
    unrelated = {*SPEED_OPTIONS, "prediction_columns"}
    data = {name: value for name, value in config["data"].items() if name not in unrelated}
    columns = metrics.get("columns", {"audit": [], "attribute": []})
    only_audited = set(columns["audit"]) - set(columns["attribute"])
    bins = {
        name: edges for name, edges in config["task"]["bins"].items() if name not in only_audited
    }
    dataset = last_part(data["root"] or data["dataset"] or data["metadata"])
    model = last_part(config["model"]["name"])
    if ":" not in config["model"]["name"]:
        model += f" ({last_part(config['model']['pretrained'])})"
    release = metrics.get("release", "0.1.0")  # which did not name itself
    for name, method in metrics["methods"].items():
        settings = config["settings"].get(name, {}) | {"release": release}
        if name in ("dat", "dat_star") and release in ("0.1.0", "0.2.0"):
            settings = {"herdings": 1} | settings  # which was not yet a setting
        if "captions" in method["uses"]:
            settings = settings | {f"blip.{key}": value for key, value in config["blip"].items()}
        yield Result(
            folder=folder,
            dataset=dataset if metrics["split"] == "test" else f"{dataset}, {metrics['split']}",
            data=_canonical([data, config["task"] | {"bins": bins}]),
            model=model,
            weights=_canonical([config["model"], config["trainer"]["precision"]]),
            method=name,
            title=name if method.get("is_column") else method_title(name),
            settings=settings,
            labels=labels_used(method),
            pool=pool_used(method),
            seed=config["seed"],
            sampled=data["max_per_group"] is not None,
            images=metrics["samples"]["scored"],
            worst_over=metrics.get("worst_over", "groups"),
            figures={figure: method[figure] for figure in FIGURES},
        )
