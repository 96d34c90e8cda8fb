"""Worst-group and mean accuracy of every method, with all labels and with few.

    python benchmarks/methods/accuracy.py --root DATA [--embeddings 'FOLDER/{model}.npy']

Without --embeddings the images are encoded, through the cache.
"""

import argparse
import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.config.load import load_config
from lightning_clip.config.run import Config
from lightning_clip.data.load import list_dataset, split_dataset
from lightning_clip.embedding.encoded import Encoded
from lightning_clip.embedding.texts import TextEmbedder
from lightning_clip.methods.base import UNKNOWN, Method, Pool, Prompts
from lightning_clip.methods.parts.rows import even_rows, generator
from lightning_clip.methods.registry import CATALOG, make_method
from lightning_clip.metrics.accuracy import accuracy_by_group
from lightning_clip.models.backbone import load_backbone

NAMES = [name for name in CATALOG if not name.startswith("blip")]
OTHER_POOLS = {"label_free": (), "dat": ("train", "val"), "balanced": ("train",)}
PAPER = {"herdings": 1}
DRAWS = 10
RARE_SIZES, RARE_DRAWS = (0, 1, 4), 3
NOISE_COSINE = 0.9999


def load(config: Config, embeddings: str | None) -> Encoded:
    if embeddings is None:
        from lightning_clip.pipeline import encode

        data = encode(config, [], ["train", "val", config.data.evaluate])
        assert data is not None, "Run this on one rank."
        return data
    dataset = split_dataset(list_dataset(config), config)
    rows = torch.from_numpy(np.load(embeddings.format(model=config.model.name))).float()
    assert len(rows) == len(dataset.table), "There must be one embedding per row of the table."
    backbone = load_backbone(config.model, config.cache_dir)
    prompts = Prompts(dataset.task, TextEmbedder(backbone, config.cache_dir))
    return Encoded(dataset.table, normalize(rows, dim=1), prompts, dataset.train_counts)


