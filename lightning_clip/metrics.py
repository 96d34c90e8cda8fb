"""Accuracy by group, as a torchmetrics metric."""

from typing import Any, Literal

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torchmetrics import Metric

from lightning_clip.analysis.groups import SUMMARY, Accuracies, Layout


class GroupAccuracy(Metric):
    """Worst-group accuracy and the three averages, exact over any number of ranks.

    `compute` gives scalars, fit for `log_dict`: worst_group, mean, mean_of_groups and, with
    `train_counts` [C, max(M, 1)], train_weighted_mean. `by_group` gives the table behind them.
    """

    higher_is_better = True
    is_differentiable = False
    full_state_update = False

    # [C, M + 1]; the last column holds the images whose attribute is blank.
    hits: Tensor
    counts: Tensor

    def __init__(
        self,
        num_classes: int,
        num_attributes: int = 0,
        train_counts: ArrayLike | None = None,
        worst_over: Literal["groups", "attributes"] = "groups",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if worst_over not in ("groups", "attributes"):
            raise ValueError(f"worst_over must be groups or attributes, got {worst_over!r}.")
        self.worst_over = worst_over
        self.train_counts = None
        if train_counts is not None:
            cells = torch.as_tensor(train_counts).reshape(num_classes, max(num_attributes, 1))
            self.train_counts = cells.tolist()
        # Integers: a parent module's cast to bf16 would reach float states.
        for state in ("hits", "counts"):
            zeros = torch.zeros(num_classes, num_attributes + 1, dtype=torch.int64)
            self.add_state(state, zeros, dist_reduce_fx="sum")

    def update(self, predictions: Tensor, labels: Tensor, attributes: Tensor | None = None) -> None:
        """Class indices [N] or scores [N, C]. A label of -1 is skipped; an attribute may be -1."""
        classes, columns = self.counts.shape
        if predictions.shape == (len(labels), classes):
            predictions = predictions.argmax(1)
        if attributes is None:
            attributes = torch.full_like(labels, -1)
        _check_indices("predictions", predictions, len(labels), classes)
        _check_indices("labels", labels, len(labels), classes)
        _check_indices("attributes", attributes, len(labels), columns - 1)
        scored = labels >= 0
        cells = (labels.long().clamp(min=0), attributes.long() % columns)
        self.counts.index_put_(cells, scored.long(), accumulate=True)
        self.hits.index_put_(cells, (scored & (predictions == labels)).long(), accumulate=True)

    def accuracies(self) -> Accuracies:
        """Every figure in float64, from this rank's counts alone."""
        hits, counts = self.hits.cpu().numpy(), self.counts.cpu().numpy()
        return Layout.of(counts, self.worst_over).accuracies(hits, counts, self.train_counts)

    def compute(self) -> dict[str, Tensor]:
        result = self.accuracies()
        return {
            name: torch.tensor(getattr(result, name), dtype=torch.float32, device=self.device)
            for name in SUMMARY
            if name != "train_weighted_mean" or self.train_counts is not None
        }

    def by_group(self) -> tuple[Tensor, Tensor]:
        """Accuracy (NaN where empty) and counts, each [C, M + 1]. Every rank must call it."""
        with self.sync_context():
            return self.hits / self.counts, self.counts.clone()


def _check_indices(name: str, indices: Tensor, length: int, size: int) -> None:
    if indices.shape != (length,) or indices.is_floating_point():
        found = f"{indices.dtype} of shape {list(indices.shape)}"
        raise ValueError(f"{name} must be {length} integers, got {found}.")
    outside = indices[(indices.long() < -1) | (indices >= size)]
    if len(outside):
        raise ValueError(f"{name} must lie between -1 and {size - 1}, got {int(outside[0])}.")
