"""What the true attributes are called, and what the configs of `diagnose` do for the worst group.

    python -m benchmarks.finding.names --birds DIR --elpv DIR --pacs DIR --utkface DIR

It takes the tasks of varied.py, with the attribute hidden.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks.methods import varied
from benchmarks.methods.varied import Column, Draw
from lightning_clip.config.run import Config
from lightning_clip.embedding.encoded import Encoded
from lightning_clip.finding.naming import Namer
from lightning_clip.methods.base import UNKNOWN, Pool, Prompts
from lightning_clip.studies.diagnose.fixes import fixes


def hidden(draw: Draw, pool: Pool) -> Encoded:
    task = draw.prompts.task
    task = type(task)(classes=task.classes, class_prompts=task.class_prompts)
    table = pd.DataFrame({"label": pool.labels, "attribute": UNKNOWN, "split": "train"})
    return Encoded(table, pool.embeddings, Prompts(task, draw.prompts.embed), np.empty(0))


def names(draw: Draw) -> Iterator[tuple[str, tuple[str, str]]]:
    """Each value of the attribute, and its names against all its other values."""
    namer, values = Namer(hidden(draw, draw.test), Config()), draw.prompts.task.attributes
    for index, value in enumerate(values[:1] if len(values) == 2 else values):
        has = draw.test.attributes == index
        ends = namer.ends(has.nonzero().flatten(), (~has).nonzero().flatten())
        yield value, ends


def worst_groups(draw: Draw) -> dict[str, float]:
    data = hidden(draw, draw.train)
    train = replace(draw.train, attributes=torch.full_like(draw.train.labels, UNKNOWN))

    def worst(method: str, prompts: Prompts) -> float:
        pool = train if method == "balanced" else replace(train, labels=train.attributes)
        return varied.measured(Column(method, "group"), prompts, pool, draw.test)["worst"]

    found = {"zero_shot": worst("zero_shot", data.prompts)}
    for fix in fixes(Config(), data, "zero_shot", Namer(data, Config())):
        prompts = replace(data.prompts, task=data.task.replace(**fix.naming))
        found |= {fix.key(method): worst(method, prompts) for method in fix.methods}
    return found


def report(draws: Iterable[Draw]) -> str:
    rows, results = {}, []
    for draw in draws:
        rows = dict(names(draw)) | rows  # those of the first split
        results.append({"task": draw.task} | worst_groups(draw))
    table = pd.DataFrame(results).groupby("task", sort=False)
    means, counts = table.mean(), table.count().iloc[:, -1]
    lines = [
        *("| attribute | is called | against |", "|-|-|-|"),
        *(f"| {value} | {' | '.join(ends)} |" for value, ends in rows.items()),
        "\nTrue worst group, %. The named methods' means are over the splits that gave a name.\n",
        f"| task | {' | '.join(means.columns)} | splits with a name |",
        "|-|" + "-:|" * (len(means.columns) + 1),
    ]
    for task, row in means.iterrows():
        cells = ["-" if np.isnan(value) else f"{value:.0f}" for value in row]
        lines.append(f"| {task} | {' | '.join(cells)} | {counts[task]} |")
    return "\n".join(lines)


def main() -> None:
    arguments, draws = varied.command_line(__doc__, Path(__file__).parent / "results/names.md")
    text = f"{arguments.model}, the mean of {arguments.draws} splits.\n\n{report(draws)}"
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    main()
