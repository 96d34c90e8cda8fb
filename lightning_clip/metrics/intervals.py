"""95% intervals for accuracies, for the lowest of several, and for differences of those.

A bootstrap of the minimum sits below the truth when groups tie, and has no width when a group has
no errors. So everything here is built from exact binomial bounds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import betaincinv

from lightning_clip.metrics.accuracy import accuracy_by_group

TAIL = 0.025
RIVALS = 32
"""A group is compared with this many of the lowest. Fewer than all only widens an interval."""

Interval = tuple[float, float]


class Sample:
    """Images in groups 0..G-1, none empty. Units are independent; a unit's images need not be."""

    def __init__(self, groups: np.ndarray, units: np.ndarray) -> None:
        self.groups, self.size = groups, int(groups.max()) + 1
        _, units = np.unique(units, return_inverse=True)
        # A block is the images of one unit in one group.
        blocks, self.block_of_image, self.block_sizes = np.unique(
            units * self.size + groups, return_inverse=True, return_counts=True
        )
        self.block_units, self.block_groups = np.divmod(blocks, self.size)
        self.counts = self.total(self.block_sizes)  # [G]
        self.units = np.bincount(self.block_groups)  # [G]
        self.units_span_groups = len(blocks) > units.max() + 1

    def total(self, blocks: np.ndarray) -> np.ndarray:
        """[B] -> [G]"""
        return np.bincount(self.block_groups, blocks, self.size)

    def estimate(self, correct: np.ndarray) -> "Estimate":
        hits = np.bincount(self.block_of_image, correct)
        accuracy = accuracy_by_group(correct, self.groups).accuracy.numpy()
        squares, effective = clustering(
            accuracy,
            self.counts,
            self.total(self.block_sizes**2),
            lambda p: self.total((hits - p[self.block_groups] * self.block_sizes) ** 2),
        )
        residuals = hits - accuracy[self.block_groups] * self.block_sizes
        scaled = residuals / np.sqrt(squares)[self.block_groups]
        return Estimate(self, accuracy, effective, scaled)


def clustering(
    rate: np.ndarray,
    counts: np.ndarray,
    size_squares: np.ndarray,  # the units' squared sizes, summed
    deviations: Callable[[np.ndarray], np.ndarray],  # p -> the units' (hits - p * size)², summed
) -> tuple[np.ndarray, np.ndarray]:
    """Those deviations, and the number of independent images that would say as much.

    Each group gains one imaginary unit that is all right and one that is all wrong. Few units, or
    few errors, then count as evidence of little about how errors cluster.
    """
    typical = size_squares / counts
    padded = counts + 2 * typical
    p = (rate * counts + typical) / padded
    squares = deviations(p) + typical**2 * (p**2 + (1 - p) ** 2)
    design_effect = np.maximum(squares / (padded * p * (1 - p)), 1)
    return squares, counts / design_effect


@dataclass(frozen=True)
class Estimate:
    """One classifier's accuracy in each group of a sample."""

    sample: Sample
    accuracy: np.ndarray  # [G]
    effective: np.ndarray  # [G], the number of independent images that would say as much
    residuals: np.ndarray  # [B], scaled so that their products sum to correlations

    def lower(self, tail: float = TAIL) -> np.ndarray:
        return _clopper_pearson(self.accuracy, self.effective, tail)

    def upper(self, tail: float = TAIL) -> np.ndarray:
        return 1 - _clopper_pearson(1 - self.accuracy, self.effective, tail)

    @cached_property
    def contenders(self) -> np.ndarray:
        """The groups that may truly be the worst, lowest first: no other is clearly lower."""
        order = np.argsort(self.accuracy, kind="stable")
        lead = self._lead_over(self, TAIL / max(len(order) - 1, 1))
        return order[lead[order] <= 0]

    def worst_interval(self) -> Interval:
        """For the lowest true accuracy.

        The lower end fails only if the truly worst group's does. The upper end fails if any
        contender's does, so they share its tail.
        """
        return float(self.lower().min()), float(self.upper(self._shared_tail).min())

    def difference_interval(self, other: "Estimate") -> Interval:
        """For this classifier's lowest true accuracy minus the other's, on the same images."""
        low = self._lead_over(other, other._shared_tail).min()
        high = -other._lead_over(self, self._shared_tail).min()
        return max(float(low), -1.0), min(float(high), 1.0)

    @property
    def _shared_tail(self) -> float:
        return TAIL / len(self.contenders)

    def _lead_over(self, other: "Estimate", tail: float) -> np.ndarray:
        """[G]: lower bounds on each group's accuracy minus the other classifier's lowest."""
        below, ceiling = self.accuracy - self.lower(tail), other.upper(tail)
        above = ceiling - other.accuracy
        rivals = np.argsort(ceiling, kind="stable")[:RIVALS]
        same = self.sample.total(self.residuals * other.residuals)
        across = self._correlations(other, rivals)
        across[rivals, np.arange(len(rivals))] = same[rivals]
        to_rivals = -other.accuracy[rivals] - joint_margin(below[:, None], above[rivals], across)
        to_same = -other.accuracy - joint_margin(below, above, same)
        return self.accuracy + np.maximum(to_rivals.max(1), to_same)

    def _correlations(self, other: "Estimate", rivals: np.ndarray) -> np.ndarray:
        """[G, rivals], through the units that two groups share."""
        if not self.sample.units_span_groups:
            return np.zeros((self.sample.size, len(rivals)))
        return (other._by_unit[rivals] @ self._by_unit.T).toarray().T

    @cached_property
    def _by_unit(self) -> sparse.csr_array:  # [G, units]
        blocks = (self.sample.block_groups, self.sample.block_units)
        return sparse.csr_array((self.residuals, blocks))


def exact_bounds(rate: np.ndarray, count: np.ndarray, tail: float) -> tuple[np.ndarray, np.ndarray]:
    """Lower and upper. In a large table most cells are alike, and are worked out once."""
    codes, cells = pd.factorize((rate + 1j * count).ravel())
    lower = _clopper_pearson(cells.real, cells.imag, tail)
    upper = 1 - _clopper_pearson(1 - cells.real, cells.imag, tail)
    return lower[codes].reshape(rate.shape), upper[codes].reshape(rate.shape)


def _clopper_pearson(accuracy: np.ndarray, count: np.ndarray, tail: float) -> np.ndarray:
    """The exact lower bound."""
    hits = accuracy * count
    return np.where(hits > 0, betaincinv(hits, count - hits + 1, tail), 0)


def joint_margin(
    first: np.ndarray, second: np.ndarray, correlation: np.ndarray | float
) -> np.ndarray:
    """The margin of a difference, from the margins of its two terms."""
    return np.sqrt(np.maximum(first**2 + second**2 - 2 * correlation * first * second, 0))
