"""A saved classifier on embeddings that the user already has. No model is loaded."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from lightning_clip.config.section import absolute
from lightning_clip.data.vectors import HOW_TO_SKIP, name_broken, open_vectors, read_vectors
from lightning_clip.methods.base import Queries
from lightning_clip.serving.classifier import Classifier
from lightning_clip.serving.drift import decide_with_drift
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.launchers import launched_place


def vectors_among(images: Sequence[str]) -> Path | None:
    """The .npy file that was given in place of images, if one was."""
    files = [name for name in images if name.lower().endswith((".npy", ".npz"))]
    if files and len(images) > 1:
        raise UserError(f"{files[0]} holds embeddings, whose keys are its rows. Give it alone.")
    return Path(absolute(files[0])) if files else None


def classify_vectors(classifier: Classifier, path: Path, may_skip: bool) -> pd.DataFrame | None:
    """A key is the row's number, from 0. Ranks other than 0 get None."""
    classifier.check_embeddings_suffice()
    count, width = open_vectors(path).shape
    if width != classifier.width:
        raise UserError(
            f"{path} has {width} numbers in a row, and the classifier takes {classifier.width}. "
            f"Give embeddings from its model, {classifier.config.model.name}."
        )
    if (place := launched_place()) and place.rank:
        return None
    is_broken = np.zeros(count, bool)

    def batches() -> Iterator[Queries]:
        for rows, vectors in read_vectors(path, np.arange(count)):
            is_broken[rows] = np.isnan(vectors[:, 0])
            if not is_broken[rows].all():
                yield Queries(torch.from_numpy(vectors[~is_broken[rows]]))
        if is_broken.any():
            fault = name_broken(np.flatnonzero(is_broken), path)
            if is_broken.all() or not may_skip:
                raise UserError(f"{fault} {HOW_TO_SKIP}")
            log.warning(f"{fault} They are skipped.")

    decisions = decide_with_drift(classifier, batches())
    decisions.insert(0, "key", np.flatnonzero(~is_broken).astype(str))
    return decisions
