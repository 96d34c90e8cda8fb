"""The report's thumbnails: confident mistakes, and what each method fixed or broke."""

import time
from base64 import b64encode
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from io import BytesIO
from itertools import chain, zip_longest

import numpy as np
import torch
from PIL.Image import Image

from lightning_clip.embedding.encoded import Run
from lightning_clip.finding.found import Found
from lightning_clip.metrics.breakdown import Groups
from lightning_clip.metrics.schema import Json
from lightning_clip.report import wording

PER_STRIP = 6
GROUP_STRIPS = 8
METHODS = 6
REFERENCES = 2
SAME_IMAGE = 0.9999
"""The cosine above which a method's reference is a given image of its pool."""

SIDE, REFERENCE_SIDE = 160, 64  # of thumbnails, in pixels
SECONDS, BYTES = 1.5, 2_500_000  # the most that one call of `thumbnails` may take

Thumbnail = tuple[int, int]  # a row of `Encoded.table`, and a side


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
    out_of: int = 0  # the size of their group
    is_found: bool = False

    def thumbnails(self) -> list[Thumbnail]:
        return [
            thumbnail
            for example in self.examples
            for thumbnail in [
                (example.row, SIDE),
                *((r, REFERENCE_SIDE) for r in example.references),
            ]
        ]


class Examples:
    def __init__(self, run: Run, metrics: Json, found: Found | None = None) -> None:
        self.run, self.metrics, self.found = run, metrics, found
        self.model = wording.subject(metrics)
        self.rows, self.predictions = run.rows, run.predictions()
        self.labels = run.data.column("label", self.rows).numpy()

    def confident(self) -> list[Strip]:
        """For data without labels: the model's surest images of each class."""
        predicted, classes = self.predictions[self.model], self.run.data.task.classes
        strips = [
            self._strip(classes[label], np.flatnonzero(predicted == label), self.model)
            for label in wording.most_predicted(self.metrics, GROUP_STRIPS)
        ]
        return [strip for strip in strips if strip.total]

    def mistakes(self) -> list[Strip]:
        """The model's most confident mistakes in its lowest groups, the lowest first."""
        wrong, found = ~self._right(self.model), self._found_members()
        strips = [
            replace(
                self._strip(name, positions[wrong[positions]], self.model),
                out_of=len(positions),
                is_found=is_found,
            )
            for is_found, members in ((True, found), (False, self._known_members(bool(found))))
            for name, positions in members.items()
            if wrong[positions].any()
        ]
        return sorted(strips, key=lambda strip: -strip.total / strip.out_of)[:GROUP_STRIPS]

    def changes(self) -> dict[str, list[Strip]]:
        """What the best methods fixed and broke, compared with the model."""
        before, found = self._right(self.model), {}
        for name in wording.challengers(self.metrics)[:METHODS]:
            after = self._right(name)
            found[name] = [
                self._strip("Fixed", np.flatnonzero(after & ~before), name),
                self._strip("Broke", np.flatnonzero(before & ~after), name),
            ]
        return found

    def _found_members(self) -> dict[str, np.ndarray]:
        """Positions among the evaluated images. None where known groups take their place."""
        if not (self.found and wording.leading(self.metrics).is_found):
            return {}
        names = wording.found_to_show(self.metrics, [self.model], GROUP_STRIPS)
        index, numbers = self.found.index, map(self.found.names.index, names)
        return {name: np.flatnonzero(index == g) for name, g in zip(names, numbers, strict=True)}

    def _known_members(self, without_split_classes: bool) -> dict[str, np.ndarray]:
        data = self.run.data
        groups = Groups(self.labels, data.column("attribute", self.rows), data.task)
        found = self.metrics["found_groups"].values() if without_split_classes else ()
        split, names = {group["class"] for group in found}, groups.names
        return {
            name: groups.scored[groups.index == names.index(name)]
            for name in wording.lowest_groups(self.metrics, self.model, GROUP_STRIPS)
            if name not in split
        }

    def _right(self, method: str) -> np.ndarray:
        return self.predictions[method] == self.labels

    def _strip(self, title: str, positions: np.ndarray, method: str) -> Strip:
        order = self._merit(positions, method).argsort(descending=True, stable=True)[:PER_STRIP]
        chosen = positions[order.numpy()]
        rows, classes = self.rows[chosen], self.run.data.task.classes
        answers = [classes[label] for label in self.predictions[method][chosen]]
        examples = map(Example, rows.tolist(), answers, self._references(method, rows))
        return Strip(title, len(positions), list(examples))

    def _merit(self, positions: np.ndarray, method: str) -> torch.Tensor:
        """The method's lead over its second choice. A column has none: typical images lead."""
        if method not in self.run.methods:
            embeddings = self.run.data.embeddings[self.rows[positions]]
            return embeddings @ embeddings.sum(0)
        top = self.run.scores[method][positions].topk(2).values
        return top[:, 0] - top[:, 1]

    def _references(self, name: str, rows: torch.Tensor) -> list[list[int]]:
        """For each image, the rows of the method's references that have the highest cosine."""
        method, data = self.run.methods.get(name), self.run.data
        references = method.references() if method else None
        pool = data.rows(method.pool if method else ())
        if references is None or not (len(references) and len(pool) and len(rows)):
            return [[] for _ in rows]
        references = references.to(data.embeddings)
        nearest = (data.embeddings[rows] @ references.T).topk(min(REFERENCES, len(references)))
        # A method keeps vectors, so look for their images in its pool: [pool, images, REFERENCES].
        cosines = torch.tensordot(data.embeddings, references[nearest.indices], ([1], [2]))[pool]
        best, index = cosines.max(0)
        return [pool[i[c > SAME_IMAGE]].tolist() for c, i in zip(best, index, strict=True)]


def thumbnails(
    picture: Callable[[int], Image], strips: Sequence[Sequence[Thumbnail]]
) -> dict[Thumbnail, str]:
    """Data URIs, as many as fit the time and the size allowed.

    Images may be slow to read, so each strip gets one before any gets two.
    """
    found: dict[Thumbnail, str] = {}
    deadline, size = time.monotonic() + SECONDS, 0
    for row, side in filter(None, chain.from_iterable(zip_longest(*strips))):
        if time.monotonic() > deadline or size > BYTES:
            break
        if (row, side) not in found:
            try:
                found[row, side] = data_uri(picture(row), side)
            except (OSError, ValueError):  # gone since it was encoded; its scores still stand
                continue
        size += len(found[row, side])
    return found


def data_uri(image: Image, side: int) -> str:
    small, buffer = image.convert("RGB"), BytesIO()
    small.thumbnail((side, side))
    small.save(buffer, "JPEG", quality=70)
    return f"data:image/jpeg;base64,{b64encode(buffer.getvalue()).decode()}"
