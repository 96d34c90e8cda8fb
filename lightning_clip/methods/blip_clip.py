"""BLIP-CLIP: the captions of labelled images vote on a query, by their CLIP text embeddings.

Short captions repeat, so each distinct one is kept once, with its count in every class. The
order of the pool then never decides which of several equal captions is a neighbour.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.methods.base import Method, Pool, Prompts, Queries, Splits, Stored
from lightning_clip.methods.parts.attributes import attribute_span
from lightning_clip.methods.parts.effects import without
from lightning_clip.methods.parts.rows import by_blocks
from lightning_clip.methods.registry import method_name
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import some
from sphere_knn import DensityIndex

MIN_WEIGHT = 1e-6  # so that neighbours that are all equally far still vote


@dataclass
class BlipClip(Method):
    k: PositiveInt | None = None
    """Neighbours that vote. By default, 31 in the balanced vote and 11 in the plain one."""
    vote: Literal["balanced", "plain"] = "balanced"
    """plain is the paper's vote of k images; balanced weighs k distinct captions by class."""
    merge: Literal["votes", "embeddings"] = "votes"
    """With several preambles: average their votes, or each image's caption embeddings."""
    pool: Splits = ("train",)

    captions = Stored[Tensor]("captions")  # [R, D], the distinct ones, set after set
    sizes = Stored[list[int]]("sizes")  # of each set
    counts = Stored[Tensor]("counts")  # [R, C], the images of each class that got the caption
    spurious = Stored[Tensor]("spurious")  # [K, D], directions to ignore

    @property
    def neighbors(self) -> int:
        return self.k or {"balanced": 31, "plain": 11}[self.vote]

    @abstractmethod
    def queries(self, queries: Queries) -> Tensor:
        """[N, sets, D]: what is compared with each set of captions."""

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self.check_pool(pool.labels)
        seen = set(pool.labels.tolist())
        if unseen := [name for y, name in enumerate(prompts.task.classes) if y not in seen]:
            log.warning(
                f"{method_name(self)} has no image of {some(unseen)}, so it never predicts them."
            )
        return self.remember(prompts, pool.labelled())

    def remember(self, prompts: Prompts, pool: Pool) -> Self:
        """`fit` without its checks, for a pool whose classes are all known."""
        assert pool.captions is not None
        labels, count = pool.labels, len(prompts.task.classes)
        sets = [_distinct(rows, labels, count) for rows in self._sets(pool.captions).unbind(1)]
        self.sizes = [len(captions) for captions, _ in sets]
        self.captions = torch.cat([captions for captions, _ in sets])
        self.counts = torch.cat([counts for _, counts in sets])
        # The attributes' words say which directions to ignore, so no label is needed.
        self.spurious = attribute_span(prompts) if self.vote == "balanced" else self.captions[:0]
        vars(self).pop("_indices", None)  # an earlier fit's
        return self

    def score(self, queries: Queries) -> Tensor:
        """[N, C]: each class's share of the vote."""
        points = self.queries(queries)
        width = max((self.neighbors + 1) * self.counts.shape[1], points.shape[1:].numel())
        return by_blocks(self._shares, points, width=width)

    def _shares(self, queries: Tensor) -> Tensor:
        sets = without(queries, self.spurious).unbind(1)
        shares = []
        for points, index, counts in zip(
            sets, self._indices, self.counts.split(self.sizes), strict=True
        ):
            distances, nearest = (found[:, 0] for found in index.neighbors(points))  # [N, k + 1]
            if self.vote == "plain":
                votes = _plain_votes(counts[nearest], self.neighbors)
            else:
                votes = _balanced_votes(counts[nearest], distances) / counts.sum(0).clamp_min(1)
            shares.append(normalize(votes, p=1, dim=1))
        return torch.stack(shares).mean(0)

    def _sets(self, captions: Tensor) -> Tensor:
        """[N, P, D] -> [N, sets, D]: each preamble votes by itself, or their mean votes once."""
        if self.merge == "votes":
            return captions
        return normalize(captions.mean(1, keepdim=True), dim=2)

    @cached_property
    def _indices(self) -> list[DensityIndex]:
        sets = without(self.captions, self.spurious).split(self.sizes)
        return [DensityIndex([rows], min(self.neighbors + 1, len(rows)), "chord") for rows in sets]


@dataclass
class BlipClipImage(BlipClip):
    """Image to caption. Only the pool is captioned."""

    uses = frozenset({"class", "captions"})

    def queries(self, queries: Queries) -> Tensor:
        return queries.embeddings[:, None].expand(-1, len(self.sizes), -1)


@dataclass
class BlipClipCaption(BlipClip):
    """Caption to caption."""

    uses = frozenset({"class", "captions", "test captions"})

    def queries(self, queries: Queries) -> Tensor:
        assert queries.captions is not None
        return self._sets(queries.captions)


def _distinct(captions: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """[N, D] and [N] -> the distinct rows [R, D], and their class counts [R, C]."""
    rows, inverse = captions.unique(dim=0, return_inverse=True)
    counts = rows.new_zeros(len(rows), classes)
    return rows, counts.index_put_((inverse, labels), rows.new_ones(()), accumulate=True)


def _plain_votes(counts: Tensor, k: int) -> Tensor:
    """[N, neighbours, C] -> [N, C]. Images that tie for the last of the k places share them."""
    images = counts.sum(2)
    places_left = k - (images.cumsum(1) - images)
    return (counts * (places_left / images).clamp(0, 1)[..., None]).sum(1)


def _balanced_votes(counts: Tensor, distances: Tensor) -> Tensor:
    """[N, neighbours, C] -> [N, C]. A caption weighs as much as it is nearer than the last one."""
    return (counts * (distances[:, -1:] - distances + MIN_WEIGHT)[..., None]).sum(1)
