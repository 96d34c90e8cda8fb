"""How differently a method treats the values of a column, such as men and women.

Each kind of rate is the share of some images that are called a class. A class's gap is the
difference between two values' rates. The two are picked from many, and the largest gap from many
classes and columns, so a method's intervals share one 5% chance of error among every comparison
that could have been picked. All of them then hold at once, whichever is looked at.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from lightning_clip.data.attributes import Coded
from lightning_clip.metrics.intervals import TAIL, Sample, clustering, exact_bounds, joint_margin
from lightning_clip.metrics.schema import SMALL, Json

KINDS = {"recall": (0, 1), "false_positive_rate": (1, -1), "prediction_rate": (1, 0)}
"""The images that a rate is taken over: so many times all, plus so many times the class's own."""

ALL = "(all)"
"""The class of a gap in accuracy. Among many classes, each alone has too few images to show one."""

CANDIDATES = 8  # for each end of a gap: the values that are most surely high, or low
LISTED_RATES = 400  # with more classes times values, only the two ends of each gap are listed


@dataclass(frozen=True)
class Rates:
    """Each is [V, C], for values and classes."""

    rate: np.ndarray  # 0 where there are no images
    counts: np.ndarray
    effective: np.ndarray  # the number of independent images that would say as much
    squares: np.ndarray  # the units' squared deviations, summed


