"""How a batch of new images compares with training: predictions against predictions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy.stats import binom, hypergeom
from torch import Tensor

from lightning_clip.methods.base import Queries
from lightning_clip.methods.parts.rows import group_names
from lightning_clip.serving.classifier import Classifier
from lightning_clip.serving.decisions import decide
from lightning_clip.serving.parts import Part
from lightning_clip.serving.unfamiliar import MIN_PICTURES, Unfamiliar

MIN_IMAGES = 30  # fewer are often of one kind, and nothing is concluded from them
MIN_CHANGE = 0.05  # of a share; a large batch would make any change significant
CHANCE = 0.001  # that a batch like training is said to differ, in each of the three respects
SHOWN = 3

Drift = dict[str, Any]


@dataclass(frozen=True)
class TrainingMix(Part):
    """It goes by the highest score, so class shares and operating points leave it valid."""

    counts: Tensor  # [C, max(M, 1)], by class and guessed attribute
    attributes: Tensor  # [M, D]; an image is guessed to have the nearest. M is 0 if nothing tells.

    @classmethod
    def of(cls, classifier: Classifier, attributes: Tensor, embeddings: Tensor) -> Self:
        return cls(_decide_and_count(classifier, attributes, [Queries(embeddings)])[1], attributes)


def decide_with_drift(classifier: Classifier, batches: Iterable[Queries]) -> pd.DataFrame:
    """`decide`, with the comparison in the table's `attrs["drift"]`."""
    drift: Drift = dict.fromkeys(("images", "unfamiliar", "classes", "groups"))
    if mix := classifier.part(TrainingMix):
        table, counts = _decide_and_count(classifier, mix.attributes, batches)
        now, then = counts.numpy(), mix.counts.numpy(force=True)
        drift["classes"] = _of_mix(classifier.classes, now.sum(1), then.sum(1))
        if len(mix.attributes):
            names = group_names(classifier.config.task)
            drift["groups"] = _of_mix(names, now.flatten(), then.flatten())
    else:
        table = decide(classifier, batches)
    if unfamiliar := classifier.part(Unfamiliar):
        drift["unfamiliar"] = _of_flags(table["unfamiliar"], unfamiliar.usual_share)
    table.attrs["drift"] = drift | {"images": len(table)}
    return table


def _decide_and_count(
    classifier: Classifier, attributes: Tensor, batches: Iterable[Queries]
) -> tuple[pd.DataFrame, Tensor]:
    guesses = [torch.zeros(0, dtype=torch.int64)]

    def watched() -> Iterator[Queries]:
        for batch in batches:
            if len(attributes):
                guesses.append(torch.cdist(batch.embeddings, attributes).argmin(1).cpu())
            yield batch

    table, width = decide(classifier, watched()), max(len(attributes), 1)
    best = torch.from_numpy(table.filter(regex="^score:").to_numpy().argmax(1))
    groups = best * width + (torch.cat(guesses) if len(attributes) else 0)
    return table, groups.bincount(minlength=len(classifier.classes) * width).view(-1, width)


def _of_flags(flags: pd.Series, usual: float) -> Drift:
    count = int(flags.sum())
    share = count / max(len(flags), 1)
    # Training's own share is too small to measure well, so the batch must clearly exceed this.
    is_more = binom.sf(count - 1, len(flags), max(usual, MIN_CHANGE)) < CHANCE
    differs = bool(is_more) if len(flags) >= MIN_IMAGES else None
    return {"count": count, "batch": share, "training": usual, "differs": differs}


def _of_mix(names: Sequence[str], now: np.ndarray, then: np.ndarray) -> Drift:
    """Fisher's exact test of each share. Names that occur in neither are left out."""
    sizes = now.sum(), then.sum()
    draws = hypergeom(sum(sizes), now + then, sizes[0])
    chance = 2 * np.minimum(draws.cdf(now), draws.sf(now - 1)) * np.count_nonzero(now + then)
    columns = {"batch": now / max(sizes[0], 1), "training": then / sizes[1], "chance": chance}
    shares = pd.DataFrame(columns, index=names)[now + then > 0]
    change = (shares["batch"] - shares["training"]).abs()
    changed = change[(change >= MIN_CHANGE) & (shares["chance"] < CHANCE)]
    differs = changed.sort_values(ascending=False, kind="stable").index.tolist()
    return shares[["batch", "training"]].to_dict() | {
        "differs": differs if sizes[0] >= MIN_IMAGES else None
    }


def drift_lines(drift: Drift) -> Iterator[str]:
    if flags := drift["unfamiliar"]:
        verdict = "clearly more than the" if flags["differs"] else "against"
        yield (
            f"Unfamiliar: {flags['count']:,} of {drift['images']:,} ({flags['batch']:.1%}), "
            f"{verdict} {flags['training']:.1%} in training."
        )
    else:
        yield (
            "Unfamiliar: not checked, since the classifier holds nothing to compare with. Fit it "
            f"again, in a run that learns from {MIN_PICTURES} or more different images."
        )
    if drift["classes"] and drift["images"] < MIN_IMAGES:
        yield f"Mix of classes: not compared with training, which takes {MIN_IMAGES} images."
        return
    for key, title in (("classes", "classes by top score"), ("groups", "guessed groups")):
        if mix := drift[key]:
            yield f"Mix of {title}: {_changes(mix)}."


def _changes(mix: Drift) -> str:
    if not (names := mix["differs"]):
        return "no clear change from training"
    parts = [f"{n} {mix['batch'][n]:.0%} ({mix['training'][n]:.0%} in training)" for n in names]
    more = f", and {len(parts) - SHOWN} more" if len(parts) > SHOWN else ""
    return ", ".join(parts[:SHOWN]) + more