class Bench:
    def __init__(self, config: Config, data: Encoded) -> None:
        self.config, self.data, self.split = config, data, config.data.evaluate

    def method(self, name: str, **settings: object) -> Method:
        method = make_method(name, self.config.settings.get(name, {}) | settings)
        method.pool = tuple(split for split in method.pool if split != self.split)
        return method

    def predict(self, method: Method, pool: Pool | None = None) -> Tensor:
        method.fit(self.data.prompts, self.data.pool(method) if pool is None else pool)
        return method.score(self.data.queries(method, self.split)).argmax(1)

    def groups(self, rows: Tensor) -> Tensor:
        labels, attributes = (self.data.column(name, rows) for name in ("label", "attribute"))
        return labels * max(len(self.data.task.attributes), 1) + attributes.clamp_min(0)

    def cell(self, *runs: Tensor) -> str:
        """Worst-group and plain accuracy in percent, averaged over the runs' predictions."""
        rows = self.data.rows([self.split])
        hits = [predictions == self.data.column("label", rows) for predictions in runs]
        by_group = [accuracy_by_group(correct, self.groups(rows)) for correct in hits]
        worst = np.mean([groups.accuracy.min() for groups in by_group])
        return f"{100 * worst:.1f} / {100 * torch.stack(hits).float().mean():.1f}"

    def all_labels(self) -> dict[str, str]:
        methods = [(name, self.method(name)) for name in NAMES]
        methods += [(name, self.method(name, pool=pool)) for name, pool in OTHER_POOLS.items()]
        methods += [
            (f"{name}, 1 herding", self.method(name, **PAPER)) for name in ("dat", "dat_star")
        ]
        return {
            f"{name}, {' + '.join(method.pool) or 'no pool'}": self.cell(self.predict(method))
            for name, method in methods
        }

    def few_labels(self, count: int) -> dict[str, str]:
        """Random labelled images of each group of train, alone and with the rest unlabelled."""
        pool = self.data.pool(self.method("balanced", pool=["train"]))
        groups = self.groups(self.data.rows(["train"]))
        draws = [even_rows(groups, count * len(groups.unique()), seed) for seed in range(DRAWS)]

        def cell(name: str, pools: Iterable[Pool], **settings: object) -> str:
            return self.cell(*(self.predict(self.method(name, **settings), part) for part in pools))

        return {
            f"dat, {count} per group": cell("dat", (pool[rows] for rows in draws)),
            f"dat, 1 herding, {count} per group": cell("dat", (pool[r] for r in draws), **PAPER),
            f"balanced, {count} per group": cell("balanced", (pool[rows] for rows in draws)),
            f"balanced, {count} per group, rest unlabelled": cell(
                "balanced", (only_labelled(pool, rows) for rows in draws)
            ),
        }

    def rare_groups(self) -> dict[str, str]:
        """`dat` where each class keeps its largest group, and a few images of the others."""
        pool = self.data.pool(self.method("dat"))
        groups, width = pool.groups(), int(pool.attributes.max()) + 1
        sizes = groups.bincount(minlength=len(self.data.task.classes) * width).view(-1, width)
        is_usual = pool.attributes == sizes.argmax(1)[pool.labels]
        usual, rare = is_usual.nonzero().flatten(), (~is_usual).nonzero().flatten()
        cells = {}
        for size in RARE_SIZES:
            limit = size * len(groups[rare].unique())
            draws = (rare[even_rows(groups[rare], limit, seed)] for seed in range(RARE_DRAWS))
            pools = [pool[torch.cat([usual, rows])] for rows in draws]
            for name, settings in (("dat", {}), ("dat, 1 herding", PAPER)):
                runs = (self.predict(self.method("dat", **settings), part) for part in pools)
                cells[f"{name}, {size} in rare groups"] = self.cell(*runs)
        return cells

    def flips(self) -> dict[str, str]:
        """The share of predictions that change when every embedding moves by a rounding's worth."""
        embeddings = self.data.embeddings
        noise = normalize(torch.randn(embeddings.shape, generator=generator(0)), dim=1)
        moved = normalize(embeddings + np.tan(np.arccos(NOISE_COSINE)) * noise, dim=1)
        noisy = Bench(self.config, replace(self.data, embeddings=moved))
        methods = {name: self.method(name) for name in ("zero_shot", "dat", "dat_star", "balanced")}
        methods["dat, 1 herding"] = self.method("dat", **PAPER)
        changed = {name: self.predict(m) != noisy.predict(m) for name, m in methods.items()}
        return {name: f"{100 * rows.float().mean():.2f}" for name, rows in changed.items()}


def only_labelled(pool: Pool, rows: Tensor) -> Pool:
    kept = torch.isin(torch.arange(len(pool)), rows)
    return replace(
        pool,
        labels=pool.labels.where(kept, UNKNOWN),
        attributes=pool.attributes.where(kept, UNKNOWN),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="waterbirds.yaml")
    parser.add_argument("--root", required=True)
    parser.add_argument("--models", nargs="+", default=["ViT-B-32", "RN50", "ViT-L-14"])
    parser.add_argument("--embeddings", help=".npy files in the table's row order, with {model}")
    parser.add_argument("--per-group", type=int, default=16, help="labels in the few-label table")
    parser.add_argument("--split", default="test", choices=["val", "test"])
    parser.add_argument(
        "--output", type=Path, default=Path(__file__).parent / "results/accuracy.json"
    )
    arguments = parser.parse_args()

    tables: dict[str, dict] = {
        name: {} for name in ("all labels", "few labels", "rare groups", "flipped by noise, %")
    }
    for model in arguments.models:
        data = {"root": arguments.root, "evaluate": arguments.split}
        config = load_config(arguments.config, {"data": data, "model": {"name": model}})
        bench = Bench(config, load(config, arguments.embeddings))
        few = bench.few_labels(arguments.per_group)
        columns = (bench.all_labels(), few, bench.rare_groups(), bench.flips())
        for table, column in zip(tables.values(), columns, strict=True):
            table[model] = column
        print(model, *(pd.Series(column).to_string() for column in columns), sep="\n\n", flush=True)
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(json.dumps({"split": arguments.split} | tables, indent=2) + "\n")


if __name__ == "__main__":
    main()
