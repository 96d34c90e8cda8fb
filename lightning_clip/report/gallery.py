"""The report's thumbnails: confident mistakes, and what each method fixed or broke."""

import time
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO
from itertools import zip_longest

import numpy as np
import torch
from PIL.Image import Image

from lightning_clip.embedding.encoded import Run
from lightning_clip.metrics.breakdown import Groups
from lightning_clip.metrics.schema import Json
from lightning_clip.report.wording import challengers, lowest_groups, most_predicted

PER_STRIP = 6
GROUP_STRIPS = 8
METHODS = 6
REFERENCES = 2
SAME_IMAGE = 0.9999
"""The cosine above which a method's reference is a given image of its pool."""

SIDE, REFERENCE_SIDE = 160, 64  # of thumbnails, in pixels
SECONDS, BYTES = 1.5, 2_500_000  # the most that all thumbnails together may take


@dataclass(frozen=True)
class Example:
    row: int  # of `Encoded.table`
    answer: str  # the predicted class
    references: list[int]  # rows of the nearest reference images


@dataclass(frozen=True)
class Strip:
    title: str
    total: int  # how many images the examples stand for
    examples: list[Example]


class Examples:
    def __init__(self, run: Run, metrics: Json) -> None:
        self.run, self.metrics, self.baseline = run, metrics, metrics["baseline"]
        self.rows, self.predictions = run.rows, run.predictions()
        self.labels = run.data.column("label", self.rows).numpy()

    def confident(self) -> list[Strip]:
        """For data without labels: the baseline's surest images of each class."""
        predicted, classes = self.predictions[self.baseline], self.run.data.task.classes
        strips = [
            self._strip(classes[label], np.flatnonzero(predicted == label), self.baseline)
            for label in most_predicted(self.metrics, GROUP_STRIPS)
        ]
        return [strip for strip in strips if strip.total]

    def mistakes(self) -> list[Strip]:
        """The baseline's most confident mistakes in its lowest groups, the lowest first."""
        data = self.run.data
        groups = Groups(self.labels, data.column("attribute", self.rows), data.task)
        wrong = ~self._right(self.baseline)[groups.scored]
        results, names = self.metrics["methods"][self.baseline]["groups"], groups.names
        strips = []
        for name in lowest_groups(self.metrics, self.baseline, GROUP_STRIPS):
            positions = groups.scored[wrong & (groups.index == names.index(name))]
            if len(positions):
                strips.append(self._strip(name, positions, self.baseline))
        return sorted(strips, key=lambda strip: results[strip.title]["accuracy"])

    def changes(self) -> dict[str, list[Strip]]:
        """What the best methods fixed and broke, compared with the baseline."""
        before, found = self._right(self.baseline), {}
        for name in challengers(self.metrics)[:METHODS]:
            after = self._right(name)
            found[name] = [
                self._strip("Fixed", np.flatnonzero(after & ~before), name),
                self._strip("Broke", np.flatnonzero(before & ~after), name),
            ]
        return found

    def _right(self, method: str) -> np.ndarray:
        return self.predictions[method] == self.labels

    def _strip(self, title: str, positions: np.ndarray, method: str) -> Strip:
        """Of these evaluated images, those on which the method leads its second choice by most."""
        top = self.run.scores[method][positions].topk(2).values
        order = (top[:, 0] - top[:, 1]).argsort(descending=True, stable=True)[:PER_STRIP]
        chosen = positions[order.numpy()]
        rows, classes = self.rows[chosen], self.run.data.task.classes
        answers = [classes[label] for label in self.predictions[method][chosen]]
        examples = map(Example, rows.tolist(), answers, self._references(method, rows))
        return Strip(title, len(positions), list(examples))

    def _references(self, name: str, rows: torch.Tensor) -> list[list[int]]:
        """For each image, the rows of the method's references that have the highest cosine."""
        if name not in self.run.methods:  # a prediction column
            return [[] for _ in rows]
        method, data = self.run.methods[name], self.run.data
        references, pool = method.references(), data.rows(method.pool)
        if references is None or not (len(references) and len(pool) and len(rows)):
            return [[] for _ in rows]
        references = references.to(data.embeddings)
        nearest = (data.embeddings[rows] @ references.T).topk(min(REFERENCES, len(references)))
        # A method keeps vectors, so look for their images in its pool: [pool, images, REFERENCES].
        cosines = torch.tensordot(data.embeddings, references[nearest.indices], ([1], [2]))[pool]
        best, index = cosines.max(0)
        return [pool[i[c > SAME_IMAGE]].tolist() for c, i in zip(best, index, strict=True)]


def thumbnails(
    picture: Callable[[int], Image], strips: Sequence[Strip]
) -> dict[tuple[int, int], str]:
    """Data URIs by (row, side), as many as fit the time and the size allowed."""
    found: dict[tuple[int, int], str] = {}
    deadline, size = time.monotonic() + SECONDS, 0
    for row, side in _in_turns(strips):
        if time.monotonic() > deadline or size > BYTES:
            break
        if (row, side) not in found:
            try:
                found[row, side] = _data_uri(picture(row), side)
            except (OSError, ValueError):  # gone since it was encoded; its scores still stand
                continue
        size += len(found[row, side])
    return found


def _in_turns(strips: Sequence[Strip]) -> Iterator[tuple[int, int]]:
    """Rows and sides. Images may be slow to read, so each strip gets one before any gets two."""
    for turn in zip_longest(*(strip.examples for strip in strips)):
        for example in filter(None, turn):
            yield example.row, SIDE
            yield from ((row, REFERENCE_SIDE) for row in example.references)


def _data_uri(image: Image, side: int) -> str:
    small, buffer = image.convert("RGB"), BytesIO()
    small.thumbnail((side, side))
    small.save(buffer, "JPEG", quality=70)
    return f"data:image/jpeg;base64,{b64encode(buffer.getvalue()).decode()}"
