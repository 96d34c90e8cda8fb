"""Trying the usual suspects, such as the place or the style, where the task names no attribute.

If every waterbird is on water, no image shows that the water is beside the point. But the model
knows "a forest" from "the ocean", finds the pool split between the two, and can still tell the
birds apart without them. The suspect is then treated as if the user had named it.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_clip.methods.base import UNKNOWN, Pool, Prompts
from lightning_clip.methods.parts.attributes import attribute_span, mixture
from lightning_clip.methods.parts.cues import evidence
from lightning_clip.methods.parts.effects import span_of_differences, without
from lightning_clip.methods.parts.rows import SAMPLE, generator, means, nearest_prompts, random_rows
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import some

MIN_ROWS = 6
MIN_GAP = 4  # between the clusters, in standard deviations; halving one cluster gives about 3
LUCK = 4  # rows for each further cluster at which twice that gap is asked
SAME_KIND = 0.4  # the overlap from which some prompts speak of what a suspect's do
MIN_MATCHED = 0.6  # how well the prompts must match the labels, as a share of the suspect's match
PAIRS = 2_000
ANY_IMAGE = "a photo"
MIN_FIT = 0.015  # the cosine by which the class prompts must fit their images better than that
CLEAR_FIT = 0.04  # from which they name a thing that is plainly there, such as a waterbird
CLEAR_SAME_KIND = 0.5  # and may then overlap a suspect a little more


@dataclass(frozen=True)
class Suspect:
    template: str
    values: str  # parted by commas

    def names(self) -> list[str]:
        return self.values.split(", ")


# Colours and shapes are left out, since they are too often what the classes rightly differ in.
SUSPECTS = (
    Suspect(
        "a photo of {attribute}.",
        "a forest, a grassy field, mountains, a desert, snow, the ocean, a lake, a beach, the sky, "
        "a city street, a room indoors, an underwater scene, a plain white background, "
        "a plain black background",
    ),
    Suspect(
        "{attribute}.",
        "a photo, a painting, a cartoon, a sketch, a 3D render, a black and white photo, "
        "a screenshot, a blurry photo",
    ),
    Suspect("a photo of {attribute}.", "daylight, night, fog"),
    Suspect("a photo of {attribute}.", "a man, a woman"),
    Suspect("a photo of {attribute}.", "a child, a young adult, an old person"),
    Suspect(
        "a photo of {attribute}.",
        "a white person, a black person, an Asian person, an Indian person",
    ),
)


def with_suspect(prompts: Prompts, pool: Pool) -> Prompts:
    """The prompts, with the suspect that says most about the class as their task's attribute.

    An attribute that has a name but no labels only yields to a suspect of its own kind, which then
    replaces a lone word, or rewords several.
    """
    task = prompts.task
    worded = len(task.attributes) if task.has_attribute_words else 0
    if task.attribute_wordings or (pool.attributes != UNKNOWN).any() or len(pool) < MIN_ROWS:
        return prompts
    has_label = (pool.labels != UNKNOWN).nonzero().flatten()
    judges = [pool[has_label[random_rows(len(has_label), PAIRS, pool.seed)]]]
    # Labels that were picked for being odd can make good prompts look bad, so the rest may vouch.
    if (picked := judges[0].is_picked) is not None and picked.any():
        fair = judges[0][~picked]
        judges += [fair] if len(fair.labels.unique()) > 1 else []
    pool = pool[random_rows(len(pool), SAMPLE, pool.seed)]
    guesses = nearest_prompts(pool.embeddings, prompts.classes)
    labels = pool.labels.where(pool.labels != UNKNOWN, guesses)
    present, classes = labels.unique(return_inverse=True)
    typical = means(pool.embeddings, classes)
    # Names such as "type 1" match the labels only by luck, and cannot stand in for a suspect.
    fit = (typical * (prompts.classes[present] - prompts.embed([ANY_IMAGE]))).sum(1).mean()
    if not worded and fit < MIN_FIT:
        return prompts
    limit = CLEAR_SAME_KIND if fit > CLEAR_FIT else SAME_KIND
    centres = torch.zeros_like(prompts.classes)
    centres[present] = _centred(typical)

    best, most = prompts, 0.0
    for suspect in SUSPECTS:
        texts = _naming(prompts, suspect.template, suspect.names()).attributes  # [values, D]
        is_class = _is_of_kind(_centred(prompts.classes), texts, limit)
        if is_class or (worded and not _is_of_kind(attribute_span(prompts), texts)):
            continue
        nearest = nearest_prompts(centres, texts)  # [C], the value that sets each class apart
        used = nearest[present].unique()
        values = _clusters(pool.embeddings @ texts[used].T)
        if values is None or (says := evidence(values, classes)) <= most:
            continue
        # Unless the prompts know the classes without it, the suspect may be all there is to them.
        without_it = without(prompts.classes, span_of_differences(texts[used]))
        if any(
            _matched(without_it, labelled) >= MIN_MATCHED * _matched(texts[nearest], labelled)
            for labelled in judges
        ):
            names = [suspect.names()[index] for index in used]
            best, most = _naming(prompts, suspect.template, names), says
    if not most:
        return prompts
    if worded > 1:
        return _reworded(prompts, best)
    log.info(
        f"Ignoring a likely cue: to the model, the images look like {some(best.task.attributes)}. "
        "That is a guess, and no fact about any of them. The setting suspects turns it off."
    )
    return best


def _matched(classes: Tensor, labelled: Pool) -> float:
    """How much more often two images fit their classes' prompts [C, D] better than swapped.

    That is 0 for guessing, and 1 at best or without a pair. Unlike accuracy, it does not mind a
    prompt that suits every image.
    """
    first = torch.arange(len(labelled)).repeat(max(PAIRS // max(len(labelled), 1), 1))
    second = first[torch.randperm(len(first), generator=generator(labelled.seed))]
    images, labels = labelled.embeddings, labelled.labels
    leads = (images[first] - images[second]) * (classes[labels[first]] - classes[labels[second]])
    return float(leads.sum(1)[labels[first] != labels[second]].sign().mean().nan_to_num(1))


def _naming(prompts: Prompts, template: str, names: list[str]) -> Prompts:
    """The groups are given their classes' prompts, which spares the model C times M new texts."""
    update = {
        "attributes": names,
        "attribute_prompts": [template],
        "group_prompts": prompts.task.class_prompts,
        "bins": {},
    }
    return replace(prompts, task=prompts.task.model_copy(update=update))


