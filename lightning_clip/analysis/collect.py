"""Many runs as one table: a row for each dataset, model and method, over its seeds."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_clip.analysis.saved_runs import (
    FIGURES,
    Result,
    canonical,
    read_results,
    scored_images,
)
from lightning_clip.errors import UserError


def collect(paths: Iterable[Path]) -> pd.DataFrame:
    """Only runs that differ in their seed alone are averaged."""
    results = read_results(paths)
    if not results:
        raise UserError("None of these runs has labelled images, so there is nothing to collect.")
    datasets = _distinct(results, lambda r: r.dataset, lambda r: r.data)
    models = _distinct(results, lambda r: r.model, lambda r: r.weights)
    rows = []
    for cell in _split(results, lambda r: (r.data, r.weights, r.method)):
        variants = _split(cell, lambda r: canonical(r.settings))
        for variant in variants:
            first = variant[0]
            method = first.method + _differences(first, [others[0] for others in variants])
            names = {"dataset": datasets[first.data], "model": models[first.weights]}
            rows.append(names | {"method": method} | _summarise(_one_per_seed(variant)))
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
        runs = [first.folder.name for first in firsts]
        for place, (first, run) in enumerate(zip(firsts, runs, strict=True), start=1):
            tag = run if runs.count(run) == 1 else f"{run} {place}"
            names[identity(first)] = name(first) + (f" [{tag}]" if len(firsts) > 1 else "")
    return names


def _differences(result: Result, variants: list[Result]) -> str:
    names = dict.fromkeys(name for variant in variants for name in variant.settings)
    differing = [n for n in names if len({canonical(v.settings.get(n)) for v in variants}) > 1]
    shown = ", ".join(f"{name}={result.settings.get(name, 'default')}" for name in differing)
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
    if len({scored_images(result.folder) for result in results}) > 1:
        what = "the sample of each group" if results[0].sampled else "the split"
        return f"{what}, and so the images that are scored"
    if all(result.figures == results[0].figures for result in results):
        return "nothing"
    draws = "the method's own random draws"
    return f"{draws} or the sample it is fitted on" if results[0].sampled else draws
