"""Logistic regression on standardised embeddings."""

from dataclasses import dataclass
from typing import ClassVar, Self

from sklearn.linear_model import LogisticRegression

from lightning_clip.config.methods import LinearProbeSettings
from lightning_clip.methods.base import Input, Pool
from lightning_clip.methods.parts.probe import Probe, coefficients_of
from lightning_clip.methods.prompts import Prompts


@dataclass
class LinearProbe(LinearProbeSettings, Probe):
    uses: ClassVar[frozenset[Input]] = frozenset({"class"})

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self.check_pool(pool.labels)
        pool = pool.labelled()
        seen = self.classes_to_learn(pool)
        self.standardise_on(pool.embeddings)
        model = LogisticRegression(C=self.c, max_iter=1000)
        model.fit(self.standardised(pool.embeddings).numpy(), pool.labels.numpy())
        self.adopt(coefficients_of(model), seen, len(prompts.task.classes))
        return self
