"""The Python API. Keyword options are those of a config file, nested in the same way."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip import pipeline
from lightning_clip.config.load import load_config
from lightning_clip.data.audited import without_audit_bins
from lightning_clip.data.load import dataset_of
from lightning_clip.embedding.encoded import BATCH_SIZE, Encoded
from lightning_clip.embedding.texts import TextEmbedder
from lightning_clip.methods.base import Prompts, Queries
from lightning_clip.methods.registry import check_methods, make_method
from lightning_clip.methods.running import fit_method
from lightning_clip.models.backbone import load_backbone
from lightning_clip.serving.classifier import Classifier
from lightning_clip.serving.classify import classify_images, encode_images
from lightning_clip.serving.decisions import decide
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.guest import as_guest

Images = str | Path | Sequence[str | Path]
"""Image files, folders, patterns or shards."""

Rows = Tensor | np.ndarray
"""The caller's embeddings [N, D] where they lie, of any type and length."""


@as_guest()
def predict(config: str | Path | None = None, **options: Any) -> pipeline.Results | None:
    """Run the main job and save its results. Under torchrun or srun, only rank 0 gets them.

    If a method fails, the others' results are saved, and then `UserError` is raised.
    """
    if results := pipeline.predict(load_config(config, options)):
        results.raise_failures()
    return results


@as_guest()
def classify(
    classifier: Classifier | str | Path, images: Images, **options: Any
) -> pd.DataFrame | None:
    """`key`, `prediction` and scores for each image."""
    return classify_images(_loaded(classifier), _listed(images), load_config(None, options))


@as_guest()
def embed(images: Images, **options: Any) -> tuple[list[str], Tensor] | None:
    """The images' keys and their unit embeddings [N, D]."""
    data = encode_images(load_config(None, options), _listed(images))
    return None if data is None else (data.table["key"].tolist(), data.embeddings)


@as_guest()
def fit(
    method: str,
    embeddings: ArrayLike,
    labels: ArrayLike | None = None,
    attributes: ArrayLike | None = None,
    splits: ArrayLike | None = None,
    units: ArrayLike | None = None,
    config: str | Path | None = None,
    **options: Any,
) -> Classifier:
    """Fit on embeddings [N, D] that the config's model made.

    Labels and attributes are names or indices, None or -1 where unknown. All rows are train unless
    `splits` says otherwise.
    """
    settings = load_config(config, options | {"methods": [method]})
    check_methods(settings)
    unfitted = make_method(method, settings.settings.get(method, {}))
    if "captions" in unfitted.uses:
        raise UserError(f"{method} captions images, so it cannot fit on embeddings. Use predict.")
    backbone = load_backbone(settings.model, settings.cache_dir)
    width = TextEmbedder(backbone, settings.cache_dir)(["a photo"]).shape[1]
    rows = _as_rows(embeddings, width)
    columns = {"label": labels, "attribute": attributes, "split": splits, "unit": units}
    dataset = dataset_of(len(rows), columns, without_audit_bins(settings))
    unfitted.check(dataset.task)
    prompts = Prompts(dataset.task, TextEmbedder(backbone, settings.cache_dir, task=dataset.task))
    left_out = torch.empty(len(rows), 0)  # so that the pool's are the only copy of the embeddings
    data = Encoded(dataset.table, left_out, prompts, dataset.train_counts, seed=settings.seed)
    pooled = _unit_rows(rows, data.rows(unfitted.pool))
    fitted = fit_method(unfitted, prompts, replace(data.pool(unfitted), embeddings=pooled))
    resolved = settings.model_copy(update={"task": dataset.task})
    return Classifier(fitted, resolved, backbone.identity, width)


@as_guest()
def classify_embeddings(classifier: Classifier | str | Path, embeddings: ArrayLike) -> pd.DataFrame:
    """`prediction` and scores for each row of embeddings [N, D] from the classifier's model."""
    classifier = _loaded(classifier)
    classifier.check_embeddings_suffice()
    rows = _as_rows(embeddings, classifier.width)
    return decide(classifier, (Queries(batch) for _, batch in _unit_batches(rows)))


def _loaded(classifier: Classifier | str | Path) -> Classifier:
    return classifier if isinstance(classifier, Classifier) else Classifier.load(classifier)


def _listed(images: Images) -> list[str]:
    return [str(images)] if isinstance(images, str | Path) else [str(image) for image in images]


def _as_rows(embeddings: ArrayLike, width: int) -> Rows:
    rows = embeddings.detach() if isinstance(embeddings, Tensor) else np.asarray(embeddings)
    if rows.ndim != 2 or rows.shape[1] != width:
        raise UserError(f"The model's embeddings are [N, {width}], and these are {[*rows.shape]}.")
    return rows


def _unit_batches(rows: Rows) -> Iterator[tuple[int, Tensor]]:
    """Each batch's first row number, and its float32 unit rows."""
    for start in range(0, len(rows), BATCH_SIZE):
        part = rows[start : start + BATCH_SIZE]
        batch = part if isinstance(part, Tensor) else torch.from_numpy(part.astype(np.float32))
        batch = batch.to("cpu", torch.float32).contiguous()
        lengths = batch.norm(dim=1)
        if len(broken := (~(lengths.isfinite() & (lengths > 0))).nonzero()):
            row = start + int(broken[0])
            raise UserError(f"Row {row} of the embeddings is zero, NaN or infinite.")
        yield start, normalize(batch, dim=1)


def _unit_rows(rows: Rows, chosen: Tensor) -> Tensor:
    """The `chosen` rows, whose numbers ascend. All rows are checked."""
    kept = torch.empty(len(chosen), rows.shape[1])
    for start, batch in _unit_batches(rows):
        first, last = torch.searchsorted(chosen, torch.tensor([start, start + len(batch)]))
        kept[first:last] = batch[chosen[first:last] - start]
    return kept
