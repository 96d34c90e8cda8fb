"""How often an operating point breaks its promise, when the labelled images are drawn anew.

    python -m benchmarks.serving.promises --birds DIR --utkface DIR --draws 200

Each draw sets images aside, fits a method and chooses a threshold, by the code that `predict` uses.
The truth is the worst group among all images that the method was not fitted on. The synthetic
images are so many that this is their distribution's own figure.
"""

import logging
from collections.abc import Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.stats import binomtest
from torch.nn.functional import normalize

from benchmarks.job.measure import publish
from benchmarks.methods import varied
from lightning_clip.config.run import Config
from lightning_clip.config.task import Task
from lightning_clip.embedding.encoded import Encoded
from lightning_clip.methods.base import Pool, Prompts, Queries
from lightning_clip.methods.registry import make_method
from lightning_clip.methods.running import fit_method
from lightning_clip.metrics.accuracy import accuracy_by_group
from lightning_clip.serving.classifier import Classifier
from lightning_clip.serving.decisions import choices
from lightning_clip.serving.fitting import with_decisions
from lightning_clip.serving.set_aside import with_set_aside
from lightning_clip.utils.errors import UserError

WIDTH, UNITS = 16, 20_000  # of the synthetic images; units in each group
REAL = {"birds_skewed": [[500, 200], [130, 250]], "age_by_sex": [[250, 150], [150, 400]]}


class Population(NamedTuple):
    name: str
    prompts: Prompts
    images: Pool
    sizes: list[list[int]]  # labelled units of each class and attribute, in a draw


def synthetic(sizes: list[list[int]], copies: int = 1, units: int = UNITS) -> Population:
    """A unit has `copies` images that are much alike. The rare groups are the harder ones."""
    source, axes = torch.Generator().manual_seed(0), torch.eye(WIDTH)
    owners = torch.arange(4 * units).repeat_interleave(copies)
    labels, attributes = owners % 2, owners // 2 % 2
    signal = torch.where(labels == attributes, 2.0, 1.4) * (2 * labels - 1)
    points = torch.randn(4 * units, WIDTH, generator=source)[owners]
    points += 0.2 * torch.randn(points.shape, generator=source) + 10 * axes[0]
    points += signal[:, None] * axes[1] + (2 * attributes[:, None] - 1) * axes[2]

    def embed(texts: list[str]) -> torch.Tensor:
        words = {"cat": -axes[1], "dog": axes[1], "indoors": -axes[2], "outdoors": axes[2]}
        vectors = [sum((v for w, v in words.items() if w in t), 10 * axes[0]) for t in texts]
        return normalize(torch.stack(vectors), dim=1)

    task = Task(classes=["cat", "dog"], attributes=["indoors", "outdoors"])
    images = Pool(normalize(points, dim=1), labels, attributes, owners < 0, owners)
    name = "synthetic" + f", {copies} images a unit" * (copies > 1)
    return Population(name, Prompts(task, embed), images, sizes)


def real(draws: Iterator[varied.Draw]) -> Iterator[Population]:
    """The images of one split's train and test together."""
    for name, splits in groupby(draws, lambda draw: draw.task):
        if name in REAL:
            draw = next(splits)
            columns = ("embeddings", "labels", "attributes", "is_val", "units")
            both = (torch.cat([vars(draw.train)[c], vars(draw.test)[c]]) for c in columns)
            yield Population(name, draw.prompts, Pool(*both), REAL[name])


