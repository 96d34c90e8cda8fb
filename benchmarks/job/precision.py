"""The share of each method's predictions that changes when images are encoded in bf16 or int8."""

import argparse
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from measure import publish
from torch import Tensor
from torch.nn.functional import conv2d, linear, normalize, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from lightning_clip.config.load import load_config
from lightning_clip.config.run import Config, TrainerConfig
from lightning_clip.config.section import SPLITS
from lightning_clip.embedding import hardware
from lightning_clip.embedding.encoded import Encoded
from lightning_clip.methods.base import Method
from lightning_clip.methods.registry import CATALOG, make_method
from lightning_clip.pipeline import encode

HAS_BF16 = hardware.is_native("bf16-true", TrainerConfig())
METHODS = [name for name in CATALOG if not name.startswith("blip")]
RULED = ("zero_shot", "balanced")  # under 1% of their predictions may change
BIRDS = "waterbirds.yaml"
ROUNDED = "For our encoder, products of bf16 values were summed in float32 and rounded."


class Task(NamedTuple):
    config: str
    root: str


class RoundedProducts(TorchFunctionMode):
    """bf16 products as the hardware takes them: summed in float32, and then rounded.

    A CPU without bf16 does this several times as fast as torch's own emulation.
    """

    PRODUCTS = (conv2d, linear, scaled_dot_product_attention)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in self.PRODUCTS or args[0].dtype != torch.bfloat16:
            return func(*args, **kwargs)
        args, kwargs = apply_to_collection((args, kwargs), Tensor, Tensor.float)
        return apply_to_collection(func(*args, **kwargs), Tensor, Tensor.bfloat16)


def configured(task: Task, model: str, precision: str, **data: str) -> Config:
    name, _, tag = model.partition("/")
    options = {
        "data": {"root": task.root} | data,
        "model": {"name": name, "pretrained": tag or "openai"},
        "trainer": {"precision": precision, "devices": 1},
    }
    return load_config(task.config, options)


def arithmetic(precision: str) -> AbstractContextManager[Any]:
    return RoundedProducts() if precision == "bf16-true" and not HAS_BF16 else nullcontext()


def encoded(config: Config) -> Encoded:
    with arithmetic(config.trainer.precision):
        data = encode(config, [], SPLITS)
    assert data is not None
    return data


def fitted(name: str, config: Config, data: Encoded) -> Method:
    method = make_method(name, config.settings.get(name, {}))
    return method.fit(data.prompts, data.pool(method))


def predictions(name: str, config: Config, data: Encoded) -> Tensor:
    method = fitted(name, config, data)
    return method.score(data.queries(method, "test")).argmax(1)


def compare(task: Task, model: str, precision: str, stored: str | None = None) -> dict[str, str]:
    config = configured(task, model, "32-true")
    exact = encoded(config)
    if stored:
        rows = torch.from_numpy(np.load(stored.format(model=model))).float()
        reduced = replace(exact, embeddings=normalize(rows, dim=1))
    else:
        reduced = encoded(configured(task, model, precision))
    cosines = (exact.embeddings * reduced.embeddings).sum(1)
    column = {"median cosine": f"{cosines.median():.5f}", "lowest cosine": f"{cosines.min():.4f}"}
    for name in METHODS if task.config == BIRDS else RULED:
        changed = predictions(name, config, exact) != predictions(name, config, reduced)
        column[f"`{name}`"] = f"{changed.float().mean():.2%}"
    return column | {"test images": f"{len(changed):,}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="images in the Waterbirds layout")
    parser.add_argument("--precision", choices=["bf16-true", "int8"], default="bf16-true")
    parser.add_argument("--ours", nargs="*", default=["ViT-B-32", "RN50"], metavar="MODEL[/TAG]")
    parser.add_argument("--stored", nargs="*", default=[], metavar="MODEL")
    parser.add_argument(
        "--embeddings", help="for --stored: FOLDER/{model}.npy, made in bf16, in the table's order"
    )
    parser.add_argument(
        "--also", nargs=2, action="append", default=[], metavar=("CONFIG", "ROOT"), help="a task"
    )
    options = parser.parse_args()
    birds, precision = Task(BIRDS, options.root), options.precision
    columns = {}
    for model in options.ours:
        columns[f"{model}, ours"] = compare(birds, model, precision)
        for task in map(Task._make, options.also):
            columns[f"{model}, {Path(task.config).stem}"] = compare(task, model, precision)
    for model in options.stored:
        columns[f"{model}, open_clip's"] = compare(birds, model, precision, options.embeddings)
    rows: list[dict[str, object]] = [
        {"": name} | {title: column.get(name, "") for title, column in columns.items()}
        for name in next(iter(columns.values()))
    ]
    name = precision.removesuffix("-true")
    note = f"Predictions that change when pool and test are encoded in {name} in place of float32."
    if name == "bf16" and not HAS_BF16:
        note += f" {ROUNDED}"
    publish("precision" if name == "bf16" else f"precision-{name}", note, rows)


if __name__ == "__main__":
    main()
