"""Whole runs on a tiny random CLIP and small drawn images."""

import json
import logging
import os
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import open_clip
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import save_file

from lightning_clip.cli.main import main
from lightning_clip.models.clip import ClipEncoder
from lightning_clip.utils.console import log

TINY = {
    "embed_dim": 16,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 16, "layers": 2},
    "text_cfg": {"context_length": 20, "width": 16, "heads": 2, "layers": 1},
}
TASK = {"classes": ["cat", "dog"], "attributes": ["indoors", "outdoors"]}


@pytest.fixture(autouse=True)
def always_isolated(isolated):
    """For every test in this folder."""


@pytest.fixture(scope="session")
def save_clip(tmp_path_factory):
    """Save a random open_clip model, and return its model.name."""

    def save(seed=0, **changes):
        folder = tmp_path_factory.mktemp("clip")
        (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": TINY | changes}))
        torch.manual_seed(seed)
        model = open_clip.create_model(f"local-dir:{folder}", pretrained_text=False)
        for name, tensor in model.state_dict().items():  # zeros and ones would hide mistakes
            if name.endswith(("bias", "running_mean", "running_var", "bn3.weight")):
                tensor += 0.2 * torch.rand_like(tensor)
        save_file(model.state_dict(), folder / "open_clip_model.safetensors")
        return f"local-dir:{folder}"

    return save


@pytest.fixture(scope="session")
def tiny_clip(save_clip):
    return save_clip()


@pytest.fixture
def draw():
    """A noisy picture, redder for class 1 and bluer for attribute 1."""

    def draw(seed, label=0, attribute=0):
        noise = np.random.default_rng(seed).integers(0, 130, (40, 48, 3))
        return Image.fromarray((noise + np.array([120 * label, 60, 120 * attribute])).astype("u1"))

    return draw


@pytest.fixture
def pets(tmp_path, tiny_clip, draw):
    """pets.yaml and its folder: 6 train, 2 val and 4 test images in each of four groups."""
    rows = []
    (tmp_path / "pets").mkdir()
    for split, size in (("train", 6), ("val", 2), ("test", 4)):
        for number in range(4 * size):
            y, a = divmod(number % 4, 2)
            name = f"{split}.{number}.png"
            draw(len(rows), y, a).save(tmp_path / "pets" / name)
            rows.append((name, TASK["classes"][y], TASK["attributes"][a], split))
    table = pd.DataFrame(rows, columns=["file", "label", "attribute", "split"])
    table.to_csv(tmp_path / "pets/metadata.csv", index=False)
    config = {
        "data": {"root": "pets"},
        "task": TASK | {"subclasses": {"cat": ["tabby", "lynx"], "dog": ["pug"]}},
        "model": {"name": tiny_clip},
        "methods": ["zero_shot", "balanced"],
        "trainer": {"accelerator": "cpu", "precision": "32-true"},
        "output_dir": "out",
    }
    (tmp_path / "pets.yaml").write_text(yaml.safe_dump(config))
    return table


@pytest.fixture
def varied_pets(pets):
    """To the tiny model, a group of `pets` is one picture. Here each gets a pattern of its own."""
    for number, name in enumerate(pets["file"]):
        pattern = np.random.default_rng(number).integers(-90, 90, (8, 8, 3))
        pixels = np.asarray(Image.open(f"pets/{name}"))[:32, :32] + np.tile(pattern, (4, 4, 1))
        Image.fromarray(pixels.clip(0, 255).astype("u1")).save(f"pets/{name}")


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run a command in this process. `error` is its last line if it failed, and else None."""

    def cli(*words):
        with monkeypatch.context() as patch, warnings.catch_warnings():
            for name in ("handlers", "propagate", "level"):
                patch.setattr(log, name, [] if name == "handlers" else getattr(log, name))
            patch.setattr(logging.root, "level", logging.root.level)
            error = None
            try:
                main([str(word) for word in words])
            except SystemExit as stop:
                error = stop.code or None
        log.setLevel(log.level)  # clears the logger's memo of enabled levels
        output = capsys.readouterr()
        return SimpleNamespace(error=error, out=output.out, err=output.err)

    return cli


@pytest.fixture
def predict(cli, pets):
    """Run pets.yaml, which must succeed, and return its predictions by key."""

    def predict(*words):
        assert cli("predict", "--config", "pets.yaml", *words).error is None
        return pd.read_parquet("out/predictions.parquet").set_index("key").sort_index()

    return predict


@pytest.fixture
def encoded(monkeypatch):
    """A list that gains the size of each batch that the image encoder sees."""
    sizes, forward = [], ClipEncoder.forward
    monkeypatch.setattr(
        ClipEncoder, "forward", lambda self, x: sizes.append(len(x)) or forward(self, x)
    )
    return sizes


@pytest.fixture
def start():
    """Start Python in a process of its own, with its output captured."""
    started = []

    def start(*words, **environment):
        environment = (
            os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path.cwd())} | environment
        )
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = [sys.executable, *map(str, words)]
        started.append(subprocess.Popen(command, env=environment, encoding="latin-1", **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
