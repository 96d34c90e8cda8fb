"""precision.py for a model that is too slow to encode every image three times.

Only an image near a decision boundary can change its class. So rough embeddings of all images, the
guide, pick the nearest test images, and just those are encoded in each precision. A guide is
either stored, or made in bf16.
"""

import argparse
from dataclasses import replace

import torch
from measure import publish
from precision import (
    BIRDS,
    HAS_BF16,
    ROUNDED,
    RULED,
    Task,
    arithmetic,
    configured,
    fitted,
    predictions,
)
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.config.run import Config
from lightning_clip.config.section import SPLITS
from lightning_clip.data.dataset import Dataset
from lightning_clip.embedding.encoded import Encoded
from lightning_clip.embedding.images import encode_dataset
from lightning_clip.embedding.prepare import in_shards, list_images
from lightning_clip.methods.base import Queries
from lightning_clip.models.backbone import load_backbone
from lightning_clip.pipeline import encode

DRAWS = 8


def encoded(config: Config, images: Dataset, rows: slice | Tensor) -> Encoded:
    table = images.table.iloc[rows].reset_index(drop=True)
    backbone = load_backbone(config.model, config.cache_dir)
    with arithmetic(config.trainer.precision):
        data = encode_dataset(config, replace(images, table=table), backbone)
    assert data is not None
    return data


def nearest_rows(config: Config, guide: Encoded, count: int) -> Tensor:
    """As many for each method: the test images whose two best scores are closest."""
    test, places = guide.rows(["test"]), []
    for name in RULED:
        best = fitted(name, config, guide).score(Queries(guide.embeddings[test])).topk(2).values
        places.append((best[:, 0] - best[:, 1]).argsort().argsort())
    return test[torch.stack(places).amin(0).argsort(stable=True)[:count]].sort().values


def changes(
    config: Config, guide: Encoded, rows: Tensor, exact: Tensor, reduced: Tensor
) -> dict[str, str]:
    """Counted among `rows`, and estimated by giving each other image one of their errors."""
    errors, generator = reduced - exact, torch.Generator().manual_seed(0)
    before = replace(guide, embeddings=guide.embeddings.index_copy(0, rows, exact))
    afters = []
    for drawn in torch.randint(len(rows), (DRAWS, len(guide.table)), generator=generator):
        moved = normalize(guide.embeddings + errors[drawn], dim=1)
        afters.append(replace(guide, embeddings=moved.index_copy(0, rows, reduced)))
    cosines = (exact * reduced).sum(1)
    column = {"median cosine": f"{cosines.median():.5f}", "lowest cosine": f"{cosines.min():.4f}"}
    for name in RULED:
        method, first = fitted(name, config, before), predictions(name, config, before)
        one, other = (method.score(Queries(side)).argmax(1) for side in (exact, reduced))
        count = int((one != other).sum())
        shares = [(predictions(name, config, after) != first).float().mean() for after in afters]
        column[f"`{name}`, counted"] = f"{count} ({count / len(first):.2%})"
        column[f"`{name}`, estimated"] = f"{sum(shares) / DRAWS:.2%}"
    return column | {"encoded": f"{len(rows)} of {len(first):,}"}


def measured(task: Task, model: str, guided_by: str, count: int) -> list[dict[str, object]]:
    config = configured(task, model, "32-true")
    images = in_shards(list_images(config, []), config, SPLITS)
    if guided_by.isdigit():
        every = slice(None, None, int(guided_by))
        guide = encoded(configured(task, model, "bf16-true"), images, every)
    else:
        guide = encode(configured(task, model, "32-true", embeddings=guided_by), [], SPLITS)
    assert guide is not None
    rows = nearest_rows(config, guide, count)
    chosen = torch.tensor(
        images.table.index[images.table["key"].isin(guide.table["key"][rows.numpy()])]
    )

    def of_chosen(precision: str) -> Tensor:
        return encoded(configured(task, model, precision), images, chosen).embeddings

    exact = of_chosen("32-true")
    has_int8 = load_backbone(config.model, config.cache_dir).has_int8
    return [
        {"model": model, "precision": precision}
        | changes(config, guide, rows, exact, of_chosen(precision))
        for precision in [*["int8"] * has_int8, "bf16-true"]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="images in the Waterbirds layout")
    parser.add_argument(
        "--model",
        nargs=3,
        action="append",
        required=True,
        metavar=("MODEL[/TAG]", "GUIDE", "NEAREST"),
        help="GUIDE is a .npy of bf16 embeddings in the table's order, or N for every Nth image",
    )
    options, rows = parser.parse_args(), []
    for model, guide, count in options.model:
        rows += measured(Task(BIRDS, options.root), model, guide, int(count))
    note = (
        "Test predictions that change in place of float32. Counted: among the images nearest to a "
        "boundary, by one classifier. Estimated: with their errors also added to all other images, "
        "and the method fitted again."
    )
    publish("precision-nearest", note if HAS_BF16 else f"{note} {ROUNDED}", rows)


if __name__ == "__main__":
    main()
