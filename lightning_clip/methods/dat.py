"""Density-Aware Translation: a group's prompt counts for less where the group's images are sparse.

For an image z, a class y, and M attributes a, with s the cosine to a prompt:

    1. R[y, a]  = n of the group's images, picked by herding                     `References`
    2. D[y, a]  = mean of kdist(z) / kdist(o) over z's k nearest o in R[y, a]    `density`
    3. t[y, a]  = s[y, a] / (D[y, a] + epsilon) ^ lambda                         `group_scores`
    4. score[y] = max(max_a t[y, a], (sum_a t[y, a] + s[y]) / (M + 1))           `class_scores`

Each of herding's choices steers the later ones, so rounding changes R. D is therefore the
geometric mean over many herdings, unless `herdings` is 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from lightning_clip.config.task import Task
from lightning_clip.methods.base import (
    Method,
    NonNegative,
    Pool,
    Prompts,
    Queries,
    Splits,
    Stored,
)
from lightning_clip.methods.parts.attributes import attribute_embeddings
from lightning_clip.methods.parts.references import (
    MIN_REFERENCES,
    PartialDensity,
    References,
    geometric_mean,
)
from lightning_clip.methods.parts.rows import by_blocks, group_names, nearest_prompts, rows_by_group
from lightning_clip.methods.registry import method_name
from lightning_clip.methods.zero_shot import group_cosines, group_embeddings
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError, some, suggest
from sphere_knn import DensityIndex, Estimator, Metric

EPSILON = 1e-6
HERDINGS, FEW_GROUPS = 128, 32  # more groups get a quarter of the herdings, to save time
VARIANT_SETTINGS = ("k", "lambda_", "estimator", "metric", "aggregation", "shortlist")
"""Those that `Dat.variant` can change after the fit."""


@dataclass
class Dat(Method):
    uses = frozenset({"class", "attribute"})

    n: Annotated[int, Field(ge=2)] = 56
    """References per group."""
    herdings: PositiveInt | Literal["auto"] = "auto"
    """Choices of references to average over. 1 is the paper's method, with nothing added."""
    shortlist: PositiveInt = 8
    """Groups in which each image's density is measured. In any others it is estimated."""
    k: PositiveInt = 10
    """Neighbours in the density estimate."""
    lambda_: NonNegative = 10.0
    """How strongly sparseness lowers a group's score."""
    estimator: Estimator = "slof"
    metric: Metric = "tangent"
    aggregation: Literal["full", "max", "average"] = "full"
    """A class scores as its best group, as its average, or as the higher of the two."""
    pool: Splits = ("train",)

    classes = Stored[Tensor]("classes")  # [C, D]
    groups = Stored[Tensor]("groups")  # [C, M, D]
    # The fields of `References`.
    bank = Stored[Tensor]("bank")
    owners = Stored[Tensor]("owners")
    centres = Stored[Tensor]("centres")
    picks = Stored[Tensor]("picks")
    sizes = Stored[list[int]]("sizes")
    sets = Stored[list[int]]("sets")

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self.check_pool(pool.labels)
        members = rows_by_group(prompts.task, pool.labels, self.pool_attributes(prompts, pool))
        self._check_sizes(group_names(prompts.task), members)
        return self.fit_groups(prompts, pool, members)

    def fit_groups(self, prompts: Prompts, pool: Pool, members: list[Tensor]) -> Self:
        """Fit on each group's rows of the pool, unchecked."""
        self.classes, self.groups = prompts.classes, group_embeddings(prompts)
        usual = HERDINGS if len(members) <= FEW_GROUPS else HERDINGS // 4
        herdings = usual if self.herdings == "auto" else self.herdings
        if herdings == 1:
            chosen = References.single(pool, members, self.n)
        else:
            chosen = References.steady(pool, members, self.n, herdings, len(self.classes))
        self.bank, self.owners, self.centres = chosen.bank, chosen.owners, chosen.centres
        self.picks, self.sizes, self.sets = chosen.picks, chosen.sizes, chosen.sets
        for derived in ("_references", "_index", "_partial"):  # an earlier fit's
            vars(self).pop(derived, None)
        return self

    def score(self, queries: Queries) -> Tensor:
        embeddings = queries.embeddings
        if not self.uses_shortlist:
            width = max(8 * len(self.sizes), sum(self.sets))  # 8: several tensors, in float64
            return by_blocks(lambda z: self._scores(z, self.density(z)), embeddings, width=width)

        def contenders(z: Tensor) -> Tensor:
            rough = self._partial.rough(z).unflatten(1, self.groups.shape[:2])
            scores = self.group_scores(self.cosines(z), rough).flatten(1)
            return scores.topk(self.shortlist).indices.to(z.device)

        def scores(z: Tensor, groups: Tensor, measured: Tensor) -> Tensor:
            density = self._partial.completed(z, groups, measured)
            return self._scores(z, density.unflatten(1, self.groups.shape[:2]))

        listed = by_blocks(contenders, embeddings, width=8 * len(self.sizes))
        measured = self.density_in(embeddings, listed)
        return by_blocks(scores, embeddings, listed, measured, width=8 * len(self.sizes))

    @property
    def uses_shortlist(self) -> bool:
        return self.herdings != 1 and len(self.sizes) > self.shortlist

    def _scores(self, embeddings: Tensor, density: Tensor) -> Tensor:
        group_scores = self.group_scores(self.cosines(embeddings), density)
        scores = self.class_scores(embeddings @ self.classes.T, group_scores)
        return scores.to(embeddings) if embeddings.is_mps else scores  # see `_double`

    # The steps.

    def density(self, embeddings: Tensor) -> Tensor:
        """[N, C, M]; larger is sparser, and infinite for a group that is left out."""
        return self._by_group(self._index.score(embeddings, estimator=self.estimator))

    def density_in(self, embeddings: Tensor, groups: Tensor) -> Tensor:
        """[N, T]: `density` in each image's own `groups` [N, T], none of which is left out."""
        return self._partial.measure(embeddings, groups)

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

    # What the steps read. `dat_star` overrides the first.

    def pool_attributes(self, prompts: Prompts, pool: Pool) -> Tensor:
        return pool.attributes

    def cosines(self, embeddings: Tensor) -> Tensor:
        """[N, C, M], with the group prompts."""
        return group_cosines(embeddings, self.groups)

    def references(self) -> Tensor:
        return self.bank

    def reference_sets(self) -> list[Tensor]:
        """What the index holds: every set of each group that is not left out."""
        groups = (self._references.of_group(g) for g, size in enumerate(self.sizes) if size)
        return [points[rows] for points, sets in groups for rows in sets]

    @cached_property
    def _references(self) -> References:
        return References(self.bank, self.owners, self.centres, self.picks, self.sizes, self.sets)

    @cached_property
    def _index(self) -> DensityIndex:
        return DensityIndex(self.reference_sets(), k=self.k, metric=self.metric)

    @cached_property
    def _partial(self) -> PartialDensity:
        return PartialDensity(self._references, self.k, self.metric, self.estimator)

    def _by_group(self, scores: Tensor) -> Tensor:
        """[N, reference sets] -> [N, C, M], with the groups that are left out put back."""
        kept = [group for group, size in enumerate(self.sizes) if size]
        if scores.shape[1] > len(kept):
            parts = scores.split([self.sets[group] for group in kept], 1)
            scores = torch.stack([geometric_mean(part) for part in parts], 1)
        density = scores.new_full((len(scores), len(self.sizes)), torch.inf)
        density[:, kept] = scores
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
        if small and self.herdings == 1:
            log.warning(
                f"{method_name(self)} leaves out groups with under two images: {some(small)}."
            )
        elif small:
            log.warning(
                f"{method_name(self)} guesses from other groups where those with under two images "
                f"lie: {some(small)}."
            )

    # For sweeps, which fit once for all variants, and search once at their largest k.

    def variant(self, **settings: Any) -> Self:
        """What fitting on the same pool with other `VARIANT_SETTINGS` would give."""
        other = replace(self, **settings)
        for name in settings.keys() - VARIANT_SETTINGS:
            if getattr(other, name) != getattr(self, name):
                raise ValueError(f"Another {name} needs a new fit.")
        vars(other).update(self.state())
        if (other.k, other.metric, other.estimator) == (self.k, self.metric, self.estimator):
            other._partial = self._partial
            if not self.uses_shortlist:
                other._index = self._index
        return other

    def densities(self, embeddings: Tensor, kinds: Sequence[tuple[int, Estimator]]) -> Tensor:
        """[N, kinds, C, M]: `density` at each k, none above this one's, and estimator."""

        def of_one_search(z: Tensor) -> Tensor:
            found = self._index.neighbors(z)
            each = (self._index.score_neighbors(found, estimator, k) for k, estimator in kinds)
            return torch.stack([self._by_group(scores) for scores in each], 1)

        return by_blocks(of_one_search, embeddings, width=sum(self.sets) * self.k)


