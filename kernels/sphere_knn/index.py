"""The public interface."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from . import torch_backend
from .bank import build_banks
from .estimators import Density, fit_density, own_neighbors
from .options import Backend, Estimator, Metric, Mode, check_choice


class Neighbors(NamedTuple):
    distances: Tensor
    indices: Tensor


class DensityIndex:
    def __init__(
        self, references: Sequence[Tensor], k: int = 10, metric: Metric = "tangent"
    ) -> None:
        check_choice("metric", metric, Metric)
        self.k, self.groups = k, len(references)
        self._banks = build_banks(references, metric)
        self._densities: dict[tuple[Estimator, int], list[Density]] = {}

    def to(self, device: torch.device | str) -> Self:
        self._banks = [bank.to(device) for bank in self._banks]
        self._densities = {}
        return self

    def _fitted(self, estimator: Estimator, k: int) -> list[Density]:
        if (estimator, k) not in self._densities:
            self._densities[estimator, k] = [
                fit_density(
                    bank, estimator, k, None if estimator == "knn" else own_neighbors(bank, k)
                )
                for bank in self._banks
            ]
        return self._densities[estimator, k]

    def score(
        self,
        queries: Tensor,
        estimator: Estimator = "slof",
        backend: Backend = "auto",
        mode: Mode = "accurate",
    ) -> Tensor:
        scores = queries.new_empty(len(queries), self.groups, dtype=torch.float32)
        for bank, density in zip(self._banks, self._fitted(estimator, self.k), strict=True):
            scores[:, bank.groups] = torch_backend.score(queries.detach(), bank, density)
        return scores

    def neighbors(
        self, queries: Tensor, backend: Backend = "auto", mode: Mode = "accurate"
    ) -> Neighbors:
        distances = queries.new_full(
            (len(queries), self.groups, self.k), torch.inf, dtype=torch.float32
        )
        indices = torch.empty_like(distances, dtype=torch.int64)
        for bank in self._banks:
            k = min(self.k, bank.width)
            distances[:, bank.groups, :k], indices[:, bank.groups, :k] = torch_backend.neighbors(
                queries.detach(), bank, k
            )
        return Neighbors(distances, indices.masked_fill_(~distances.isfinite(), -1))

    def score_neighbors(
        self, neighbors: Neighbors, estimator: Estimator = "slof", k: int | None = None
    ) -> Tensor:
        distances, indices = neighbors
        scores = distances.new_empty(distances.shape[:2])
        for bank, density in zip(self._banks, self._fitted(estimator, k or self.k), strict=True):
            scores[:, bank.groups] = density.score(
                distances[:, bank.groups], indices[:, bank.groups].clamp_min(0)
            )
        return scores
