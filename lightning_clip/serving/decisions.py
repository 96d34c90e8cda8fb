"""From embeddings to the table that `classify`, `classify_embeddings` and `Predictor` return."""

import threading
from collections.abc import Iterable
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from pandas.api.extensions import ExtensionArray
from pandas.api.internals import create_dataframe_from_blocks
from torch import Tensor

from lightning_clip.config.decisions import DecisionsConfig
from lightning_clip.methods.base import Queries
from lightning_clip.methods.parts.rows import by_blocks
from lightning_clip.methods.registry import is_built_in, method_name
from lightning_clip.methods.running import score_method
from lightning_clip.serving.classifier import Classifier
from lightning_clip.serving.module import joined_rows
from lightning_clip.serving.operating_points import ABSTAINS, Abstention, OperatingPoint, Recall
from lightning_clip.serving.probabilities import MIN_IMAGES, Probabilities
from lightning_clip.serving.unfamiliar import Unfamiliar
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.guest import inferring

NO_PROBABILITIES = (
    "has no probabilities for decisions.class_shares to change. Fit balanced, auto or a probe "
    f"on at least {MIN_IMAGES} labelled images."
)

_one_plug_in = threading.RLock()  # it may keep state, and seeding it is process-wide


def decide(classifier: Classifier, batches: Iterable[Queries]) -> pd.DataFrame:
    """`prediction`, `abstained` if it may, any `probability:CLASS`, `score:CLASS`, `unfamiliar`.

    The last is left out, not False, if there is nothing to compare with. The batches lie on the
    method's device.
    """
    classes, unfamiliar = classifier.classes, classifier.part(Unfamiliar)
    parts, flags = [], [np.zeros(0, bool)]
    for batch in batches:
        parts.append(_scores(classifier, batch))
        if unfamiliar:
            with inferring():
                flags.append(unfamiliar(batch.embeddings).numpy(force=True))
    scores = (
        joined_rows(parts)
        if parts
        else torch.empty(0, len(classes), dtype=torch.float32, device="cpu")
    )
    chosen = by_blocks(partial(choices, classifier), scores, width=len(classes)).numpy()
    columns: dict[str, Any] = {"prediction": _texts(*classes).take(chosen, allow_fill=True)}
    if classifier.part(Abstention):
        columns["abstained"] = chosen == ABSTAINS
    if probabilities := classifier.part(Probabilities):
        columns["probability"] = by_blocks(probabilities, scores, width=len(classes)).numpy()
    columns["score"] = scores.numpy()
    if unfamiliar:
        columns["unfamiliar"] = np.concatenate(flags)
    return _table(columns, classes)


def choices(classifier: Classifier, scores: Tensor) -> Tensor:
    """[N, C] -> [N]: a class, or ABSTAINS. Class shares never move an operating point."""
    if point := operating_point(classifier):
        return point(scores)
    probabilities = classifier.part(Probabilities)
    return (
        probabilities(scores) if probabilities and probabilities.given_shares else scores
    ).argmax(1)


def choosing_statement(classifier: Classifier) -> str | None:
    """How `choices` departs from the highest score, if it does."""
    if point := operating_point(classifier):
        return point.statement(classifier.classes)
    if (probabilities := classifier.part(Probabilities)) and probabilities.given_shares:
        return "It answers the class that is most probable at the given class shares."
    return None


def statements(classifier: Classifier) -> list[str]:
    """What its predictions promise, and where its probabilities hold."""
    probabilities = classifier.part(Probabilities)
    said = [choosing_statement(classifier), probabilities.statement() if probabilities else None]
    return [sentence for sentence in said if sentence]


def operating_point(classifier: Classifier) -> OperatingPoint | None:
    return classifier.part(Recall) or classifier.part(Abstention)


def as_asked(classifier: Classifier, options: DecisionsConfig) -> Classifier:
    """For new images. The `options` may be those that it was fitted with, or other class shares."""
    options.check_classes(classifier.classes)
    recall, abstention = classifier.part(Recall), classifier.part(Abstention)
    fitted = (
        {classifier.classes[recall.label]: recall.target} if recall else {},
        abstention.target if abstention else None,
    )
    if options.has_point and (options.recall, options.max_error) != fitted:
        raise UserError(
            f"decisions.{'recall' if options.recall else 'max_error'} is not what the classifier "
            "was fitted with. An operating point is chosen on labelled images, so fit it again."
        )
    return with_class_shares(classifier, options)


def with_class_shares(classifier: Classifier, options: DecisionsConfig) -> Classifier:
    if not options.class_shares:
        return classifier
    if not (probabilities := classifier.part(Probabilities)):
        raise UserError(f"{method_name(classifier.method)} {NO_PROBABILITIES}")
    shares = [options.class_shares[name] for name in classifier.classes]
    return classifier.with_parts(probabilities.with_shares(shares))


def _table(columns: dict[str, Any], classes: list[str]) -> pd.DataFrame:
    """Of columns [N], or [N, C] for one of each class. Joining frames would take a millisecond."""
    blocks, names = [], list[str]()
    for kind, values in columns.items():
        own = [f"{kind}:{name}" for name in classes] if values.ndim == 2 else [kind]
        block = np.atleast_2d(values.T) if isinstance(values, np.ndarray) else values
        blocks.append((block, np.arange(len(own)) + len(names)))
        names += own
    header = pd.Index(_texts(*names).copy())
    return create_dataframe_from_blocks(blocks, pd.RangeIndex(len(values)), header)


@lru_cache(maxsize=32)
def _texts(*texts: str) -> ExtensionArray:
    return pd.array(texts, dtype="str")


def _scores(classifier: Classifier, batch: Queries) -> Tensor:
    method, seed = classifier.method, classifier.config.seed
    with inferring(), nullcontext() if is_built_in(method) else _one_plug_in:
        return score_method(method, batch, len(classifier.classes), seed).cpu()
