import zlib
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import normalize

from lightning_clip.config.load import load_config, merge
from lightning_clip.config.task import Task
from lightning_clip.embedding.encoded import Encoded
from lightning_clip.methods.base import Prompts

DIM = 16
CLASS, CUE, IMAGE, TEXT = torch.eye(DIM)[:4]
MEANINGS = {
    "cat": -CLASS - 0.7 * CUE,  # the class prompts lean on the cue: this is the planted shortcut
    "dog": CLASS + 0.7 * CUE,
    "sofa": -CUE,
    "grass": CUE,
}


def embed(texts):
    def one(text):
        noise = torch.randn(DIM, generator=torch.Generator().manual_seed(zlib.crc32(text.encode())))
        noise[:4] = 0
        known = [vector for word, vector in MEANINGS.items() if word in text]
        return 2 * TEXT + (sum(known) + 0.02 * noise if known else 0.3 * noise)

    return normalize(torch.stack([one(text) for text in texts]), dim=1)


@pytest.fixture(scope="session")
def make_data():
    """Cats and dogs on sofas and grass. Dogs on sofas are the worst group, then cats on grass."""

    def make(sizes=None, classes=("cat", "dog"), attributes=("sofa", "grass"), noise=0.25):
        sizes = sizes or {"train": 40, "val": 20, "test": 30}
        rows = [
            (split, label, attribute)
            for split, size in sizes.items()
            for label in range(len(classes))
            for attribute in (0, 1)
            for _ in range(size)
        ]
        table = pd.DataFrame(rows, columns=["split", "label", "attribute"])
        table = table.assign(key=table.index.astype(str), unit=table.index)
        label, attribute = (torch.tensor(table[c].to_numpy())[:, None] for c in table.columns[1:3])
        images = 2 * IMAGE + (label % 2 - 0.55) * CLASS + (2 * attribute - 1) * 0.7 * CUE
        images += noise * torch.randn(len(table), DIM, generator=torch.Generator().manual_seed(0))
        if not attributes:
            table["attribute"] = -1
        task = Task(classes=list(classes), attributes=list(attributes))
        counts = np.ones((len(classes), max(len(attributes), 1)), dtype=int)
        return Encoded(table, normalize(images, dim=1), Prompts(task, embed), counts, picture=None)

    return make


@pytest.fixture(scope="session")
def edited():
    """The data with other columns."""
    return lambda data, **columns: replace(data, table=data.table.assign(**columns))


@pytest.fixture
def configure(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb"))
    folders = {"output_dir": str(tmp_path / "out"), "cache_dir": str(tmp_path / "cache")}
    return lambda source=None, **options: load_config(source, merge(folders, options))


@pytest.fixture
def encoding_gives(monkeypatch):
    """Stand in for the models. Returns the list of what was asked for."""

    def patch(data):
        asked = []

        def encode(config, methods, splits, more=()):
            asked.append({*splits, *more, *(split for method in methods for split in method.pool)})
            return data

        monkeypatch.setattr("lightning_clip.pipeline.encode", encode)
        return asked

    return patch
