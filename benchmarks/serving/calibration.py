"""Expected calibration error of the probabilities, on the twelve tasks of varied.py.

    python -m benchmarks.serving.calibration --birds DIR --elpv DIR --pacs DIR --utkface DIR

Test images are weighted to the mix for which each method says that its probabilities hold.
"""

import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks.methods import varied
from benchmarks.methods.varied import Column, Draw
from lightning_clip.methods.base import UNKNOWN, Queries
from lightning_clip.methods.registry import make_method
from lightning_clip.metrics.breakdown import Groups
from lightning_clip.metrics.decisions import calibration_error, mix_weights, noise_floor
from lightning_clip.serving.probabilities import Probabilities

COLUMNS = [
    *(Column("balanced", labels) for labels in ("group", "class")),
    *(Column(name, "class") for name in ("linear_probe", "class_weighted", "jtt")),
    *(Column(name, "group") for name in ("group_weighted", "dfr")),
]
ODDS = 9  # of the first class against each other one, in the trial of class shares
TITLES = {
    "stated": "stated mix",
    "floor": "its noise floor",
    "softmax": "plain softmax",
    "test": "test's own mix",
    "skewed": f"first class {ODDS}x as common",
    "told": "the same, with class shares given",
}


def measured(column: Column, draw: Draw) -> dict[str, float]:
    prompts, train, test, task = replace(draw.prompts), draw.train, draw.test, draw.prompts.task
    pool = Groups(train.labels.numpy(), train.attributes.numpy(), task)
    if column.labels == "class":
        train = replace(train, attributes=torch.full_like(train.labels, UNKNOWN))
        prompts = replace(prompts, task=task.replace(attributes=[]))
    method = make_method(column.method, {}).fit(prompts, train)
    start = time.process_time()
    fitted = Probabilities.fit(method.held_out_scores(prompts, train))
    seconds = time.process_time() - start

    scores = method.score(Queries(test.embeddings)).double()
    groups = Groups(test.labels.numpy(), test.attributes.numpy(), task)
    told = fitted.with_shares([ODDS, *[1] * (len(task.classes) - 1)])
    stated, skewed = (mix_weights(groups, p.mix, p.shares, pool) for p in (fitted, told))

    def error(probabilities: torch.Tensor, weights: np.ndarray) -> float:
        sure, best = probabilities.max(1)
        return 100 * calibration_error(sure.numpy(), (best == test.labels).numpy(), weights)

    return {
        "stated": error(fitted(scores), stated),
        "floor": 100 * noise_floor(fitted(scores).amax(1).numpy(), stated),
        "softmax": error(scores.softmax(1), stated),
        "test": error(fitted(scores), np.ones(len(test))),
        "skewed": error(fitted(scores), skewed),
        "told": error(told(scores), skewed),
        "seconds": seconds,
    }


def records(draws: Iterator[Draw]) -> Iterator[dict]:
    for draw in draws:
        for column in COLUMNS:
            about = {"kind": draw.kind, "task": draw.task, "column": column.title}
            yield about | measured(column, draw) | {"images": len(draw.test)}


def table(results: pd.DataFrame, figure: str, digits: int = 1) -> str:
    overall = results.groupby("column", sort=False)[figure].mean()
    last = " | ".join(["**mean of all**", *(f"{value:.{digits}f}" for value in overall)])
    return f"{varied.markdown(results, figure, digits)}\n| {last} |"


def main() -> None:
    output = Path(__file__).parent / "results/calibration.md"
    arguments, draws = varied.command_line(__doc__, output)
    logging.getLogger("lightning_clip").setLevel(logging.ERROR)
    results = pd.DataFrame(records(draws))
    first = (
        results[results.column == COLUMNS[0].title].drop(columns="column").rename(columns=TITLES)
    )
    mixes = first.melt(["kind", "task"], list(TITLES.values()), "column")
    sizes = ", ".join(f"{task} {n:,}" for task, n in results.groupby("task").images.max().items())
    parts = [
        f"{arguments.model}, the mean of {arguments.draws} splits. Expected calibration error in "
        f"points, over 15 bins. Test images: {sizes}.",
        *("`balanced` with group labels:", table(mixes, "value")),
        *("Each method, for its stated mix:", table(results, "stated")),
        *("CPU seconds that the probabilities add to a fit:", table(results, "seconds", 2)),
    ]
    arguments.output.write_text("\n\n".join(parts) + "\n")
    print(*parts, sep="\n\n")


if __name__ == "__main__":
    main()
