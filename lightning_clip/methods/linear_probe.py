"""Logistic regression on standardised embeddings."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from lightning_clip.config.methods import LinearProbeSettings
from lightning_clip.errors import UserError
from lightning_clip.methods.base import UNKNOWN, Input, Method, Pool, Queries
from lightning_clip.methods.prompts import Prompts

NEVER = -1e4  # the logit of a class that has no labelled image


class Probe(Method):
    """A linear classifier that is fitted on standardised embeddings and applied to raw ones."""

    def standardise_on(self, embeddings: Tensor) -> None:
        spread = embeddings.std(0, correction=0)
        self.centre, self.spread = embeddings.mean(0), spread.where(spread > 1e-8, 1)

    def standardised(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self.centre).div_(self.spread)

    def adopt(self, coefficients: Tensor, seen: Tensor, class_count: int) -> None:
        """Take [K, D + 1] weights and intercepts for the classes `seen`."""
        self.weight = torch.zeros(class_count, len(self.centre))
        self.bias = torch.full((class_count,), NEVER)
        self.weight[seen], self.bias[seen] = coefficients[:, :-1], coefficients[:, -1]

    def score(self, queries: Queries) -> Tensor:
        return self.standardised(queries.embeddings) @ self.weight.T + self.bias


@dataclass
class LinearProbe(LinearProbeSettings, Probe):
    uses: ClassVar[frozenset[Input]] = frozenset({"class"})

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self.check_pool(pool.labels)
        pool = pool[pool.labels != UNKNOWN]
        seen = classes_to_learn("linear_probe", pool)
        self.standardise_on(pool.embeddings)
        model = LogisticRegression(C=self.c, max_iter=1000)
        model.fit(self.standardised(pool.embeddings).numpy(), pool.labels.numpy())
        self.adopt(coefficients_of(model), seen, len(prompts.task.classes))
        return self


def classes_to_learn(name: str, pool: Pool) -> Tensor:
    seen = pool.labels.unique()
    if len(seen) < 2:
        raise UserError(
            f"{name} needs labelled images of at least two classes. "
            "Label more, or use balanced, which falls back on the prompts."
        )
    return seen


def coefficients_of(model: Any) -> Tensor:
    """[K, D + 1]. Of two classes, scikit-learn keeps only the second's row."""
    rows = torch.cat([torch.tensor(model.coef_), torch.tensor(model.intercept_)[:, None]], 1)
    return (torch.cat([-rows, rows]) / 2 if len(rows) == 1 else rows).float()
