"""What the suggested labels teach, and how many of the doubted ones are wrong.

    python -m benchmarks.finding.labelling --birds DIR --elpv DIR --pacs DIR --utkface DIR

It takes the ordinary tasks of varied.py. The attribute is hidden unless a column says otherwise.
Picks that are even over the true groups need every label and attribute, and show what is possible.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from benchmarks.methods import varied
from benchmarks.methods.varied import Draw
from lightning_clip.finding.exceptions import worth_labelling
from lightning_clip.finding.labelling import MIN_DOUBT
from lightning_clip.methods.balanced import Balanced
from lightning_clip.methods.base import UNKNOWN, Pool, Prompts, Queries
from lightning_clip.methods.parts.rows import even_rows, generator
from lightning_clip.metrics.accuracy import accuracy_by_group

FIRST_LABELS = 4  # of each class
ROUND = 40
WRONG = 0.2
NOISY_DRAWS = 2  # these figures hardly vary, and their fits are the slow ones
RARE = 0.15  # of its class, below which a group is rare

Figure = tuple[str, str, float]  # table, column and value
TABLES = {
    "worst": f"Worst group of `balanced`, %, from {FIRST_LABELS} labels for each class and "
    f"{ROUND} more:",
    "rare": f"Images of rare groups among the {ROUND}:",
    "doubts": f"Labels to check, where {WRONG:.0%} were made wrong, and where none was:",
}


def hidden(prompts: Prompts, pool: Pool) -> tuple[Prompts, Pool]:
    unnamed = replace(prompts, task=prompts.task.replace(attributes=[]))
    return unnamed, replace(pool, attributes=torch.full_like(pool.labels, UNKNOWN))


def is_rare(pool: Pool) -> Tensor:
    return pool.groups().bincount()[pool.groups()] < RARE * pool.labels.bincount()[pool.labels]


def one_round(draw: Draw) -> Iterator[Figure]:
    (prompts, train), test = hidden(draw.prompts, draw.train), draw.test
    first = even_rows(train.labels, FIRST_LABELS * len(prompts.classes), train.seed)

    def labelled(*more: Tensor) -> Pool:
        is_known = torch.isin(torch.arange(len(train)), torch.cat([first, *more]))
        is_picked = is_known.index_fill(0, first, False)
        return replace(train, labels=train.labels.where(is_known, UNKNOWN), is_picked=is_picked)

    def worst(method: Balanced) -> float:
        correct = method.score(Queries(test.embeddings)).argmax(1) == test.labels
        return 100 * float(accuracy_by_group(correct, test.groups()).accuracy.min())

    start, method = labelled(), Balanced().fit(prompts, labelled())
    yield "worst", "no more", worst(method)
    is_open = start.labels == UNKNOWN
    rows = is_open.nonzero().flatten()
    best = method.score(Queries(train.embeddings[rows])).topk(2).values
    picks = {
        "random": rows[torch.randperm(len(rows), generator=generator(train.seed + 1))[:ROUND]],
        "least sure": rows[(best[:, 0] - best[:, 1]).argsort()[:ROUND]],
        "suggested": worth_labelling(start, prompts.classes, method.prior, is_open, ROUND),
        "even over true groups": rows[even_rows(draw.train.groups()[rows], ROUND, train.seed)],
    }
    for name, picked in picks.items():
        yield "worst", name, worst(Balanced().fit(prompts, labelled(picked)))
        yield "rare", name, float(is_rare(draw.train)[picked].sum())


def doubted(draw: Draw) -> Iterator[Figure]:
    train, classes, random = draw.train, len(draw.prompts.classes), generator(draw.train.seed)
    is_wrong = torch.rand(len(train), generator=random) < WRONG
    shifts = torch.randint(1, classes, [len(train)], generator=random) * is_wrong
    noisy = replace(train, labels=(train.labels + shifts) % classes)

    def listed(prompts: Prompts, pool: Pool) -> Tensor:
        doubts = Balanced().fit(prompts, pool).doubts()
        return doubts.argsort(descending=True, stable=True)[: int((doubts >= MIN_DOUBT).sum())]

    def precision(rows: Tensor) -> float:
        return 100 * float(is_wrong[rows[:100]].float().mean())

    rows = listed(*hidden(draw.prompts, noisy))
    yield "doubts", "made wrong", float(is_wrong.sum())
    yield "doubts", "listed", len(rows)
    yield "doubts", "of these, rare and right", float((is_rare(train) & ~is_wrong)[rows].sum())
    yield "doubts", "% wrong in the first 100", precision(rows)
    yield "doubts", "the same, attribute given", precision(listed(draw.prompts, noisy))
    yield "doubts", "listed where none was", len(listed(*hidden(draw.prompts, train)))


def records(draws: Iterable[Draw]) -> Iterator[dict]:
    for draw in (draw for draw in draws if draw.kind == "ordinary"):
        kind = "skewed" if draw.task.endswith("_skewed") else "even"
        figures = [*one_round(draw), *(doubted(draw) if draw.train.seed < NOISY_DRAWS else ())]
        for table, column, value in figures:
            yield {"kind": kind, "task": draw.task, "column": column, table: value}


def report(results: pd.DataFrame) -> list[str]:
    results = results.sort_values("kind", ascending=False, kind="stable")
    parts = []
    for table, title in TABLES.items():
        parts += [title, varied.markdown(results.dropna(subset=table), table)]
    return parts


def main() -> None:
    arguments, draws = varied.command_line(__doc__, Path(__file__).parent / "results/labelling.md")
    about = (
        f"{arguments.model}, the mean of {arguments.draws} splits, and of the first "
        f"{min(NOISY_DRAWS, arguments.draws)} for the labels to check."
    )
    text = "\n\n".join([about, *report(pd.DataFrame(records(draws)))])
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    main()
