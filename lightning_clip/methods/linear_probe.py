"""Logistic regression on standardised embeddings."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import torch
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn.functional import pad

from lightning_clip.config.methods import LinearProbeSettings
from lightning_clip.methods.base import Input, Pool
from lightning_clip.methods.parts.blocks import blocks
from lightning_clip.methods.parts.probe import Probe, coefficients_of
from lightning_clip.methods.prompts import Prompts

MAX_STEPS = 1000
MAX_LOGITS = 2**24  # images times classes, of which scikit-learn holds several copies


@dataclass
class LinearProbe(LinearProbeSettings, Probe):
    uses: ClassVar[frozenset[Input]] = frozenset({"class"})

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self.check_pool(pool.labels)
        pool = pool.labelled()
        seen = self.classes_to_learn(pool.labels)
        self.standardise_on(pool.embeddings)
        if len(seen) > 2 and len(pool) * len(seen) > MAX_LOGITS:
            coefficients = self._fit_in_blocks(pool, seen)
        else:
            model = LogisticRegression(C=self.c, max_iter=MAX_STEPS)
            model.fit(self.standardised(pool.embeddings).numpy(), pool.labels.numpy())
            coefficients = coefficients_of(model)
        self.adopt(coefficients, seen, len(prompts.task.classes))
        return self

    def _fit_in_blocks(self, pool: Pool, seen: Tensor) -> Tensor:
        """[K, D + 1], by scikit-learn's multinomial loss, optimiser and tolerance."""
        labels = torch.searchsorted(seen, pool.labels)[:, None]
        shape = (len(seen), len(self.centre) + 1)

        def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
            coefficients = torch.tensor(flat).view(shape)
            gradient = pad(coefficients[:, :-1], (0, 1)) / self.c  # intercepts are not penalised
            loss = (gradient * coefficients).sum() / 2
            for rows in blocks(len(pool), max(shape)):
                features = pad(self.standardised(pool.embeddings[rows]), (0, 1), value=1)
                logs = (features @ coefficients.float().T).log_softmax(1)
                loss -= logs.gather(1, labels[rows]).double().sum()
                errors = logs.exp_().scatter_add_(1, labels[rows], -torch.ones_like(logs[:, :1]))
                gradient += errors.T @ features
            return float(loss) / len(pool), gradient.flatten().numpy() / len(pool)

        start, options = np.zeros(shape).ravel(), {"maxiter": MAX_STEPS, "gtol": 1e-4}
        found = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
        return torch.tensor(found.x).view(shape).float()
