"""Ridge regression of the class on the embedding, with equal weight for every group."""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from lightning_clip.config.methods import BalancedSettings
from lightning_clip.methods.base import UNKNOWN, Input, Method, Pool, Queries
from lightning_clip.methods.groups import need_labels
from lightning_clip.methods.prompts import Prompts

PENALTY = 3e-3


@dataclass
class Balanced(BalancedSettings, Method):
    uses: ClassVar[frozenset[Input]] = frozenset({"class", "attribute"})

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        need_labels("balanced", self, pool)
        pool = pool[pool.labels != UNKNOWN]
        groups = pool.labels * (len(prompts.task.attributes) + 1) + pool.attributes + 1
        weights = 1 / groups.bincount()[groups]
        weights /= weights.sum()
        targets = one_hot(pool.labels, len(prompts.task.classes)).float()
        centre = weights @ pool.embeddings
        centred = pool.embeddings - centre
        weighted = centred.T * weights
        covariance = weighted @ centred + PENALTY * torch.eye(len(centre))
        self.weight = torch.linalg.solve(covariance, weighted @ targets)  # [D, C]
        self.bias = weights @ targets - centre @ self.weight
        return self

    def score(self, queries: Queries) -> Tensor:
        return queries.embeddings @ self.weight + self.bias
