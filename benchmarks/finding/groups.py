"""How well the found groups match the true ones, on the ordinary tasks of varied.py.

    python -m benchmarks.finding.groups --birds DIR --elpv DIR --pacs DIR --utkface DIR

The attribute is hidden, and each finder sees only the test split and one model's answers.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.nn.functional import one_hot

from benchmarks.methods import varied
from benchmarks.methods.varied import Draw
from lightning_clip.config.run import Config
from lightning_clip.embedding.encoded import Encoded, Run
from lightning_clip.finding.found import FoundScorer, find_groups
from lightning_clip.methods.parts.rows import random_rows

HIDDEN = 10  # points below its class, from which a true group counts as hidden
MIN_CLUSTER = 10  # a baseline's smaller clusters are not ranked, which is to its credit
SIMULATIONS = 4  # of each kind, for each split
SIMULATED_IMAGES = 600

Finder = Callable[[Draw, np.ndarray], np.ndarray]  # answers [N] -> groups [N]; -1 is not ranked


def answers(draw: Draw) -> dict[str, np.ndarray]:
    train, test = draw.train, draw.test
    logistic = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    logistic.fit(train.embeddings.numpy(), train.labels.numpy())
    return {
        "zero-shot": (test.embeddings @ draw.prompts.classes.T).argmax(1).numpy(),
        "logistic": logistic.predict(test.embeddings.numpy()),
    }


def as_run(draw: Draw, answered: np.ndarray) -> Run:
    """What `predict` has when the answers are a prediction column."""
    test, task = draw.test, draw.prompts.task.replace(attributes=[])
    table = pd.DataFrame(
        {"label": test.labels, "attribute": -1, "split": "test", "unit": test.units}
    )
    counts = np.ones((len(task.classes), 1))
    data = Encoded(table, test.embeddings, replace(draw.prompts, task=task), counts)
    scores = one_hot(torch.from_numpy(answered), len(task.classes)).float()
    return Run(Config(task=task, seed=draw.train.seed), data, {}, {"model": scores})


def ours(draw: Draw, answered: np.ndarray) -> np.ndarray:
    found = find_groups(as_run(draw, answered))
    return np.where(found.index >= 0, found.index, len(found.names) + draw.test.labels.numpy())


def worst_class(draw: Draw, answered: np.ndarray) -> np.ndarray:
    return draw.test.labels.numpy()


def in_each_class(cluster: Callable, count: int, draw: Draw, answered: np.ndarray) -> np.ndarray:
    labels, groups = draw.test.labels.numpy(), np.zeros_like(answered)
    points = PCA(128, random_state=0).fit_transform(draw.test.embeddings.numpy())
    for label in np.unique(labels):
        own = labels == label
        groups[own] = label * count + cluster(points[own], answered[own] != label, count)
    return np.where(np.bincount(groups)[groups] >= MIN_CLUSTER, groups, -1)


def k_means(points: np.ndarray, wrong: np.ndarray, count: int) -> np.ndarray:
    return KMeans(count, n_init=3, random_state=0).fit_predict(points)


def domino(points: np.ndarray, wrong: np.ndarray, count: int, weight: float = 10) -> np.ndarray:
    """After Eyuboglu et al. 2022: diagonal Gaussians that each also have an error rate.

    Half of them start on the errors. In the end images are sorted by their embeddings alone, since
    clusters that are sorted by the errors have an accuracy of 0 or 100%.
    """
    shares = np.random.default_rng(0).random((len(points), count))
    shares *= 0.001 + (wrong[:, None] == np.arange(count) % 2)
    shares /= shares.sum(1, keepdims=True)
    for _ in range(50):
        sizes = shares.sum(0) + 1e-6
        means = shares.T @ points / sizes[:, None]
        variances = shares.T @ points**2 / sizes[:, None] - means**2 + 1e-6
        distances = points**2 @ (1 / variances).T - 2 * points @ (means / variances).T
        looks = np.log(sizes) - (distances + (means**2 / variances + np.log(variances)).sum(1)) / 2
        rates = (wrong @ shares + 0.5) / (sizes + 1)
        shares = softmax(looks + weight * np.log(np.where(wrong[:, None], rates, 1 - rates)), 1)
    return looks.argmax(1)


FINDERS: dict[str, Finder] = {
    "worst class": worst_class,
    "k-means, 2": partial(in_each_class, k_means, 2),
    "k-means, 4": partial(in_each_class, k_means, 4),
    "Domino-style, 4": partial(in_each_class, domino, 4),
    "found groups": ours,
}


def matches(draw: Draw) -> Iterator[dict]:
    """Each finder's worst group against the true worst group."""
    labels, true = draw.test.labels.numpy(), draw.test.groups().numpy()
    for model, answered in answers(draw).items():
        right = pd.Series(100.0 * (answered == labels))
        by_group = right.groupby(true).mean()
        worst = true == by_group.idxmin()
        is_hidden = right[labels == labels[worst][0]].mean() - by_group.min() >= HIDDEN
        for name, finder in FINDERS.items():
            start = time.process_time()
            groups = finder(draw, answered)
            seconds = time.process_time() - start
            by_found = right.groupby(groups).mean().drop(-1, errors="ignore")
            named = groups == by_found.idxmin()
            yield {
                "kind": "all",
                "task": f"{draw.task}, {model}",
                "column": name,
                "error": abs(by_found.min() - by_group.min()),
                "overlap": (named & worst).sum() / (named | worst).sum() if is_hidden else np.nan,
                "seconds": seconds,
            }


