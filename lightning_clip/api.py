"""The Python API. Keyword options are those of a config file, nested in the same way."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip import inference, pipeline
from lightning_clip.classifier import Classifier
from lightning_clip.config.load import load_config
from lightning_clip.config.method_settings import make_method, method_name
from lightning_clip.console import quiet_lightning
from lightning_clip.data.arrays import dataset_of
from lightning_clip.encoded import Encoded
from lightning_clip.errors import UserError
from lightning_clip.methods.base import Queries
from lightning_clip.methods.prompts import Prompts
from lightning_clip.models.backbones.base import load_backbone
from lightning_clip.models.text import TextEmbedder

Images = str | Path | Sequence[str | Path]
"""Image files, folders, patterns or shards."""


@contextmanager
def _as_guest() -> Iterator[None]:
    """Our Trainers must not print their notes, nor end the caller's process at Ctrl-C."""
    try:
        with quiet_lightning():
            yield
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):
            raise stop.__context__ from None
        raise


@_as_guest()
def predict(config: str | Path | None = None, **options: Any) -> pipeline.Results | None:
    """Run the main job and save its results. In a job of several ranks, the others get None."""
    return pipeline.predict(load_config(config, options))


@_as_guest()
def classify(
    classifier: Classifier | str | Path, images: Images, **options: Any
) -> pd.DataFrame | None:
    """`key`, `prediction` and scores for each image."""
    return inference.classify_images(
        _loaded(classifier), _listed(images), load_config(None, options)
    )


@_as_guest()
def embed(images: Images, **options: Any) -> tuple[list[str], Tensor] | None:
    """The images' keys and their unit embeddings [N, D]."""
    data = inference.encode_images(load_config(None, options), _listed(images))
    return None if data is None else (data.table["key"].tolist(), data.embeddings)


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
    fitted = make_method(method, settings.settings.get(method, {}))
    if "captions" in fitted.uses:
        raise UserError(f"{method} captions images, so it cannot fit on embeddings. Use predict.")
    backbone = load_backbone(settings.model, settings.cache_dir)
    embedder = TextEmbedder(backbone, settings.cache_dir)
    unit_rows = _unit_rows(embeddings, width=embedder(["a photo"]).shape[1])
    columns = {"label": labels, "attribute": attributes, "split": splits, "unit": units}
    dataset = dataset_of(len(unit_rows), columns, settings.task)
    fitted.check(dataset.task)
    prompts = Prompts(dataset.task, embedder)
    data = Encoded(dataset.table, unit_rows, prompts, dataset.train_counts, seed=settings.seed)
    fitted.fit(prompts, data.pool(fitted))
    resolved = settings.model_copy(update={"task": dataset.task})
    return Classifier(fitted, resolved, backbone.identity, unit_rows.shape[1])


def classify_embeddings(classifier: Classifier | str | Path, embeddings: ArrayLike) -> pd.DataFrame:
    """`prediction` and scores for each row of embeddings [N, D] from the classifier's model."""
    classifier = _loaded(classifier)
    if needs := classifier.method.uses & {"test attribute", "test captions"}:
        name = method_name(classifier.method)
        raise UserError(f"{name} needs the {min(needs)} as well as embeddings. Use another method.")
    queries = Queries(_unit_rows(embeddings, classifier.width))
    return inference.as_table(classifier.method.score(queries), classifier.classes)


def _loaded(classifier: Classifier | str | Path) -> Classifier:
    return classifier if isinstance(classifier, Classifier) else Classifier.load(classifier)


def _listed(images: Images) -> list[str]:
    return [str(images)] if isinstance(images, str | Path) else [str(image) for image in images]


def _unit_rows(embeddings: ArrayLike, width: int) -> Tensor:
    rows = embeddings if isinstance(embeddings, Tensor) else torch.from_numpy(np.array(embeddings))
    rows = rows.detach().to("cpu", torch.float32)
    if rows.ndim != 2 or rows.shape[1] != width:
        raise UserError(f"The model's embeddings are [N, {width}], and these are {[*rows.shape]}.")
    lengths = rows.norm(dim=1)
    if len(broken := (~(lengths.isfinite() & (lengths > 0))).nonzero()):
        raise UserError(f"Row {int(broken[0])} of the embeddings is zero, NaN or infinite.")
    return normalize(rows, dim=1)
