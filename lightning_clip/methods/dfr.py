"""Deep Feature Reweighting: sparse logistic regressions on group-balanced draws from val."""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from lightning_clip.config.methods import DfrSettings
from lightning_clip.errors import UserError
from lightning_clip.methods.base import Input, Pool
from lightning_clip.methods.groups import group_accuracies, rows_by_group
from lightning_clip.methods.linear_probe import Probe, classes_to_learn, coefficients_of
from lightning_clip.methods.parts.sampling import even_rows, stratified_folds
from lightning_clip.methods.prompts import Prompts


@dataclass
class Dfr(DfrSettings, Probe):
    uses: ClassVar[frozenset[Input]] = frozenset({"class", "attribute"})

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        """Train gives the standardisation and val the fit; where one is missing, the other does."""
        self.check_pool(pool.labels)
        self.standardise_on(pool.embeddings if pool.is_val.all() else pool.embeddings[~pool.is_val])
        members = rows_by_group(prompts.task, pool.labels, pool.attributes)
        in_val = [rows[pool.is_val[rows]] for rows in members]
        members = [rows for rows in (in_val if any(map(len, in_val)) else members) if len(rows)]
        if not members:
            raise UserError(
                "dfr needs images with both a class and an attribute label, and found none. "
                "Fill in the attributes, or use balanced, which infers them."
            )
        groups = torch.repeat_interleave(torch.tensor([len(rows) for rows in members]))
        pool = pool[torch.cat(members)]
        seen = classes_to_learn("dfr", pool)
        self.chosen_c = self._choose_c(pool, groups)
        draws = [self._draw(pool, groups, self.chosen_c, draw) for draw in range(self.draws)]
        self.adopt(torch.stack(draws).mean(0), seen, len(prompts.task.classes))
        return self

    def _choose_c(self, pool: Pool, groups: Tensor) -> float:
        """Fit on one half, and take the best worst group on the other."""
        first = stratified_folds(groups, pool.units, 2, pool.seed) == 0
        fitted, held = pool[first], pool[~first]
        seen = fitted.labels.unique()
        if len(seen) < 2 or not len(held):
            return self.cs[0]

        def worst_group(c: float) -> float:
            rows = self._draw(fitted, groups[first], c, 0)
            logits = self.standardised(held.embeddings) @ rows[:, :-1].T + rows[:, -1]
            return float(
                group_accuracies(seen[logits.argmax(1)] == held.labels, groups[~first]).min()
            )

        return max(self.cs, key=worst_group)

    def _draw(self, pool: Pool, groups: Tensor, c: float, draw: int) -> Tensor:
        """[K, D + 1], from as many rows of each group as the smallest has."""
        sizes = groups.unique(return_counts=True)[1]
        rows = even_rows(groups, int(sizes.min()) * len(sizes), pool.seed + draw)
        features, labels = self.standardised(pool.embeddings[rows]).numpy(), pool.labels[rows]
        model = LogisticRegression(C=c, l1_ratio=1, solver="liblinear", random_state=0)
        seen = labels.unique()
        if len(seen) == 2:
            return coefficients_of(model.fit(features, labels.numpy()))
        # liblinear takes two classes at a time: each against the rest.
        rest = [coefficients_of(model.fit(features, (labels == y).numpy())) for y in seen]
        return torch.stack([pair[1] - pair[0] for pair in rest])
