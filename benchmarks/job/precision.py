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


def encoded(root: Path, precision: str) -> tuple[Config, Encoded]:
    options = {"data": {"root": str(root)}, "trainer": {"precision": precision, "devices": 1}}
    config = load_config("waterbirds.yaml", options)
    data = encode(config, [], SPLITS)
    assert data is not None
    return config, data


def predictions(name: str, config: Config, data: Encoded) -> Tensor:
    method = make_method(name, config.settings.get(name, {}))
    return method.fit(data.prompts, data.pool(method)).score(data.queries(method, "test")).argmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="images in the Waterbirds layout")
    parser.add_argument(
        "--bf16", type=Path, help="a .npy of bf16 embeddings in the table's order, made elsewhere"
    )
    options = parser.parse_args()
    config, exact = encoded(options.root, "32-true")
    if options.bf16:
        stored = torch.from_numpy(np.load(options.bf16)).float()
        reduced = replace(exact, embeddings=normalize(stored, dim=1))
    else:
        _, reduced = encoded(options.root, "bf16-true")
    rows: list[dict[str, object]] = []
    for name in (name for name in CATALOG if not name.startswith("blip")):
        changed = predictions(name, config, exact) != predictions(name, config, reduced)
        rows.append({"method": f"`{name}`", "predictions changed": f"{changed.float().mean():.2%}"})
    cosines = (exact.embeddings * reduced.embeddings).sum(1)
    origin = "stored embeddings, made with open_clip" if options.bf16 else "our encoder"
    note = (
        f"ViT-B/32, {len(changed):,} test images; pool and test both change. bf16 from {origin}. "
        f"Cosine to float32: median {cosines.median():.5f}, lowest {cosines.min():.4f}."
    )
    publish("precision", note, rows)


if __name__ == "__main__":
    main()