def simulations(draw: Draw, random: np.random.Generator) -> Iterator[dict]:
    """Real images with made-up errors, whose chances are known, and so is each group's truth."""
    classes = draw.prompts.task.classes
    for kind, extra in [("at random", 0), ("15 points more in one true group", 0.15)] * SIMULATIONS:
        sample = random_rows(len(draw.test), SIMULATED_IMAGES, int(random.integers(2**31)))
        test = draw.test[sample]
        labels, true = test.labels.numpy(), test.groups().numpy()
        chance = pd.Series(0.8 - extra * (true == random.choice(true)))
        right = random.random(len(test)) < chance.to_numpy()
        answered = np.where(right, labels, (labels + 1) % len(classes))
        found = find_groups(as_run(draw._replace(test=test), answered))
        figures, _ = FoundScorer(found, classes, labels, test.units.numpy(), 1).score(right)
        truth = chance.groupby(np.where(found.index >= 0, found.index, -1 - labels)).mean()
        groups = list(figures["found_groups"].values())
        yield {
            "errors": kind,
            "alarm": any(group["clearly_worse"] for group in groups),
            "groups": len(groups),
            "covered": sum(covers(g["interval"], truth[at]) for at, g in enumerate(groups)),
            "worst": covers(figures["worst_found_group_interval"], truth.min()),
        }


def covers(interval: list[float], truth: float) -> bool:
    return interval[0] <= truth <= interval[1]


def simulation_table(runs: pd.DataFrame) -> str:
    lines = [
        "| errors | runs | runs with a clearly worse group | groups | their intervals that hold "
        "| worst found group's intervals that hold |",
        "| - | -: | -: | -: | -: | -: |",
    ]
    lines += [
        f"| {kind} | {len(part)} | {part.alarm.mean():.1%} | {part.groups.sum()} "
        f"| {part.covered.sum() / part.groups.sum():.1%} | {part.worst.mean():.1%} |"
        for kind, part in runs.groupby("errors", sort=False)
    ]
    return "\n".join(lines)


def main() -> None:
    arguments, draws = varied.command_line(__doc__, Path(__file__).parent / "results/groups.md")
    matched, simulated, random = [], [], np.random.default_rng(0)
    for draw in draws:
        if draw.kind != "ordinary":
            break
        matched += matches(draw)
        simulated += simulations(draw, random)
    results = pd.DataFrame(matched)
    parts = [
        f"{arguments.model}, the mean of {arguments.draws} splits. The number after a baseline is "
        "that of its clusters in each class.",
        "Points between the accuracy of the worst group that is reported and the true worst:",
        varied.markdown(results, "error"),
        f"Overlap (IoU) of the two, where the true one is {HIDDEN} points or more below its class:",
        varied.markdown(results.dropna(), "overlap", digits=2),
        "CPU seconds:",
        varied.markdown(results, "seconds", digits=2),
        f"Made-up errors on {SIMULATED_IMAGES} of the test images, at an accuracy of 80%:",
        simulation_table(pd.DataFrame(simulated)),
    ]
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text("\n\n".join(parts) + "\n")
    print(*parts, sep="\n\n")


if __name__ == "__main__":
    main()
