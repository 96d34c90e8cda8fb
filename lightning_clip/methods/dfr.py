"""Deep Feature Reweighting: sparse logistic regressions on group-balanced draws from val."""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from lightning_clip.config.methods import DfrSettings
from lightning_clip.config.task import Task
from lightning_clip.errors import UserError
from lightning_clip.methods.base import Input, Pool
from lightning_clip.methods.parts.blocks import by_blocks
from lightning_clip.methods.parts.groups import group_accuracies, rows_by_group
from lightning_clip.methods.parts.probe import Probe, coefficients_of
from lightning_clip.methods.parts.sampling import SAMPLE, even_rows, stratified_folds
from lightning_clip.methods.prompts import Prompts


@dataclass
class Dfr(DfrSettings, Probe):
    uses: ClassVar[frozenset[Input]] = frozenset({"class", "attribute"})

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        """Train gives the standardisation and val the fit; where one is missing, the other does."""
        self.check_pool(pool.labels)
        is_mixed = pool.is_val.any() and not pool.is_val.all()
        self.standardise_on(pool.embeddings[~pool.is_val] if is_mixed else pool.embeddings)
        members = _members(prompts.task, pool)
        groups = torch.repeat_interleave(torch.tensor([len(rows) for rows in members]))
        rows = torch.cat(members)
        seen = self.classes_to_learn(pool.labels[rows])
        self.chosen_c = self._choose_c(pool, rows, groups)
        draws = [self._draw(pool, rows, groups, self.chosen_c, draw) for draw in range(self.draws)]
        self.adopt(torch.stack(draws).mean(0), seen, len(prompts.task.classes))
        return self

    def _choose_c(self, pool: Pool, rows: Tensor, groups: Tensor) -> float:
        """Fit on one half, and take the best worst group on the other."""
        first = stratified_folds(groups, pool.units[rows], 2, pool.seed) == 0
        fitted, held = rows[first], rows[~first]
        seen = pool.labels[fitted].unique()
        if len(seen) < 2 or not len(held):
            return self.cs[0]

        def worst_group(c: float) -> float:
            coefficients = self._draw(pool, fitted, groups[first], c, draw=0)
            weight, bias = coefficients[:, :-1], coefficients[:, -1]

            def is_right(part: Tensor) -> Tensor:
                logits = self.standardised(pool.embeddings[part]) @ weight.T + bias
                return seen[logits.argmax(1)] == pool.labels[part]

            correct = by_blocks(is_right, held, width=max(weight.shape))
            return float(group_accuracies(correct, groups[~first]).min())

        return max(self.cs, key=worst_group)

    def _draw(self, pool: Pool, rows: Tensor, groups: Tensor, c: float, draw: int) -> Tensor:
        """[K, D + 1], from as many rows of each group as the smallest has."""
        sizes = groups.unique(return_counts=True)[1]
        # liblinear's copies of a row take eight times its size.
        each = min(int(sizes.min()), max(SAMPLE // len(sizes), 1))
        rows = rows[even_rows(groups, each * len(sizes), pool.seed + draw)]
        features, labels = self.standardised(pool.embeddings[rows]).numpy(), pool.labels[rows]
        model = LogisticRegression(C=c, l1_ratio=1, solver="liblinear", random_state=0)
        seen = labels.unique()
        if len(seen) == 2:
            return coefficients_of(model.fit(features, labels.numpy()))
        # liblinear takes two classes at a time: each against the rest.
        pairs = [coefficients_of(model.fit(features, (labels == y).numpy())) for y in seen]
        return torch.stack([own - rest for rest, own in pairs])


def _members(task: Task, pool: Pool) -> list[Tensor]:
    """The rows of each group that has any: those in val, or if val has none, all."""
    members = rows_by_group(task, pool.labels, pool.attributes)
    in_val = [rows[pool.is_val[rows]] for rows in members]
    for groups in (in_val, members):
        if filled := [rows for rows in groups if len(rows)]:
            return filled
    raise UserError(
        "dfr needs images with both a class and an attribute label, and found none. "
        "Fill in the attributes, or use balanced, which infers them."
    )
