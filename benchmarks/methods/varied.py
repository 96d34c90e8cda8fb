"""Worst-group accuracy on twelve tasks from four public datasets, averaged over redrawn splits.

    python benchmarks/methods/varied.py --birds DIR --elpv DIR --pacs DIR --utkface DIR

varied.yaml defines the tasks. Those of a dataset that is not given are left out. No method is given
subclass names.
"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import yaml
from torch import Tensor

import lightning_clip
from lightning_clip.config.load import load_config
from lightning_clip.config.task import Task
from lightning_clip.embedding.texts import TextEmbedder
from lightning_clip.methods.base import UNKNOWN, Pool, Prompts, Queries
from lightning_clip.methods.registry import make_method
from lightning_clip.metrics.accuracy import accuracy_by_group
from lightning_clip.models.backbone import load_backbone

HERE = Path(__file__).parent
PACS_PER_GROUP = 150
TEST_SHARE = 1 / 3  # of each group, at least, where the dataset has no test split of its own


class Column(NamedTuple):
    method: str
    labels: str  # none, class or group. With class, the attribute is not even named.
    suspects: bool = True  # these tasks' attributes are among them, and a user's may not be

    @property
    def title(self) -> str:
        return f"`{self.method}`{'' if self.suspects else ' without suspects'}, {self.labels}"


COLUMNS = [
    *(Column(name, "none") for name in ("zero_shot", "label_free")),
    *(Column(name, "class") for name in ("class_weighted", "jtt", "balanced")),
    Column("balanced", "class", suspects=False),
    *(Column(name, "group") for name in ("group_weighted", "dfr", "balanced")),
]


def birds(root: Path) -> pd.DataFrame:
    """Any folder in the layout of Waterbirds (Sagawa et al. 2020)."""
    table = pd.read_csv(root / "metadata.csv")
    return table.assign(
        file=[root / name for name in table.img_filename],
        bird=table.y.map({0: "landbird", 1: "waterbird"}),
        background=table.place.map({0: "land", 1: "water"}),
        is_test=table.split == 2,
    )


def elpv(root: Path) -> pd.DataFrame:
    """The folder with labels.csv of zae-bayern/elpv-dataset (Buerhop-Lutz et al. 2018)."""
    table = pd.read_csv(root / "labels.csv", sep=r"\s+", names=["name", "defect", "kind"])
    return table.assign(
        file=[root / name for name in table.name],
        state=np.where(table.defect > 0.5, "defective", "functional"),
        kind=table.kind + "crystalline",
    )


def pacs(root: Path) -> pd.DataFrame:
    """PACS (Li et al. 2017), as STYLE/OBJECT/IMAGE."""
    rows = [(f, f.parts[-3].removeprefix("art_"), f.parts[-2]) for f in sorted(root.glob("*/*/*"))]
    table = pd.DataFrame(rows, columns=["file", "style", "object"]).sample(frac=1, random_state=0)
    return table.groupby(["style", "object"]).head(PACS_PER_GROUP)


def utkface(root: Path) -> pd.DataFrame:
    """crop_part1 of UTKFace (Zhang et al. 2017), as AGE_SEX_RACE_DATE.jpg. Its adults are used."""
    files = pd.Series(sorted(root.glob("*.jpg")))
    age, sex, race = files.map(lambda f: f.name).str.extract(r"^(\d+)_(\d)_(\d)_").T.to_numpy(float)
    table = pd.DataFrame({"file": files, "age": np.where(age >= 45, "old", "young")})
    table["sex"] = pd.Series(sex).map({0: "man", 1: "woman"})
    table["race"] = pd.Series(race).map({0: "white", 1: "black", 2: "asian", 3: "indian"})
    return table[age >= 18]


READERS = (birds, elpv, pacs, utkface)


def embedded(table: pd.DataFrame, options: dict) -> tuple[pd.DataFrame, Tensor]:
    """The images, less exact copies, and their embeddings."""
    table = table[~table.file.map(lambda file: hash(file.read_bytes())).duplicated()]
    _, embeddings = lightning_clip.embed(list(table.file), **options)
    if len(embeddings) < len(table):
        raise SystemExit("Some images cannot be read. Fetch the dataset again.")
    return table, embeddings


def drawn(images: Pool, is_test: Tensor | None, spec: dict, seed: int) -> tuple[Pool, Pool]:
    """Train has the task's counts, or as many as there are. Test labels are never altered."""
    random, counts = np.random.default_rng(seed), np.array(spec["train"])
    in_train, in_test = torch.zeros(2, len(images), dtype=torch.bool)
    for (label, attribute), count in np.ndenumerate(counts):
        members = (images.labels == label) & (images.attributes == attribute)
        free = (members if is_test is None else members & ~is_test).nonzero().flatten()
        limit = int(len(free) * (1 - TEST_SHARE)) if is_test is None else len(free)
        in_train[random.permutation(free)[: min(count, limit)]] = True
        in_test |= members & (~in_train if is_test is None else is_test)
    train = images[in_train]
    shifts = random.integers(1, len(counts), len(train))
    shifts *= random.random(len(train)) < spec.get("wrong", 0)
    labels = (train.labels + torch.from_numpy(shifts)) % len(counts)
    return replace(train, labels=labels, seed=seed), images[in_test]


