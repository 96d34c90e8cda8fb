"""The share of each method's predictions that changes when images are encoded in bf16."""

import argparse
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from measure import publish
from torch import Tensor
from torch.nn.functional import conv2d, linear, normalize
from torch.overrides import TorchFunctionMode

from lightning_clip.config.load import load_config
from lightning_clip.config.run import Config, TrainerConfig
from lightning_clip.config.section import SPLITS
from lightning_clip.embedding import hardware
from lightning_clip.embedding.encoded import Encoded
from lightning_clip.methods.registry import CATALOG, make_method
from lightning_clip.pipeline import encode

HAS_BF16 = hardware.precision(TrainerConfig()) == "bf16-true"
METHODS = [name for name in CATALOG if not name.startswith("blip")]


class RoundedProducts(TorchFunctionMode):
    """bf16 products as the hardware takes them: summed in float32, and then rounded.

    A CPU without bf16 does this several times as fast as torch's own emulation.
    """

    PRODUCTS = (conv2d, linear)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in self.PRODUCTS or args[0].dtype != torch.bfloat16:
            return func(*args, **kwargs)
        args, kwargs = apply_to_collection((args, kwargs), Tensor, Tensor.float)
        return apply_to_collection(func(*args, **kwargs), Tensor, Tensor.bfloat16)


def encoded(root: Path, model: str, precision: str) -> tuple[Config, Encoded]:
    options = {
        "data": {"root": str(root)},
        "model": {"name": model},
        "trainer": {"precision": precision, "devices": 1},
    }
    config = load_config("waterbirds.yaml", options)
    with nullcontext() if HAS_BF16 else RoundedProducts():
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
    parser.add_argument("--ours", nargs="*", default=["ViT-B-32", "RN50"], metavar="MODEL")
    parser.add_argument("--stored", nargs="*", default=[], metavar="MODEL")
    parser.add_argument(
        "--embeddings", help="for --stored: FOLDER/{model}.npy, made in bf16, in the table's order"
    )
    options = parser.parse_args()
    cases = {f"{model}, ours": (model, None) for model in options.ours}
    cases |= {f"{model}, open_clip's": (model, options.embeddings) for model in options.stored}
    columns = {title: compare(options.root, *case) for title, case in cases.items()}
    rows: list[dict[str, object]] = [
        {"": name} | {title: column[name] for title, column in columns.items()}
        for name in next(iter(columns.values()))
    ]
    note = "Predictions that change when pool and test are encoded in bf16 in place of float32."
    if not HAS_BF16:
        note += " For our encoder, products of bf16 values were summed in float32 and rounded."
    publish("precision", note, rows)


if __name__ == "__main__":
    main()