def _double(values: Tensor) -> Tensor:
    """A large power overflows float32. Apple GPUs have no float64, so the CPU steps in."""
    return (values.cpu() if values.is_mps else values).double()


@dataclass
class DatStar(Dat):
    """DAT without attribute labels: each image gets the attribute whose prompt is nearest."""

    uses = frozenset({"class"})

    wordings: tuple[str, ...] = ()
    """Those of task.attribute_wordings to infer the attribute by. By default, all."""

    def check(self, task: Task) -> None:
        if task.attributes and not task.attribute_wordings:
            self.need_attributes(task)
        known = [word for words in task.attribute_wordings.values() for word in words]
        for word in self.wordings:
            if word not in known:
                hint = suggest(word, known) if known else "Set it to []."
                raise UserError(
                    f"settings.dat_star.wordings: {word!r} is not in task.attribute_wordings. "
                    f"{hint}"
                )

    def pool_attributes(self, prompts: Prompts, pool: Pool) -> Tensor:
        if not prompts.task.attributes:
            return pool.attributes
        kept = {  # an attribute with none of them keeps all its own
            attribute: [word for word in words if word in self.wordings] or words
            for attribute, words in prompts.task.attribute_wordings.items()
        }
        worded = Prompts(
            prompts.task.model_copy(update={"attribute_wordings": kept}), prompts.embed
        )
        return nearest_prompts(pool.embeddings, attribute_embeddings(worded))
