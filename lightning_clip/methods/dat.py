"""Density-Aware Translation: a group's prompt counts for less where the group's images are sparse.

For an image z, a class y, and M attributes a, with s the cosine to a prompt:

    1. R[y, a]  = n of the group's images, picked by herding                     `choose`
    2. D[y, a]  = mean of kdist(z) / kdist(o) over z's k nearest o in R[y, a]    `density`
    3. t[y, a]  = s[y, a] / (D[y, a] + epsilon) ^ lambda                         `group_scores`
    4. score[y] = max(max_a t[y, a], (sum_a t[y, a] + s[y]) / (M + 1))           `class_scores`
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from lightning_clip.config.method_settings import method_name
from lightning_clip.config.methods import DatSettings
from lightning_clip.console import log
from lightning_clip.errors import UserError, some
from lightning_clip.methods.base import Input, Method, Pool, Queries
from lightning_clip.methods.group_prompts import group_cosines, group_embeddings
from lightning_clip.methods.parts.groups import group_names, rows_by_group
from lightning_clip.methods.parts.herding import herd
from lightning_clip.methods.prompts import Prompts
from sphere_knn import DensityIndex, Neighbors

EPSILON = 1e-6
MIN_REFERENCES = 2  # a lone reference has no neighbour to take a density from


@dataclass
class Dat(DatSettings, Method):
    uses: ClassVar[frozenset[Input]] = frozenset({"class", "attribute"})
    fixed: ClassVar[tuple[str, ...]] = ("pool",)  # settings that a variant cannot change

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self.check_pool(pool.labels)
        members = rows_by_group(prompts.task, pool.labels, self.pool_attributes(prompts, pool))
        self._check_sizes(group_names(prompts.task), members)
        return self.fit_groups(prompts, pool, members)

    def fit_groups(self, prompts: Prompts, pool: Pool, members: list[Tensor]) -> Self:
        """Fit on each group's rows of the pool, unchecked."""
        chosen = [
            self.choose(pool, rows) if len(rows) >= MIN_REFERENCES else rows[:0] for rows in members
        ]
        self.sizes = [len(rows) for rows in chosen]  # [C * M]; 0 for a group that is left out
        self.keep(pool.embeddings, torch.cat(chosen))
        self.classes = prompts.classes  # [C, D]
        self.groups = group_embeddings(prompts)  # [C, M, D]
        vars(self).pop("_index", None)  # an earlier fit's
        return self

    def score(self, queries: Queries) -> Tensor:
        embeddings = queries.embeddings
        group_scores = self.group_scores(self.cosines(embeddings), self.density(embeddings))
        scores = self.class_scores(embeddings @ self.classes.T, group_scores)
        return scores.to(embeddings) if embeddings.is_mps else scores  # see `_double`

    # The four steps.

    def choose(self, pool: Pool, rows: Tensor) -> Tensor:
        """Those of a group's rows that become its references."""
        return rows[herd(pool.embeddings[rows], self.n)]

    def density(self, embeddings: Tensor) -> Tensor:
        """[N, C, M]; larger is sparser, and infinite for a group that is left out."""
        return self.by_group(self._index.score(embeddings, estimator=self.estimator))

    def group_scores(self, cosines: Tensor, density: Tensor) -> Tensor:
        """[N, C, M], float64; minus infinity for a group that is left out."""
        cosines, density = _double(cosines), _double(density)
        factor = (density + EPSILON) ** self.lambda_
        # Dividing would raise a negative cosine, and sparser must always mean lower.
        scores = torch.where(cosines < 0, cosines * factor, cosines / factor)
        return scores.masked_fill(density.isinf(), -torch.inf)

    def class_scores(self, class_cosines: Tensor, group_scores: Tensor) -> Tensor:
        """[N, C], float64 and finite."""
        best = group_scores.amax(2)
        total = group_scores.nan_to_num(neginf=0).sum(2)  # a group that is left out adds 0
        average = (total + _double(class_cosines)) / (group_scores.shape[2] + 1)
        scores = {"max": best, "average": average, "full": best.maximum(average)}
        return scores[self.aggregation].nan_to_num()

    # What the steps read. `dat_star` and `dat_ensemble` override some of these.

    def pool_attributes(self, prompts: Prompts, pool: Pool) -> Tensor:
        return pool.attributes

    def cosines(self, embeddings: Tensor) -> Tensor:
        """[N, C, M], with the group prompts."""
        return group_cosines(embeddings, self.groups)

    def keep(self, embeddings: Tensor, chosen: Tensor) -> None:
        self.bank = embeddings[chosen]  # [R, D], group after group

    def references(self) -> Tensor:
        return torch.cat(self.reference_sets())

    def reference_sets(self) -> list[Tensor]:
        """What the index holds: the references of each group that is not left out."""
        return [rows[: self.n] for rows in self.bank.split(self.sizes) if len(rows)]

    @cached_property
    def _index(self) -> DensityIndex:
        return DensityIndex(self.reference_sets(), k=self.k, metric=self.metric)

    def by_group(self, scores: Tensor) -> Tensor:
        """[N, reference sets] -> [N, C, M], with the groups that are left out put back."""
        density = scores.new_full((len(scores), len(self.sizes)), torch.inf)
        density[:, [group for group, size in enumerate(self.sizes) if size]] = scores
        return density.unflatten(1, self.groups.shape[:2])

    def _check_sizes(self, names: list[str], members: list[Tensor]) -> None:
        groups = zip(names, members, strict=True)
        small = [name for name, rows in groups if len(rows) < MIN_REFERENCES]
        if len(small) == len(names):
            raise UserError(
                f"{method_name(self)} found no group with two labelled images in "
                f"{' and '.join(self.pool)}. Fill in more labels and attributes, or use balanced, "
                "which works with few."
            )
        if small:
            log.warning(
                f"{method_name(self)} leaves out groups with under two images: {some(small)}."
            )

    # For sweeps, which fit once at their largest n, and search once at their largest k.

    def variant(self, **settings: Any) -> Self:
        """What fitting with other settings would give, for the same pool and no larger n."""
        other = replace(self, **settings)
        if other.n > self.n or any(getattr(other, key) != getattr(self, key) for key in self.fixed):
            raise ValueError(f"A larger n, or another {' or '.join(self.fixed)}, needs a new fit.")
        vars(other).update(self.state())
        if (other.n, other.k, other.metric) == (self.n, self.k, self.metric):
            other._index = self._index
        return other

    def neighbors(self, embeddings: Tensor) -> Neighbors:
        return self._index.neighbors(embeddings)

    def density_of(self, neighbors: Neighbors) -> Tensor:
        """`density`, from the `neighbors` of a variant with this n and metric and no smaller k."""
        nearest = Neighbors(neighbors.distances[..., : self.k], neighbors.indices[..., : self.k])
        return self.by_group(self._index.score_neighbors(nearest, self.estimator))


def _double(values: Tensor) -> Tensor:
    """A large power overflows float32. Apple GPUs have no float64, so the CPU steps in."""
    return (values.cpu() if values.is_mps else values).double()
