"""From embeddings to the table that `classify`, `classify_embeddings` and `Predictor` return."""

import threading
from collections.abc import Iterable
from contextlib import nullcontext

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_clip.methods.base import Queries
from lightning_clip.methods.registry import is_built_in
from lightning_clip.methods.running import score_method
from lightning_clip.serving.classifier import Classifier
from lightning_clip.serving.module import joined_rows
from lightning_clip.utils.guest import inferring

_one_plug_in = threading.RLock()  # it may keep state, and seeding it is process-wide


def decide(classifier: Classifier, batches: Iterable[Queries]) -> pd.DataFrame:
    """`prediction`, and `score:CLASS` for each class. The batches lie on the method's device."""
    classes = classifier.classes
    parts = [_scores(classifier, batch) for batch in batches]
    scores = joined_rows(parts).numpy() if parts else np.empty((0, len(classes)), np.float32)
    table = pd.DataFrame(scores, columns=[f"score:{name}" for name in classes], copy=False)
    table.insert(0, "prediction", pd.array(classes, dtype="str")[scores.argmax(1)])
    return table


def _scores(classifier: Classifier, batch: Queries) -> Tensor:
    method, seed = classifier.method, classifier.config.seed
    with inferring(), nullcontext() if is_built_in(method) else _one_plug_in:
        return score_method(method, batch, len(classifier.classes), seed).cpu()
