"""How many images are flagged as unfamiliar: of each task's own test split, and of the other sets.

    python -m benchmarks.serving.unfamiliar --birds DIR --elpv DIR --pacs DIR --utkface DIR

The tasks are those of varied.py. The flag reads no label; labels only tell the test groups apart.
"""

import time
from pathlib import Path

import pandas as pd
import torch
import yaml
from torch import Tensor

from benchmarks.methods import varied
from benchmarks.methods.varied import Draw
from lightning_clip.methods.parts.rows import random_rows
from lightning_clip.serving.unfamiliar import Unfamiliar

SUITE = yaml.safe_load((varied.HERE / "varied.yaml").read_text())
SMALL_POOL = 50


def set_of(draw: Draw) -> str:
    return SUITE["sets"][SUITE[draw.kind][draw.task]["set"]]["images"]


def strangers(draws: list[Draw]) -> dict[str, tuple[str, Tensor]]:
    """Each column's set and images: the test split of that set's first task."""
    found = {}
    for draw in draws:
        found.setdefault(set_of(draw), (set_of(draw), draw.test.embeddings))
        if "sketch" in (attributes := draw.prompts.task.attributes):
            sketches = draw.test.embeddings[draw.test.attributes == attributes.index("sketch")]
            found.setdefault("pacs sketches", (set_of(draw), sketches))
    return found


def measured(draw: Draw, size: int, others: dict[str, tuple[str, Tensor]]) -> dict[str, object]:
    train, groups, start = draw.train, draw.test.groups(), time.process_time()
    rows = random_rows(len(train), size, train.seed)
    flag = Unfamiliar.fit(train.embeddings, train.units, rows, train.seed)
    seconds = time.process_time() - start
    if flag is None:
        raise SystemExit(f"{draw.task} has too few different pictures.")
    own = flag(draw.test.embeddings).double()
    shares = {
        "own test": own.mean(),
        "own worst group": torch.max(groups.bincount(own) / groups.bincount()),
    }
    shares |= {
        name: flag(x).double().mean() for name, (of, x) in others.items() if of != set_of(draw)
    }
    row = {"task": f"{draw.task} ({set_of(draw)})", "pool": len(rows), "CPU seconds": seconds}
    return row | {name: 100 * float(share) for name, share in shares.items()}


def markdown(results: pd.DataFrame, others: list[str]) -> str:
    columns = ["pool", "own test", "own worst group", *others, "CPU seconds"]
    table = results.groupby("task", sort=False)[columns].mean()
    lines = [["task", *columns], ["-", *["-:"] * len(columns)]]
    for task, (pool, *shares, seconds) in table.iterrows():
        cells = ["" if pd.isna(share) else f"{share:.1f}" for share in shares]
        lines.append([task, f"{pool:,.0f}", *cells, f"{seconds:.2f}"])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    output = Path(__file__).parent / "results/unfamiliar.md"
    arguments, splits = varied.command_line(__doc__, output)
    others = strangers(draws := list(splits))
    parts = [
        f"{arguments.model}, the mean of {arguments.draws} splits. Development figures: the share "
        "of images that are flagged, in %. It should be low for a task's own, and else high."
    ]
    for title, size in (
        ("Whole pools:", 10**9),
        (f"{SMALL_POOL} images of each pool:", SMALL_POOL),
    ):
        results = pd.DataFrame(measured(draw, size, others) for draw in draws)
        parts += [title, markdown(results, list(others))]
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text("\n\n".join(parts) + "\n")
    print(*parts, sep="\n\n")


if __name__ == "__main__":
    main()
