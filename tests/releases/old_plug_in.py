"""A plug-in as 0.2.0 and 0.3.0 allowed it: it keeps a tensor, JSON values and another method."""

from dataclasses import dataclass

import torch
from torch.nn.functional import normalize

from lightning_clip import Method


@dataclass
class Texts(Method):
    def fit(self, prompts, pool):
        self.classes = prompts.classes
        return self

    def score(self, queries):
        return queries.embeddings @ self.classes.T


@dataclass
class NearestMean(Method):
    uses = frozenset({"class"})
    text_weight: float = 0.5
    pool: tuple[str, ...] = ("train", "val")

    def fit(self, prompts, pool):
        members = pool.labels == torch.arange(len(prompts.classes))[:, None]
        self.centres = normalize(members.float() @ pool.embeddings, dim=1)
        self.shares = {"of classes": members.float().mean(1).tolist()}
        self.texts = Texts().fit(prompts, pool)
        return self

    def score(self, queries):
        images = queries.embeddings @ self.centres.T * torch.tensor(self.shares["of classes"])
        return images + self.text_weight * self.texts.score(queries)
