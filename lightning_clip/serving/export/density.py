"""DAT with its density in plain tensor operations, since ONNX cannot call `sphere_knn`.

The distances come from one product with the references, as in `sphere_knn.SubsetDensity`.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.methods.dat import Dat
from lightning_clip.methods.parts.references import geometric_mean
from lightning_clip.methods.parts.rows import blocks
from sphere_knn.rules import MIN_KDIST

MAX_COSINE = 1 - 1e-7  # at 1, angle / sine would be 0 / 0


@dataclass
class PlainDat(Dat):
    @classmethod
    def of(cls, fitted: Dat) -> Self:
        plain = cls(**{name: getattr(fitted, name) for name in cls().settings()})
        vars(plain).update(fitted.state())
        by_shape = defaultdict(list)  # so that the graph does not grow with the number of groups
        for group, shape in enumerate(zip(plain.sets, plain.sizes, strict=True)):
            by_shape[shape].append(group)
        kept = [groups for (_, size), groups in by_shape.items() if size]
        plain._stacks = [_Stack(plain, groups) for groups in kept]
        order = [group for groups in kept for group in groups]
        plain._columns = torch.full((len(plain.sizes),), len(order))  # the column of infinities
        plain._columns[order] = torch.arange(len(order))
        if plain.uses_shortlist:
            plain._partial.rough(plain.classes)  # it prepares its means on first use
        return plain

    def __post_init__(self) -> None:
        self._stacks: list[_Stack] = []
        self._columns = torch.empty(0)

    def density(self, embeddings: Tensor) -> Tensor:
        parts = [stack(embeddings) for stack in self._stacks]
        columns = torch.cat([*parts, torch.full_like(embeddings[:, :1], torch.inf)], 1)
        return columns[:, self._columns].unflatten(1, self.groups.shape[:2])

    def density_in(self, embeddings: Tensor, groups: Tensor) -> Tensor:
        return self.density(embeddings).flatten(1).gather(1, groups)


class _Stack:
    """G groups that each have S sets of n references. Its tables have a row for each set."""

    def __init__(self, dat: Dat, groups: list[int]) -> None:
        points, sets, start = [], [], 0
        for own, rows in map(dat._references.of_group, groups):
            points.append(normalize(own, dim=1))
            sets.append(rows + start)
            start += len(own)
        self.points, self.sets = torch.cat(points), torch.cat(sets)  # [U, D], [G * S, n]
        self.shape = len(groups), len(sets[0])
        self.k = min(dat.k, self.sets.shape[1] - 1)
        self.is_tangent, self.estimator = dat.metric == "tangent", dat.estimator
        size = self.sets.shape[1]
        spans = blocks(len(self.sets), size * max(size, self.points.shape[1]))
        tables = zip(*(self._tables(self.sets[span]) for span in spans), strict=True)
        self.lengths, self.cosines, self.kdist, self.weight = (torch.cat(t).float() for t in tables)
        self.starts = size * torch.arange(len(self.sets))[:, None]  # of each set, in a flat table

    def __call__(self, embeddings: Tensor) -> Tensor:  # [N, D] -> [N, G]
        dots = (embeddings @ self.points.T)[:, self.sets]
        near, places = self._nearest(self._squares(dots, self.lengths, self.cosines))
        places = places + self.starts
        if self.estimator == "knn":
            density = near[..., -1].clamp_min(MIN_KDIST)
        else:
            density = self._spread(near, self.kdist.flatten()[places])
            density = density * self.weight.flatten()[places].mean(-1)
        return geometric_mean(density.unflatten(1, self.shape))

    def _tables(self, sets: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The length of each set's sum [S], and three numbers for each reference [S, n]."""
        members = self.points[sets].double()
        dots = members @ members.mT
        lengths = dots.sum((1, 2)).sqrt()
        cosines = dots.sum(2) / lengths[:, None]
        squares = self._squares(dots.transpose(0, 1), lengths, cosines).transpose(0, 1)
        squares.diagonal(0, 1, 2).fill_(torch.inf)
        near, places = self._nearest(squares)  # [S, n, k]
        kdist = near[..., -1].clamp_min(MIN_KDIST)
        theirs = kdist.gather(1, places.flatten(1)).view_as(near)
        return lengths, cosines, kdist, 1 / self._spread(near, theirs)

    def _squares(self, dots: Tensor, lengths: Tensor, cosines: Tensor) -> Tensor:
        """Squared distances [N, S, n] from products, and the references' cosines to the mean."""
        if not self.is_tangent:
            return 2 - 2 * dots
        own = dots.sum(2, keepdim=True) / lengths[:, None]
        (angle, stretch), (angles, stretches) = _log_map(own), _log_map(cosines)
        return angle**2 + angles**2 - 2 * stretch * stretches * (dots - own * cosines)

    def _nearest(self, squares: Tensor) -> tuple[Tensor, Tensor]:
        smallest, places = squares.topk(self.k, largest=False)
        return smallest.clamp_min(0).sqrt(), places

    def _spread(self, near: Tensor, their_kdist: Tensor) -> Tensor:
        """The mean reach of the k neighbours for LOF, and the k-th distance for SLOF."""
        if self.estimator == "lof":
            return near.maximum(their_kdist).mean(-1)
        return near[..., -1].clamp_min(MIN_KDIST)


def _log_map(cosines: Tensor) -> tuple[Tensor, Tensor]:
    """The angle to a set's mean, and by how much the log map stretches a point there."""
    angles = cosines.clamp(-MAX_COSINE, MAX_COSINE).acos()
    return angles, angles / angles.sin()
