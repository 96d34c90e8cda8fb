"""DAT's density where groups are many: measured for a few of them, and estimated for the rest."""

from functools import cached_property

import torch
from torch import Tensor

from lightning_clip.methods.parts.blocks import block_rows
from lightning_clip.methods.parts.references import References
from sphere_knn import Estimator, Metric, SubsetDensity

MIN_SQUARE = 1e-6  # of a distance, as in `sphere_knn`


class PartialDensity:
    """Unlike a `DensityIndex` of all sets, it holds no copy of their references."""

    def __init__(
        self, references: References, k: int, metric: Metric, estimator: Estimator
    ) -> None:
        self.references = references
        self.k, self.metric, self.estimator = k, metric, estimator
        self._fitted: dict[int, SubsetDensity] = {}

    def rough(self, embeddings: Tensor) -> Tensor:
        """[N, G], with the typical distance to all references in place of that to the k-th.

        The mean squared distance from z to unit references of mean m is 2 - 2 <z, m>.
        """
        squares = (1 - embeddings @ self._means.T).clamp_min_(MIN_SQUARE)
        if self.estimator != "knn":
            squares /= (1 - self._means.norm(dim=1).square()).clamp_min(MIN_SQUARE)
        return squares.sqrt_()

    def measure(self, embeddings: Tensor, groups: Tensor) -> Tensor:
        """[N, T]: each image's density in its own `groups` [N, T]."""
        found = embeddings.new_empty(groups.numel())
        ordered, places = groups.flatten().sort(stable=True)
        listed, counts = ordered.unique_consecutive(return_counts=True)
        for group, asked in zip(listed.tolist(), places.split(counts.tolist()), strict=True):
            points, sets = self.references.of_group(group)
            if group not in self._fitted:
                options = (self.k, self.metric, self.estimator)
                self._fitted[group] = SubsetDensity(points, sets, *options)
            for some in asked.split(block_rows(max(len(sets), points.shape[1]))):
                each = self._fitted[group].score(embeddings[some // groups.shape[1]], points)
                found[some] = geometric_mean(each)
        return found.view(groups.shape)

    def completed(self, embeddings: Tensor, groups: Tensor, measured: Tensor) -> Tensor:
        """[N, G]: what was `measured` in `groups`, and for the rest `rough`, scaled to match."""
        rough = self.rough(embeddings)
        rough *= geometric_mean(measured / rough.gather(1, groups))[:, None]
        return rough.scatter_(1, groups, measured)

    @cached_property
    def _means(self) -> Tensor:
        """[G, D], over all of each group's sets."""
        groups = map(self.references.of_group, range(len(self.references.sizes)))
        return torch.stack(
            [sets.flatten().bincount().float() @ points / sets.numel() for points, sets in groups]
        )


def geometric_mean(values: Tensor) -> Tensor:
    return values.log().mean(-1).exp()
