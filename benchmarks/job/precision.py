"""The share of each method's predictions that changes when images are encoded in bf16."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from measure import publish
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.config.load import load_config
from lightning_clip.config.method_settings import make_method
from lightning_clip.config.methods import CATALOG
from lightning_clip.config.run import Config
from lightning_clip.config.section import SPLITS
from lightning_clip.encoded import Encoded
from lightning_clip.pipeline import encode

MODELS = ("ViT-B-32", "RN50")
METHODS = [name for name in CATALOG if not name.startswith("blip")]


def encoded(root: Path, model: str, precision: str) -> tuple[Config, Encoded]:
    options = {
        "data": {"root": str(root)},
        "model": {"name": model},
        "trainer": {"precision": precision, "devices": 1},
    }
    config = load_config("waterbirds.yaml", options)
    data = encode(config, [], SPLITS)
    assert data is not None
    return config, data


def predictions(name: str, config: Config, data: Encoded) -> Tensor:
    method = make_method(name, config.settings.get(name, {}))
    return method.fit(data.prompts, data.pool(method)).score(data.queries(method, "test")).argmax(1)


def compare(root: Path, model: str, stored: str | None) -> dict[str, str]:
    config, exact = encoded(root, model, "32-true")
    if stored:
        rows = torch.from_numpy(np.load(stored.format(model=model))).float()
        reduced = replace(exact, embeddings=normalize(rows, dim=1))
    else:
        _, reduced = encoded(root, model, "bf16-true")
    cosines = (exact.embeddings * reduced.embeddings).sum(1)
    column = {"median cosine": f"{cosines.median():.5f}", "lowest cosine": f"{cosines.min():.4f}"}
    for name in METHODS:
        changed = predictions(name, config, exact) != predictions(name, config, reduced)
        column[f"`{name}`"] = f"{changed.float().mean():.2%}"
    return column | {"test images": f"{len(changed):,}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="images in the Waterbirds layout")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument(
        "--bf16", help="bf16 embeddings made elsewhere, in the table's order: FOLDER/{model}.npy"
    )
    options = parser.parse_args()
    columns = {model: compare(options.root, model, options.bf16) for model in options.models}
    rows: list[dict[str, object]] = [
        {"": name} | {model: column[name] for model, column in columns.items()}
        for name in columns[options.models[0]]
    ]
    origin = "stored embeddings, made with open_clip" if options.bf16 else "our encoder"
    note = f"Predictions that change from float32 to bf16, in pool and test. bf16 is from {origin}."
    publish("precision", note, rows)


if __name__ == "__main__":
    main()