def trial(
    population: Population, method: str, decisions: dict[str, Any], seed: int
) -> dict[str, float] | None:
    """The true figures of one draw's classifier. None if it promises nothing."""
    _, prompts, images, sizes = population
    random, groups = np.random.default_rng(seed), images.groups()
    units = [
        random.choice(np.unique(images.units[groups == group]), size, replace=False)
        for group, size in enumerate(chain(*sizes))
    ]
    rows = torch.isin(images.units, torch.tensor(np.concatenate(units))).nonzero().flatten()
    pool = images[rows]
    columns = {"label": pool.labels, "attribute": pool.attributes, "unit": pool.units}
    table = pd.DataFrame({name: column.numpy() for name, column in columns.items()})
    data = Encoded(
        table.assign(split="train"), pool.embeddings, prompts, np.array(sizes), seed=seed
    )
    config = Config(task=prompts.task, decisions=decisions, seed=seed)
    unfitted = make_method(method, {})
    data, aside = with_set_aside(data, config, unfitted.pool, [data.embeddings])
    fitted = fit_method(unfitted, prompts, data.pool(unfitted))
    try:
        classifier = with_decisions(Classifier(fitted, config, {}, WIDTH), data, aside)
    except UserError:
        return None

    new = images[torch.ones(len(images), dtype=bool).index_fill(0, rows[data.pool_rows(fitted)], 0)]
    answers = choices(classifier, fitted.score(Queries(new.embeddings)))
    judged = answers >= 0
    if recall := config.decisions.recall:
        judged = new.labels == prompts.task.classes.index(*recall)
    worst = accuracy_by_group((answers == new.labels)[judged], new.groups()[judged]).accuracy.min()
    least = max(recall.values()) if recall else 1 - config.decisions.max_error
    return {
        "broken": float(worst < least),
        "worst": float(worst),
        "answered": float((answers >= 0).float().mean()),
    }


def summary(population: Population, method: str, decisions: dict[str, Any], draws: int) -> dict:
    trials = (trial(population, method, decisions, seed) for seed in range(draws))
    made = pd.DataFrame(filter(None, trials), columns=["broken", "worst", "answered"])
    low, high = binomtest(int(made.broken.sum()), draws).proportion_ci()
    return {
        "images": population.name,
        "labelled": "/".join(map(str, chain(*population.sizes))),
        "method": method,
        "asked for": ", ".join(f"{key} {value}" for key, value in decisions.items()),
        "promised, %": f"{100 * len(made) / draws:.0f}",
        "broken, %": f"{100 * made.broken.sum() / draws:.1f} ({100 * low:.1f}-{100 * high:.1f})",
        "worst group, %": f"{100 * made.worst.mean():.1f}",
        "answered, %": f"{100 * made.answered.mean():.0f}",
    }


def cases(draws: Iterator[varied.Draw]) -> Iterator[tuple[Population, str, dict[str, Any]]]:
    recall, abstention = {"recall": {"dog": 0.9}}, {"max_error": 0.1}
    small, large = synthetic([[400, 60], [58, 400]]), synthetic([[3000, 800], [800, 3000]])
    yield small, "balanced", recall
    yield small, "linear_probe", recall | {"confidence": 0.8}
    yield small._replace(sizes=[[400, 200], [200, 400]]), "balanced", abstention
    yield large, "class_weighted", {"max_error": 0.05}
    yield synthetic([[200, 60], [58, 200]], copies=4), "linear_probe", recall
    yield small, "linear_probe", recall | {"over": "classes"}
    for population in real(draws):
        yield population, "balanced", {"recall": {population.prompts.task.classes[1]: 0.9}}
        yield population, "balanced", {"max_error": 0.15}


def main() -> None:
    arguments, draws = varied.command_line(__doc__, Path(__file__).parent / "results/promises.md")
    logging.getLogger("lightning_clip").setLevel(logging.ERROR)
    rows = [summary(*case, arguments.draws) for case in cases(draws)]
    note = (
        f"{arguments.model}, {arguments.draws} draws for each row. The confidence is 95% unless it "
        "is given. `broken` is the share of all draws in which a promise was made and some group "
        "truly falls short of it, with its 95% interval. `over classes` makes no promise for "
        "groups, and shows what happens to them then. The last two columns are means over the "
        "promises: the lowest recall or accuracy among answers, and the share of images answered."
    )
    publish(arguments.output.stem, note, rows, arguments.output.parent)


if __name__ == "__main__":
    main()
