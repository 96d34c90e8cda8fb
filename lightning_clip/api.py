"""The Python API. Keyword options are those of a config file, nested in the same way."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lightning_clip import pipeline
from lightning_clip.config.load import load_config
from lightning_clip.config.run import Config
from lightning_clip.data.audited import without_audit_bins
from lightning_clip.data.frames import load_with_frames, stored_frame
from lightning_clip.data.load import ARGUMENTS, dataset_of
from lightning_clip.embedding.encoded import Encoded
from lightning_clip.embedding.given import as_rows, check_model, chosen_rows, unit_batches, width_of
from lightning_clip.embedding.texts import TextEmbedder
from lightning_clip.methods.base import Prompts, Queries
from lightning_clip.methods.registry import check_methods, make_method
from lightning_clip.methods.running import fit_method
from lightning_clip.models.backbone import as_fitted_on, load_backbone
from lightning_clip.serving.classifier import Classifier
from lightning_clip.serving.classify import classify_images, encode_images
from lightning_clip.serving.decisions import as_asked
from lightning_clip.serving.drift import decide_with_drift
from lightning_clip.serving.export.command import export_classifier
from lightning_clip.serving.fitting import deciding, with_decisions
from lightning_clip.serving.set_aside import with_set_aside
from lightning_clip.serving.training import TrainingImages, training_splits
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.guest import as_guest

Images: TypeAlias = str | Path | Sequence[str | Path] | pd.DataFrame
"""Image files, folders, patterns or shards, or tables that list files."""


@as_guest()
def predict(config: str | Path | None = None, **options: Any) -> pipeline.Results | None:
    """Run the main job and save its results. Under torchrun or srun, only rank 0 gets them.

    If a method fails, the others' results are saved, and then `UserError` is raised.
    """
    if results := pipeline.predict(load_with_frames(config, options)):
        results.raise_failures()
    return results


@as_guest()
def classify(
    classifier: Classifier | str | Path, images: Images, **options: Any
) -> pd.DataFrame | None:
    """`key`, `prediction`, any probabilities, and scores for each image."""
    config = load_config(None, options)
    return classify_images(_loaded(classifier), _listed(images, config), config)


@as_guest()
def embed(images: Images, **options: Any) -> tuple[list[str], Tensor] | None:
    """The images' keys and their unit embeddings [N, D]."""
    config = load_config(None, options)
    data = encode_images(config, _listed(images, config))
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
    is_deciding = bool(deciding(settings.decisions, {method: unfitted}, settings.decisions.methods))
    backbone = load_backbone(settings.model, settings.cache_dir)
    width = width_of(backbone, settings.cache_dir)
    rows = as_rows(embeddings, width)
    check_model(rows, ARGUMENTS, backbone, settings.cache_dir)
    columns = {"label": labels, "attribute": attributes, "split": splits, "unit": units}
    dataset = dataset_of(len(rows), columns, without_audit_bins(settings))
    unfitted.check(dataset.task)
    settings.decisions.check_classes(dataset.task.classes)
    prompts = Prompts(dataset.task, TextEmbedder(backbone, settings.cache_dir, task=dataset.task))
    left_out = torch.empty(len(rows), 0)  # so that the pool's are the only copy of the embeddings
    data = Encoded(dataset.table, left_out, prompts, dataset.train_counts, seed=settings.seed)
    aside, batches = None, (batch for _, batch in unit_batches(rows))
    if is_deciding:
        data, aside = with_set_aside(data, settings, unfitted.pool, batches)
    kept = data.rows(kept_splits := training_splits(unfitted, data))
    pooled = chosen_rows(rows, kept)
    training = TrainingImages(
        replace(data, table=data.table.iloc[kept.numpy()], embeddings=pooled), kept_splits
    )
    if not torch.equal(kept, data.pool_rows(unfitted)):
        pooled = chosen_rows(rows, data.pool_rows(unfitted))
    fitted = fit_method(unfitted, prompts, replace(data.pool(unfitted), embeddings=pooled))
    resolved = settings.model_copy(update={"task": dataset.task})
    del pooled  # a plug-in may have changed it
    classifier = training.remembered_by(
        Classifier(fitted, resolved, as_fitted_on(backbone.identity), width)
    )
    return with_decisions(classifier, data, aside, is_deciding, partial(chosen_rows, rows))


@as_guest()
def classify_embeddings(
    classifier: Classifier | str | Path,
    embeddings: ArrayLike,
    decisions: dict[str, Any] | None = None,
) -> pd.DataFrame:
    """`prediction` and scores for each row of embeddings [N, D] from the classifier's model."""
    options = load_config(None, {"decisions": decisions})
    classifier = as_asked(_loaded(classifier), options.decisions)
    classifier.check_embeddings_suffice()
    rows = as_rows(embeddings, classifier.width)
    return decide_with_drift(classifier, (Queries(batch) for _, batch in unit_batches(rows)))


@as_guest()
def export(
    classifier: Classifier | str | Path, output: str | Path, images: Images = (), **options: Any
) -> dict[str, Any] | None:
    """Write one ONNX model from pixels to the decision, and return the description beside it.

    It is checked under onnxruntime first, also on any `images`.
    """
    config = load_config(None, options)
    return export_classifier(_loaded(classifier), Path(output), _listed(images, config), config)


def _loaded(classifier: Classifier | str | Path) -> Classifier:
    return classifier if isinstance(classifier, Classifier) else Classifier.load(classifier)


def _listed(images: Images, config: Config) -> list[str]:
    if isinstance(images, pd.DataFrame):
        return [str(stored_frame(images, config))]
    return [str(images)] if isinstance(images, str | Path) else [str(image) for image in images]
