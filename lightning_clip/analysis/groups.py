"""Which group each image belongs to."""

from itertools import product

import numpy as np
from numpy.typing import ArrayLike

from lightning_clip.config.task import Task
from lightning_clip.methods.parts.groups import join_names
from lightning_clip.metrics import Accuracies, Layout

BLANK = "(blank)"
"""Stands for a missing attribute or audit value in a group's name."""


class Groups:
    """The groups of a set of images. Make it once to score many predictions of the same images."""

    def __init__(
        self,
        labels: ArrayLike,  # [N]; -1 is not scored
        attributes: ArrayLike,  # [N]; -1 is blank
        task: Task,
        train_counts: ArrayLike | None = None,
    ) -> None:
        self.task, self.train_counts = task, train_counts
        self.shape = (len(task.classes), len(task.attributes) + 1)
        self.scored = np.flatnonzero(np.asarray(labels) >= 0)
        self.labels = np.asarray(labels)[self.scored]  # [S]
        self.attributes = np.asarray(attributes)[self.scored] % self.shape[1]  # [S]; blank is M
        self.cell_counts = self.count_cells(self.labels)
        self.layout = Layout.of(self.cell_counts, task.worst_over)
        self.index = self.layout.group_of_cell[self.labels, self.attributes]  # [S]

    @property
    def names(self) -> list[str]:
        """[G]"""
        classes, attributes = self.task.classes, [*self.task.attributes, BLANK]
        axes = {"groups": [classes, attributes], "classes": [classes], "attributes": [attributes]}
        return join_names(product(*axes[self.layout.over]))

    @property
    def listed(self) -> np.ndarray:
        """The groups worth showing: all but the empty ones of the blank attribute."""
        cells = self.cell_counts.copy()
        cells[:, : max(len(self.task.attributes), 1)] = 1  # shown even when empty
        return np.flatnonzero(self.layout.total(cells))

    def count_cells(self, classes: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """[C, M + 1]: scored images by the given class [S] and their own attribute."""
        cells = classes * self.shape[1] + self.attributes
        return np.bincount(cells, weights, self.shape[0] * self.shape[1]).reshape(self.shape)

    def accuracies(self, correct: ArrayLike) -> Accuracies:
        """From whether each of the N images was right."""
        hits = self.count_cells(self.labels, np.asarray(correct)[self.scored])
        return self.layout.accuracies(hits, self.cell_counts, self.train_counts)