def measured(column: Column, prompts: Prompts, train: Pool, test: Pool) -> dict[str, float]:
    blank = torch.full_like(train.labels, UNKNOWN)
    if column.labels != "group":
        train = replace(train, attributes=blank)
    if column.labels == "none":
        train = replace(train, labels=blank)
    if column.labels == "class":
        prompts = replace(prompts, task=prompts.task.replace(attributes=[]))
    start = time.process_time()
    settings = {} if column.suspects else {"suspects": False}
    method = make_method(column.method, settings).fit(prompts, train)
    seconds = time.process_time() - start
    correct = method.score(Queries(test.embeddings)).argmax(1) == test.labels
    accuracy = 100 * accuracy_by_group(correct, test.groups()).accuracy
    return {"worst": float(accuracy.min()), "mean": float(accuracy.mean()), "seconds": seconds}


class Draw(NamedTuple):
    """One split of one task."""

    kind: str  # ordinary or hard
    task: str
    prompts: Prompts
    train: Pool
    test: Pool


def splits(roots: dict[str, Path], options: dict, draws: int) -> Iterator[Draw]:
    suite = yaml.safe_load((HERE / "varied.yaml").read_text())
    config = load_config(None, options)
    embed = TextEmbedder(load_backbone(config.model, config.cache_dir), config.cache_dir)
    data = {
        read.__name__: embedded(read(roots[read.__name__].resolve()), options)
        for read in READERS
        if roots[read.__name__]
    }
    for kind in ("ordinary", "hard"):
        for name, spec in suite[kind].items():
            source = suite["sets"][spec["set"]]
            if source["images"] not in data:
                continue
            (table, embeddings), task = data[source["images"]], Task(**source["task"])
            labels = pd.Index(task.classes).get_indexer(table[source["class_column"]])
            attributes = pd.Index(task.attributes).get_indexer(table[source["attribute_column"]])
            rows = torch.arange(len(table))
            images = Pool(embeddings, *map(torch.tensor, (labels, attributes)), rows < 0, rows)
            is_test = torch.tensor(table.is_test.to_numpy()) if "is_test" in table else None
            print(name, flush=True)
            for seed in range(draws):
                yield Draw(kind, name, Prompts(task, embed), *drawn(images, is_test, spec, seed))


def records(draws: Iterator[Draw]) -> Iterator[dict]:
    for draw in draws:
        for column in COLUMNS:
            figures = measured(column, replace(draw.prompts), draw.train, draw.test)
            yield {"kind": draw.kind, "task": draw.task, "column": column.title, **figures}


def markdown(results: pd.DataFrame, figure: str, digits: int = 1) -> str:
    """Each task's mean over the draws, then the mean of each kind of task."""
    columns = results.column.unique()
    lines = [["task", *columns], ["-", *["-:"] * len(columns)]]
    for kind, part in results.groupby("kind", sort=False):
        table = part.pivot_table(figure, "task", "column", sort=False)[columns]
        table.loc[f"**mean of {kind}**"] = table.mean()
        lines += [[name, *(f"{x:.{digits}f}" for x in row)] for name, row in table.iterrows()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def command_line(description: str, output: Path) -> tuple[argparse.Namespace, Iterator[Draw]]:
    """The arguments, and the splits that they ask for. Other benchmarks use these tasks too."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for read in READERS:
        parser.add_argument(f"--{read.__name__}", type=Path, metavar="DIR", help=read.__doc__)
    parser.add_argument("--model", default="ViT-B-32")
    parser.add_argument("--draws", type=int, default=5, help="splits of each task")
    parser.add_argument("--cache_dir")
    parser.add_argument("--output", type=Path, default=output)
    arguments = parser.parse_args()
    roots = {read.__name__: getattr(arguments, read.__name__) for read in READERS}
    if not any(roots.values()):
        parser.error("Give the folder of at least one dataset.")
    options = {"model": {"name": arguments.model}}
    if arguments.cache_dir:
        options["cache_dir"] = arguments.cache_dir
    return arguments, splits(roots, options, arguments.draws)


def main() -> None:
    arguments, draws = command_line(__doc__, HERE / "results/varied.md")
    results = pd.DataFrame(records(draws))
    parts = [
        f"{arguments.model}, the mean of {arguments.draws} splits. After each method stand the "
        "labels that it was given. With `class`, it was not told of the attribute at all. With "
        "`none`, it had the attribute's words, and no labels.",
        *("Worst group, %:", markdown(results, "worst")),
        *("Mean of the groups, %:", markdown(results, "mean")),
        *("CPU seconds to fit:", markdown(results, "seconds", digits=2)),
    ]
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text("\n\n".join(parts) + "\n")
    print(*parts, sep="\n\n")


if __name__ == "__main__":
    main()