def _reworded(prompts: Prompts, suspect: Prompts) -> Prompts:
    """Each of the suspect's values becomes a further wording of the attribute nearest to it."""
    task = prompts.task
    wordings = dict(zip(task.attributes, task.attribute_texts(), strict=True))
    nearest = nearest_prompts(_centred(suspect.attributes), _centred(prompts.attributes))
    for index, texts in zip(nearest.tolist(), suspect.task.attribute_texts(), strict=True):
        wordings[task.attributes[index]] += texts
    update = {"attribute_wordings": wordings, "wording_prompts": ["{attribute}"]}
    return replace(prompts, task=task.model_copy(update=update))


def _is_of_kind(directions: Tensor, texts: Tensor, limit: float = SAME_KIND) -> bool:
    """Whether much of the `directions` lies in those in which the `texts` differ."""
    return bool((directions @ span_of_differences(texts).T).norm() > limit * directions.norm())


def _centred(rows: Tensor) -> Tensor:
    return rows - rows.mean(0)


def _clusters(scores: Tensor) -> Tensor | None:
    """Each row's cluster [N] by its `scores` [N, M], or None if the clusters are not clear."""
    if scores.shape[1] < 2:
        return None
    blank = torch.full((len(scores),), UNKNOWN)
    guess = mixture(scores, torch.zeros_like(blank), blank)(slice(None))
    values = guess.argmax(1).unique(return_inverse=True)[1]
    points = (scores[:, 1:] - scores[:, :1]).double()
    centres = means(points, values)
    noise = (points - centres[values]).T @ (points - centres[values]) / len(points)
    steps = centres[:, None] - centres
    gaps = (steps @ torch.linalg.pinv(noise) * steps).sum(2).clamp_min(0).sqrt()
    pairs = (values.bincount()[:, None] * values.bincount()).fill_diagonal_(0)
    needed = MIN_GAP * (1 + LUCK * points.shape[1] / len(points))
    return values if (gaps * pairs).sum() > needed * pairs.sum() else None
