"""A linear classifier on standardised embeddings, which scikit-learn fits and torch applies."""

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from lightning_clip.config.method_settings import method_name
from lightning_clip.errors import UserError
from lightning_clip.methods.base import Method, Queries
from lightning_clip.methods.parts.blocks import by_blocks

NEVER = -1e4  # the logit of a class that has no labelled image


class Probe(Method):
    def score(self, queries: Queries) -> Tensor:
        def logits(embeddings: Tensor) -> Tensor:
            return self.standardised(embeddings) @ self.weight.T + self.bias

        return by_blocks(logits, queries.embeddings, width=max(self.weight.shape))

    def classes_to_learn(self, labels: Tensor) -> Tensor:
        """[K], the classes that have an image."""
        seen = labels.unique()
        if len(seen) < 2:
            raise UserError(
                f"{method_name(self)} needs labelled images of at least two classes. "
                "Label more, or use balanced, which falls back on the prompts."
            )
        return seen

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


def coefficients_of(model: LogisticRegression) -> Tensor:
    """[K, D + 1]: each class's weights, then its intercept."""
    rows = torch.cat([torch.tensor(model.coef_), torch.tensor(model.intercept_)[:, None]], 1)
    if len(rows) == 1:  # of two classes, scikit-learn keeps only the second's lead over the first
        rows = torch.cat([-rows, rows]) / 2
    return rows.float()
