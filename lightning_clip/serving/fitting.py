"""Giving a fitted classifier its probabilities, and what the config's `decisions` asks for."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from torch import Tensor

from lightning_clip.config.decisions import DecisionsConfig
from lightning_clip.embedding.encoded import Encoded
from lightning_clip.methods.auto import in_effect
from lightning_clip.methods.base import Method, Queries
from lightning_clip.methods.dat import Dat
from lightning_clip.methods.registry import is_built_in, method_name
from lightning_clip.methods.running import blamed, score_method
from lightning_clip.serving.classifier import Classifier
from lightning_clip.serving.decisions import NO_PROBABILITIES, with_class_shares
from lightning_clip.serving.operating_points import (
    Abstention,
    OperatingPoint,
    Recall,
    images_needed,
)
from lightning_clip.serving.probabilities import Probabilities, as_logits
from lightning_clip.serving.set_aside import SetAside
from lightning_clip.utils.errors import UserError, suggest
from lightning_clip.utils.guest import plain_float32


def has_probabilities(method: Method) -> bool:
    """Whether it gets them, given enough labelled images."""
    return is_built_in(method) and type(method).held_out_scores is not Method.held_out_scores


def deciding(
    options: DecisionsConfig, methods: Mapping[str, Method], optional: Collection[str] = ()
) -> list[str]:
    """The names of the methods that the `options` are for, if they ask for anything.

    `optional` methods may have been left out of the `methods`.
    """
    if not (options.has_point or options.class_shares):
        return []

    def fault(method: Method) -> str | None:
        if options.class_shares and not has_probabilities(method):
            return NO_PROBABILITIES
        if method.uses & {"test attribute", "test captions"}:
            return "needs more than an image to score it. Use another method, such as balanced."
        return None

    able = [name for name, method in methods.items() if not fault(method)]
    supervised = [name for name in able if "class" in methods[name].uses]
    names = options.methods or supervised or able or list(methods)
    names = [name for name in names if name in methods or name not in optional]
    for name in names:
        if name not in methods:
            raise UserError(f"decisions.methods: {name!r} is not run. {suggest(name, methods)}")
        if cause := fault(methods[name]):
            raise UserError(f"decisions: {name} {cause}")
    return names


def with_decisions(
    classifier: Classifier,
    data: Encoded,
    aside: SetAside | None,
    is_deciding: bool = True,
    embeddings: Callable[[Tensor], Tensor] | None = None,
) -> Classifier:
    """With probabilities, and if it `is_deciding`, its config's class shares and operating point.

    `embeddings` gives those of any ascending rows, for `data` that holds none.
    """
    method, options, classes = classifier.method, classifier.config.decisions, classifier.classes
    if has_probabilities(method):
        pool = data.pool(method)
        if embeddings:
            pool = replace(pool, embeddings=embeddings(data.pool_rows(method)))
        with blamed(method, "cross-validation"), plain_float32():
            held = method.held_out_scores(data.prompts, pool)
            classifier = classifier.with_parts(Probabilities.fit(held) if held else None)
    if not is_deciding:
        return classifier
    classifier = with_class_shares(classifier, options)
    if aside is None:
        return classifier
    embeddings = embeddings or data.embeddings.__getitem__
    # All of an image's DAT scores shrink where it is sparse, so only their ratio shows a lead.
    takes_log = isinstance(in_effect(method), Dat)
    batches = (Queries(embeddings(rows)) for rows in aside.samples.values())
    scores = [
        as_logits(score_method(method, batch, len(classes), data.seed), takes_log)
        for batch in batches
    ]
    point: OperatingPoint | None
    if rate := options.max_error:
        labels = [data.column("label", rows) for rows in aside.samples.values()]
        samples = list(zip(scores, labels, strict=True))
        if not (point := Abstention.fit(samples, rate, options.confidence, aside.over)):
            raise _unreached(classifier, dict(zip(aside.samples, samples, strict=True)), rate)
    else:
        ((name, target),) = options.recall.items()
        point = Recall.fit(scores, classes.index(name), target, options.confidence, aside.over)
    return classifier.with_parts(replace(point, takes_log=takes_log))


def _unreached(
    classifier: Classifier, samples: dict[str, tuple[Tensor, Tensor]], rate: float
) -> UserError:
    """It names the group whose errors are least clearly below the rate: a weak or a small one."""
    counts = {
        name: (int((scores.argmax(1) != labels).sum()), len(labels))
        for name, (scores, labels) in samples.items()
    }
    needed = images_needed(classifier.config.decisions)
    name = max(counts, key=lambda name: (counts[name][0] + rate * needed) / counts[name][1])
    return UserError(
        f"{method_name(classifier.method)} cannot promise decisions.max_error {rate:g} at any "
        f"threshold, so its classifier is not saved. In {name!r} it gets {counts[name][0]:,} of "
        f"the {counts[name][1]:,} images set aside wrong, and even {needed:,} flawless answers "
        "would only just do. Label more images there, or allow more errors."
    )
