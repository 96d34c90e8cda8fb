"""Density within many overlapping subsets of one list of references.

A subset's mean is the sum of its references over that sum's length, so every cosine in the
identity of `torch_backend` follows from the products with the unmapped references:

    <log q, log o> = s(q) s(o) (<q, o> - c(q) c(o))

One product with the list then serves all subsets, and no mapped copy of a subset is kept.
"""

import torch
from torch import Tensor

from .bank import spans
from .estimators import density_from
from .geometry import unit_rows
from .index import DensityIndex, check_choices, uses_triton
from .rules import FAR_COSINE, Backend, Estimator, Metric
from .selection import smallest_squares
from .torch_backend import true_float32

_BLOCK = 2**18  # distances held at a time


class SubsetDensity:
    """What `DensityIndex([references[rows] for rows in subsets], k, metric).score` gives.

    It keeps a few numbers for each entry of `subsets` [S, n], and not the `references` [R, d].
    """

    def __init__(
        self,
        references: Tensor,
        subsets: Tensor,
        k: int = 10,
        metric: Metric = "tangent",
        estimator: Estimator = "slof",
    ) -> None:
        check_choices(metric=metric, estimator=estimator)
        if subsets.ndim != 2 or subsets.shape[1] < 2 or k < 1:
            raise ValueError(
                f"subsets must be [S, n] with n of at least 2, and k at least 1; got shape "
                f"{list(subsets.shape)} and k={k}."
            )
        self.subsets, self.k = subsets.int(), min(k, subsets.shape[1] - 1)
        self.metric, self.estimator = metric, estimator
        with true_float32(), torch.autocast(references.device.type, enabled=False):
            dots = _own_products(unit_rows(references.detach().float()), subsets.long())
        self._lengths = dots.sum((0, 2)).sqrt()  # [S], of each subset's sum
        self._cosines, self._angles, self._stretch = (
            part.T.contiguous() for part in self._log_maps(dots)
        )
        self._is_ordinary = bool((self._cosines >= FAR_COSINE).all() & (self._lengths > 1).all())
        distances, indices, _ = self._search(dots, own=True)
        counts = torch.full_like(self._lengths, self.k, dtype=torch.int64)
        self._density = density_from(distances, indices, counts, estimator)

    def score(self, queries: Tensor, references: Tensor, backend: Backend = "auto") -> Tensor:
        """[N, d] -> float32 [N, S], for the same `references` as were fitted."""
        check_choices(backend=backend)
        if uses_triton(backend, queries.device) or not self._is_ordinary:
            return self._literal(queries, references, backend)
        scores = self._lengths.new_empty(len(queries), len(self.subsets))
        ordinary = torch.empty_like(scores, dtype=torch.bool)
        units, columns = unit_rows(references.detach().float()), self.subsets.flatten().long()
        for rows in spans(len(queries), 8 * _BLOCK // len(references)):
            with true_float32(), torch.autocast(queries.device.type, enabled=False):
                shared = unit_rows(queries[rows].detach().float()) @ units.T
            for part in spans(len(shared), _BLOCK // len(columns)):
                dots = shared[part].gather(1, columns.expand(part.stop - part.start, -1))
                *found, ordinary[rows][part] = self._search(dots.unflatten(1, self.subsets.shape))
                scores[rows][part] = self._density.score(*found)
        if not ordinary.all():
            rare = ~ordinary.all(1)
            scores[rare] = self._literal(queries[rare], references, backend)
        return scores

    def _literal(self, queries: Tensor, references: Tensor, backend: Backend) -> Tensor:
        """For the Triton kernel, which reads mapped references, and for points near an antipode."""
        index = DensityIndex(references[self.subsets].unbind(), self.k, self.metric)
        return index.score(queries, self.estimator, backend)

    def _log_maps(self, dots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """c, theta and s [N, S] of points, from their products [N, S, n] with each subset."""
        cosines = (dots.sum(2) / self._lengths).clamp_(-1, 1)
        if self.metric == "chord":
            return 0 * cosines, torch.ones_like(cosines), torch.ones_like(cosines)
        angles = cosines.acos()
        return cosines, angles, 1 / torch.sinc(angles / torch.pi)

    def _search(self, dots: Tensor, own: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Distances and indices [N, S, k], and whether they hold [N, S]. Overwrites `dots`."""
        cosines, angles, stretch = (part[..., None] for part in self._log_maps(dots))
        dots.addcmul_(cosines, self._cosines, value=-1).mul_(self._stretch)
        partial = torch.addcmul(self._angles.square(), dots, -2 * stretch, out=dots)
        if own:
            partial.diagonal(0, 0, 2).fill_(torch.inf)
        squares, indices = smallest_squares(partial, angles.square(), self.k)
        return squares.sqrt_(), indices, cosines[..., 0] >= FAR_COSINE  # false for NaN too


def _own_products(units: Tensor, subsets: Tensor) -> Tensor:
    """[n, S, n] products within each subset, from one table of all if that is less work."""
    count, size = subsets.shape
    if len(units) ** 2 > count * size**2:
        members = units[subsets]
        return (members @ members.mT).transpose(0, 1).contiguous()
    rows = (units @ units.T).index_select(0, subsets.T.flatten()).unflatten(0, (size, count))
    return rows.gather(2, subsets.expand(size, -1, -1))
