import io
import sys
import zlib
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.nn.functional import normalize, one_hot

from lightning_clip.config.run import Config
from lightning_clip.config.task import Task
from lightning_clip.embedding.encoded import Encoded, Run
from lightning_clip.methods.base import Method, Prompts
from lightning_clip.metrics.evaluate import evaluate
from lightning_clip.report.terminal import print_results

WIDTH = 16


@dataclass
class Given(Method):
    """Declares what it is told to; its scores are made by the test."""

    uses: frozenset = frozenset()
    pool: tuple = ()
    bank: torch.Tensor | None = None

    def fit(self, prompts, pool):
        raise NotImplementedError

    def score(self, queries):
        raise NotImplementedError

    def references(self):
        return self.bank


def embed(texts):
    rows = [np.random.default_rng(zlib.crc32(text.encode())).normal(size=WIDTH) for text in texts]
    return normalize(torch.tensor(np.array(rows), dtype=torch.float32), dim=1)


def noise(row):
    return Image.fromarray(np.random.default_rng(row).integers(0, 256, (160, 160, 3), np.uint8))


@pytest.fixture
def make_run(tmp_path):
    """40 train rows and `size` test rows. zero_shot fails in the group of class 0, attribute 1."""

    def make(
        classes=("cat", "dog"),
        attributes=("indoors", "outdoors"),
        size=600,
        edit=lambda table: table,
        task=None,
        extra_methods=0,
        **options,
    ):
        rng, total = np.random.default_rng(0), 40 + size
        table = pd.DataFrame(
            {
                "key": [f"secret-{row}.jpg" for row in range(total)],
                "label": rng.integers(len(classes), size=total),
                "attribute": rng.integers(len(attributes), size=total) if attributes else -1,
                "split": ["train"] * 40 + ["test"] * size,
                "unit": np.arange(total),
                "site": rng.choice(["north", "south", ""], total),
                "camera": rng.choice(["old", "new"], total),
            }
        )
        table = edit(table)
        task = Task(classes=list(classes), attributes=list(attributes), **(task or {}))
        embeddings = normalize(torch.from_numpy(rng.normal(size=(total, WIDTH))).float(), dim=1)
        train_counts = 1 + np.arange(len(classes) * max(len(attributes), 1))
        prompts = Prompts(task, embed)
        data = Encoded(table, embeddings, prompts, train_counts.reshape(len(classes), -1), noise)

        test = table[40:]
        truth = one_hot(torch.tensor(test["label"].clip(lower=0).to_numpy()), len(classes))
        hard = torch.tensor(((test["label"] == 0) & (test["attribute"] == 1)).to_numpy())

        def scores(strength):
            return truth * strength + torch.from_numpy(rng.standard_normal(truth.shape, np.float32))

        labelled = Given(frozenset({"class", "attribute"}), ("train", "val"), embeddings[5:40:2])
        methods = {"fixer": labelled, "zero_shot": Given()}
        found = {"fixer": scores(3.0), "zero_shot": scores(torch.where(hard, -0.5, 2.0)[:, None])}
        for index in range(extra_methods):
            methods[f"other_{index}"], found[f"other_{index}"] = labelled, scores(1.0)
        config = Config(task=task, methods=list(methods), output_dir=tmp_path / "out", **options)
        return Run(config, data, methods, found)

    return make


@pytest.fixture
def printed(monkeypatch):
    """What the terminal shows of a run, on 80 columns."""

    def printed(run, metrics=None, encoding="utf-8"):
        stream = io.TextIOWrapper(io.BytesIO(), encoding=encoding, write_through=True)
        monkeypatch.setenv("COLUMNS", "80")
        monkeypatch.delenv("FORCE_COLOR", raising=False)
        monkeypatch.setattr(sys, "stdout", stream)
        print_results(run, metrics or evaluate(run))
        return stream.buffer.getvalue().decode(encoding)

    return printed
