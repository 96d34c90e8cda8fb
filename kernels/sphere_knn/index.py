"""The public interface: checks arguments, picks a backend and puts groups back in order."""

import math
import operator
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple, Self, get_args

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import ops, torch_backend
from .bank import Bank, build_banks, spans
from .estimators import Density, fit_density
from .rules import MIN_KDIST, Backend, Estimator, Metric, Mode

_CHOICES = {
    "metric": get_args(Metric),
    "estimator": get_args(Estimator),
    "backend": get_args(Backend),
    "mode": get_args(Mode),
}
_LIST_ELEMENTS = 2**22  # entries of neighbour lists copied at a time


class Neighbors(NamedTuple):
    """Nearest first. Where a group has fewer than k references, the rest is inf and -1."""

    distances: Tensor  # float32
    indices: Tensor  # int64 rows of the group, as it was given


class DensityIndex:
    """Nearest neighbours and local density of queries within each of G groups of references.

    Args:
        references: G tensors [n_g, d]. Only the direction of a row counts.
        k: neighbours per group. A score uses min(k, n_g - 1) of them.
        metric: "tangent" measures between log maps at the group's mean direction, "chord"
            between the unit rows themselves.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        index = super().__new__(cls)
        ops.INDEXES[id(index)] = index  # here, so that copies are registered too
        return index

    def __init__(
        self, references: Sequence[Tensor], k: int = 10, metric: Metric = "tangent"
    ) -> None:
        check_choices(metric=metric)
        _check_references(references)
        self.k = operator.index(k)
        if self.k < 1:
            raise ValueError(f"k must be at least 1; got {k}.")
        self.metric = metric
        self.sizes = tuple(len(rows) for rows in references)
        self.dim = references[0].shape[1]
        self._banks = build_banks(references, metric)
        self._densities: dict[tuple[Estimator, int], list[Density]] = {}

    @property
    def device(self) -> torch.device:
        return self._banks[0].points.device

    def to(self, device: torch.device | str) -> Self:
        """Move the index in place, keeping what has been fitted, and return it."""
        device = torch.empty(0, device=device).device  # "cuda" gets its number
        if device != self.device:
            self._banks = [bank.to(device) for bank in self._banks]
            for densities in self._densities.values():
                densities[:] = [density.to(device) for density in densities]
        return self

    def score(
        self,
        queries: Tensor,
        estimator: Estimator = "slof",
        backend: Backend = "auto",
        mode: Mode = "accurate",
    ) -> Tensor:
        """How sparse each group is around each query: [N, d] -> float32 [N, G], larger is sparser.

        Zero and non-finite queries score NaN. The first use of "slof" or "lof" fits it, at a cost
        quadratic in the group size. "fast" lets the Triton kernel round its product to float16.
        """
        check_choices(estimator=estimator, backend=backend, mode=mode)
        self._check_queries(queries)
        return ops.score(queries, self, estimator, backend, mode)

    def neighbors(
        self, queries: Tensor, backend: Backend = "auto", mode: Mode = "accurate"
    ) -> Neighbors:
        """Each query's k nearest references in each group: [N, d] -> two tensors [N, G, k].

        Zero and non-finite queries get NaN and -1. Needs no fit.
        """
        check_choices(backend=backend, mode=mode)
        self._check_queries(queries)
        return Neighbors(*ops.neighbors(queries, self, backend, mode))

    def score_neighbors(
        self, neighbors: Neighbors, estimator: Estimator = "slof", k: int | None = None
    ) -> Tensor:
        """`score` from the result of `neighbors`, at any k up to the index's, without a search."""
        check_choices(estimator=estimator)
        k = self.k if k is None else operator.index(k)
        if not 1 <= k <= self.k:
            raise ValueError(f"k must be between 1 and the index's {self.k}; got {k}.")
        distances, indices = neighbors
        if distances.shape[1:] != (len(self.sizes), self.k):
            raise ValueError(
                f"Expected neighbours of shape [N, {len(self.sizes)}, {self.k}] from this index; "
                f"got {list(distances.shape)}."
            )
        scores = distances.new_empty(distances.shape[:2])
        for bank, density in zip(self._banks, self._fitted(estimator, k), strict=True):
            for rows in spans(len(scores), _LIST_ELEMENTS // (len(bank) * k)):
                part = (rows, bank.groups, slice(k))
                found = indices[part].clamp_min(0)  # a -1 never counts, but is looked up
                scores[rows, bank.groups] = density.score(distances[part], found)
        return scores

    def _score(self, queries: Tensor, estimator: Estimator, backend: Backend, mode: Mode) -> Tensor:
        fitted = zip(self._banks, self._fitted(estimator, self.k), strict=True)
        if uses_triton(backend, self.device):
            from . import triton_backend

            parts = [triton_backend.score(queries, *pair, mode) for pair in fitted]
        else:
            parts = [torch_backend.score(queries, *pair) for pair in fitted]
        return self._in_group_order(parts)

    def _neighbors(self, queries: Tensor, backend: Backend, mode: Mode) -> tuple[Tensor, Tensor]:
        parts = [self._bank_neighbors(queries, bank, backend, mode) for bank in self._banks]
        distances, indices = zip(*parts, strict=True)
        return self._in_group_order(distances), self._in_group_order(indices)

    def _bank_neighbors(
        self, queries: Tensor, bank: Bank, backend: Backend, mode: Mode
    ) -> tuple[Tensor, Tensor]:
        k = min(self.k, bank.width)
        if uses_triton(backend, self.device):
            from . import triton_backend

            distances, indices = triton_backend.neighbors(queries, bank, k, mode)
        else:
            distances, indices = torch_backend.neighbors(queries, bank, k)
        if k < self.k:
            distances, indices = pad(distances, (0, self.k - k)), pad(indices, (0, self.k - k))
        # Mostly nothing is missing or broken. Asking a GPU would make it wait, though.
        if queries.is_cpu and min(self.sizes) >= self.k and not math.isnan(distances.sum().item()):
            return distances, indices
        missing = torch.arange(self.k, device=self.device) >= bank.sizes[:, None]  # [G, k]
        broken = distances[..., :1].isnan()
        distances.masked_fill_(missing, torch.inf).masked_fill_(broken, torch.nan)
        return distances, indices.masked_fill_(missing | broken, -1)

    def _in_group_order(self, parts: Sequence[Tensor]) -> Tensor:
        """Join each bank's [N, its groups, ...] into [N, G, ...]."""
        if len(parts) == 1:
            return parts[0]
        count, _, *rest = parts[0].shape
        joined = parts[0].new_empty(count, len(self.sizes), *rest)
        for bank, part in zip(self._banks, parts, strict=True):
            joined.index_copy_(1, bank.groups, part)
        return joined

    def _fitted(self, estimator: Estimator, k: int) -> list[Density]:
        if (estimator, k) not in self._densities:
            if 1 in self.sizes:
                raise ValueError(
                    f"references[{self.sizes.index(1)}] has one row, and a density needs at least "
                    "two. Leave that group out."
                )
            densities = [fit_density(bank, estimator, k) for bank in self._banks]
            _warn_of_duplicates(densities)
            self._densities[estimator, k] = densities
        return self._densities[estimator, k]

    def _check_queries(self, queries: Tensor) -> None:
        if queries.ndim != 2 or queries.shape[1] != self.dim or not queries.is_floating_point():
            raise ValueError(
                f"queries must be floating point, of shape [N, {self.dim}]; got {queries.dtype} "
                f"of shape {list(queries.shape)}."
            )
        if queries.device != self.device:
            raise ValueError(
                f"queries are on {queries.device} but the index is on {self.device}. "
                "Call index.to(queries.device) first."
            )


def nearest(queries: Tensor, references: Tensor, k: int = 10) -> Neighbors:
    """Plain k-NN by cosine: chord distances and indices [N, k] into `references` [n, d]."""
    distances, indices = DensityIndex([references], k, "chord").neighbors(queries)
    return Neighbors(distances[:, 0], indices[:, 0])


def uses_triton(backend: Backend, device: torch.device) -> bool:
    if backend == "auto":
        nvidia = device.type == "cuda" and torch.version.hip is None
        return nvidia and torch.cuda.get_device_capability(device) >= (8, 0) and _has_triton()
    if backend == "triton" and not _has_triton():
        raise ValueError("backend='triton' needs the triton package. Install it, or use 'auto'.")
    return backend == "triton"


def _has_triton() -> bool:
    return find_spec("triton") is not None


def check_choices(**chosen: str) -> None:
    for name, value in chosen.items():
        if value not in _CHOICES[name]:
            raise ValueError(f"{name} must be one of {', '.join(_CHOICES[name])}; got {value!r}.")


def _check_references(references: Sequence[Tensor]) -> None:
    if len(references) == 0:
        raise ValueError("references is empty. Give at least one group.")
    for group, rows in enumerate(references):
        if not isinstance(rows, Tensor) or rows.ndim != 2 or rows.numel() == 0:
            found = f"shape {list(rows.shape)}" if isinstance(rows, Tensor) else type(rows).__name__
            raise ValueError(
                f"references[{group}] must be a non-empty tensor [n, d]; got {found}. "
                "Pass a list with one such tensor per group."
            )
        if rows.shape[1] != references[0].shape[1]:
            raise ValueError(
                f"references[{group}] has {rows.shape[1]} columns but references[0] has "
                f"{references[0].shape[1]}. All groups must share one embedding space."
            )


def _warn_of_duplicates(densities: list[Density]) -> None:
    floored = sum(int((density.kdist <= MIN_KDIST).sum()) for density in densities)
    if floored:
        warnings.warn(
            f"{floored} references have all their k neighbours within {MIN_KDIST}, so scores near "
            "them are set by that floor. Remove duplicate references or raise k.",
            stacklevel=2,
        )