class Column:
    """The scored images that have a value in one column."""

    def __init__(
        self, coded: Coded, labels: np.ndarray, units: np.ndarray, classes: list[str]
    ) -> None:
        self.rows = np.flatnonzero(coded[0] >= 0)
        present, self.values = np.unique(coded[0][self.rows], return_inverse=True)
        self.names, self.classes = [coded[1][value] for value in present], classes
        self.labels, self.blank = labels[self.rows], len(labels) - len(self.rows)
        self.sample = sample = Sample(self.values, units[self.rows])
        blocks = np.arange(len(sample.block_sizes))  # each is the images of one unit and value
        self.of_value = sparse.csr_array((np.ones(len(blocks)), (sample.block_groups, blocks)))
        self.own = self._by_block(self.labels, np.ones(len(self.rows)))
        self.class_counts = self._total(self.own)

        # Only units with several values tie two rates together.
        self.units = sample.block_units[sample.block_of_image]
        shared = np.flatnonzero(np.bincount(sample.block_units)[self.units] > 1)
        shared = shared[np.argsort(self.values[shared], kind="stable")]
        self.shared = np.split(shared, self.values[shared].searchsorted(range(1, sample.size)))

    def sizes(self) -> dict[str, Json]:
        return {
            name: {"count": int(count), "units": int(units), "small": bool(units < SMALL)}
            for name, count, units in zip(
                self.names, self.sample.counts, self.sample.units, strict=True
            )
        }

    def gaps(self, predictions: np.ndarray, tail: float) -> dict[str, dict[str, Json | None]]:
        """By kind and class. `tail` is each side's chance of error for all of them together."""
        predictions = predictions[self.rows]
        tail /= self._comparisons()
        found = {kind: self._gaps(kind, predictions, tail) for kind in KINDS}
        is_wrong = (predictions != self.labels).astype(int)
        return found | {"accuracy": {ALL: self._as_one_class._gaps("recall", is_wrong, tail)[ALL]}}

    @cached_property
    def _as_one_class(self) -> "Column":
        """Accuracy is the recall of a class that all images have."""
        labels = np.zeros_like(self.labels)
        return Column((self.values, self.names), labels, self.units, [ALL, "wrong"])

    def _counts(self, kind: str) -> np.ndarray:
        every, own = KINDS[kind]
        return every * self.sample.counts[:, None] + own * self.class_counts

    def _comparisons(self) -> int:
        values = {kind: (self._counts(kind) > 0).sum(0) for kind in KINDS}
        if len(self.classes) == 2:  # the other rates are 1 minus these
            values = {"recall": values["recall"], "prediction_rate": values["prediction_rate"][:1]}
        values["accuracy"] = np.array([self.sample.size])
        return sum(int((count * (count - 1) // 2).sum()) for count in values.values())

    def _by_block(self, classes: np.ndarray, weights: np.ndarray) -> sparse.csr_array:
        """[B, C]"""
        shape = (len(self.sample.block_sizes), len(self.classes))
        return sparse.csr_array((weights, (self.sample.block_of_image, classes)), shape, float)

    def _total(self, blocks: sparse.csr_array) -> np.ndarray:
        """[B, C] -> [V, C]"""
        return (self.of_value @ blocks).toarray()

    def _rates(self, kind: str, predictions: np.ndarray) -> Rates:
        """A block has `every * sizes + own * self.own` images [B, C]. That would be dense, so the
        sums over blocks are multiplied out.
        """
        (every, own), total, sizes = KINDS[kind], self._total, self.sample.block_sizes[:, None]
        hits = self._by_block(predictions, every + own * (predictions == self.labels))
        size_squares = (
            every * (self.of_value @ sizes**2)
            + 2 * every * own * total(self.own * sizes)
            + own**2 * total(self.own * self.own)
        )
        products = every * total(hits * sizes) + own * total(hits * self.own)
        counts = self._counts(kind)
        filled, size_squares = np.maximum(counts, 1), np.maximum(size_squares, 1)
        rate = total(hits) / filled
        squares, effective = clustering(
            rate,
            filled,
            size_squares,
            lambda p: total(hits * hits) - 2 * p * products + p**2 * size_squares,
        )
        return Rates(rate, counts, effective, squares)

    def _gaps(self, kind: str, predictions: np.ndarray, tail: float) -> dict[str, Json | None]:
        rates = self._rates(kind, predictions)
        lower, upper = exact_bounds(rates.rate, rates.effective, tail)
        found: dict[str, Json | None] = dict.fromkeys(self.classes)
        for label, name in enumerate(self.classes):
            if len(values := np.flatnonzero(rates.counts[:, label])) < 2:
                continue
            rate = rates.rate[:, label]
            below, above = rate - lower[:, label], upper[:, label] - rate
            high, low = values[_surest_pair(rate[values], below[values], above[values])]
            gap = float(rate[high] - rate[low])
            correlation = self._correlation(kind, predictions, rates, label, (high, low))
            down = float(joint_margin(below[high], above[low], correlation))
            up = float(joint_margin(above[high], below[low], correlation))
            entry = {
                "gap": gap,
                "interval": [max(gap - down, -1.0), min(gap + up, 1.0)],
                "clear": gap > down,
                "high": self._end(rates, high, label),
                "low": self._end(rates, low, label),
            }
            if kind == "prediction_rate":
                shares = self.class_counts[:, label] / self.sample.counts
                entry["label_gap"] = float(shares[high] - shares[low])
            if rates.rate.size <= LISTED_RATES:
                entry["rates"] = self._listed(rates, values, label)
            found[name] = entry
        return found

    def _correlation(
        self, kind: str, predictions: np.ndarray, rates: Rates, label: int, pair: tuple[int, int]
    ) -> float:
        """Of two values' rates, through the units that they share."""
        if not all(len(self.shared[value]) for value in pair):
            return 0.0
        (every, own), by_unit = KINDS[kind], []
        for value in pair:
            rows = self.shared[value]
            is_among = every + own * (self.labels[rows] == label)
            residuals = is_among * ((predictions[rows] == label) - rates.rate[value, label])
            by_unit.append(np.bincount(self.units[rows], residuals, len(self.rows)))
        return float(by_unit[0] @ by_unit[1] / np.sqrt(rates.squares[pair, label].prod()))

    def _end(self, rates: Rates, value: int, label: int) -> Json:
        rate, count = rates.rate[value, label], rates.counts[value, label]
        return {"value": self.names[value], "rate": float(rate), "count": int(count)}

    def _listed(self, rates: Rates, values: np.ndarray, label: int) -> dict[str, Json]:
        """Each with an interval of its own, as a group's accuracy has."""
        rate, counts = rates.rate[values, label], rates.counts[values, label]
        bounds = np.column_stack(exact_bounds(rate, rates.effective[values, label], TAIL))
        return {
            self.names[value]: {"rate": float(share), "count": int(count), "interval": ends}
            for value, share, count, ends in zip(values, rate, counts, bounds.tolist(), strict=True)
        }


def _surest_pair(rate: np.ndarray, below: np.ndarray, above: np.ndarray) -> np.ndarray:
    """Each [V] -> the high value and the low one."""
    highs = np.argsort(below - rate, kind="stable")[:CANDIDATES, None]
    lows = np.argsort(rate + above, kind="stable")[None, :CANDIDATES]
    gaps = rate[highs] - rate[lows]
    least = gaps - joint_margin(below[highs], above[lows], 0)
    most = gaps + joint_margin(above[highs], below[lows], 0)
    strength = _strength(gaps, least, most)
    high, low = np.unravel_index(np.where(highs == lows, -np.inf, strength).argmax(), gaps.shape)
    pair = np.array([highs[high, 0], lows[0, low]])
    return pair if gaps[high, low] >= 0 else pair[::-1]


def _strength(gap: np.ndarray, least: np.ndarray, most: np.ndarray) -> np.ndarray:
    """A clear gap counts by the lower end of its interval, so that a few images cannot win by
    chance. The others come after: the nearer to being clear and the narrower, the sooner.
    """
    return np.where(least > 0, least, least / np.maximum(gap - least, 1e-12) - (most - least))


def strength(gap: Json) -> float:
    """By which gaps are ranked."""
    return float(_strength(gap["gap"], *gap["interval"]))


def measure_gaps(
    columns: dict[str, Coded],
    labels: np.ndarray,  # [S], of the scored images
    units: np.ndarray,
    predictions: dict[str, np.ndarray],
    classes: list[str],
) -> dict[str, Json]:
    """For each column that has two values or more."""
    compared = {
        name: Column(coded, labels, units, classes)
        for name, coded in columns.items()
        if len(np.unique(coded[0][coded[0] >= 0])) > 1
    }
    tail = TAIL / max(len(compared), 1)
    return {
        name: {
            "values": column.sizes(),
            "blank": column.blank,
            "methods": {method: column.gaps(found, tail) for method, found in predictions.items()},
        }
        for name, column in compared.items()
    }


def largest_gaps(gaps: dict[str, Json], method: str, classes: list[str]) -> Json:
    """Of each kind, over all columns and classes; and the largest of those that are in errors."""
    largest = {
        kind: max(
            (
                {"kind": kind, "column": column, "class": name}
                | {key: value for key, value in gap.items() if key != "rates"}
                for column, found in gaps.items()
                for name, gap in found["methods"][method][kind].items()
                if gap
            ),
            key=strength,
            default=None,
        )
        for kind in (*KINDS, "accuracy")
    }
    # With two classes, one's false positives are the other's misses, and so all the errors.
    errors = ["false_positive_rate", *(("recall", "accuracy") if len(classes) > 2 else ())]
    found = [gap for kind in errors if (gap := largest[kind])]
    return {"largest_gap": max(found, key=strength, default=None), "largest_gaps": largest}
