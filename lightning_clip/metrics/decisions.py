"""How true a classifier's probabilities are on the scored split, and what its decisions achieve."""

import numpy as np

from lightning_clip.methods.base import Mix
from lightning_clip.metrics.accuracy import ratio
from lightning_clip.metrics.breakdown import Breakdown, Groups
from lightning_clip.metrics.schema import Json

BINS = 15  # of equal width (Guo et al. 2017)


def calibration_error(sure: np.ndarray, correct: np.ndarray, weights: np.ndarray) -> float:
    """The expected calibration error: how far the top probabilities [N] are from the accuracy."""
    return float(np.abs(_by_bin(sure, weights * (sure - correct))).sum() / weights.sum())


def noise_floor(sure: np.ndarray, weights: np.ndarray) -> float:
    """The mean `calibration_error` of so many images, if their probabilities were true."""
    variances = _by_bin(sure, weights**2 * sure * (1 - sure))
    return float(np.sqrt(2 / np.pi * variances).sum() / weights.sum())


def mix_weights(groups: Groups, mix: Mix, shares: list[float], pool: Groups) -> np.ndarray:
    """[S], which make the scored images stand for the `mix`, with these `shares` of the classes.

    A class whose groups are not known on both sides stays made up as it is.
    """
    counts = groups.cell_counts
    wanted = np.ones(counts.shape) if mix.endswith("groups") else pool.cell_counts.astype(float)
    wanted[:, -1] = 0  # the blank attribute
    wanted *= counts > 0
    wanted = np.where(wanted.any(1, keepdims=True), wanted, counts)
    cells = ratio(wanted * np.array(shares)[:, None], wanted.sum(1, keepdims=True) * counts)
    return cells[groups.labels, groups.attributes]


def calibration(groups: Groups, sure: np.ndarray, correct: np.ndarray, weights: np.ndarray) -> Json:
    """From each scored image's top probability [S], and whether that class is right."""
    plain, names = np.ones(len(sure)), groups.names
    mass, said, right = (_by_bin(sure, weights * values) for values in (plain, sure, correct))
    order = groups.index.argsort(kind="stable")
    filled, starts = np.unique(groups.index[order], return_index=True)
    return {
        "error": calibration_error(sure, correct, weights),
        "noise_floor": noise_floor(sure, weights),
        "error_as_scored": calibration_error(sure, correct, plain),
        "bins": [
            {"share": m / mass.sum(), "probability": s / m, "accuracy": r / m}
            for m, s, r in zip(mass.tolist(), said.tolist(), right.tolist(), strict=True)
            if m > 0
        ],
        "groups": {
            names[group]: {
                "probability": float(sure[rows].mean()),
                "accuracy": float(correct[rows].mean()),
                "error": calibration_error(sure[rows], correct[rows], plain[rows]),
                "noise_floor": noise_floor(sure[rows], plain[rows]),
            }
            for group, rows in zip(filled, np.split(order, starts[1:]), strict=True)
        },
    }


def achieved(
    index: np.ndarray, names: list[str], units: np.ndarray, labels: np.ndarray, answers: np.ndarray
) -> dict[str, Json]:
    """For each group that has images: how many got an answer, and the accuracy among those.

    All arrays are [N]. An `index` of -1 is in no group, and an answer of -1 is none.
    """
    counts = np.bincount(index[index >= 0], minlength=len(names))
    kept, found = (index >= 0) & (answers >= 0), {}
    if kept.any():
        breakdown = Breakdown(index[kept], units[kept], names, counts > 0)
        found = breakdown.groups((answers == labels)[kept])
    silent = {"accuracy": None, "count": 0, "interval": None}
    cells = {name: (int(n), found.get(name, silent)) for name, n in zip(names, counts, strict=True)}
    return {
        name: cell | {"count": count, "answered": cell["count"]}
        for name, (count, cell) in cells.items()
        if count
    }


def _by_bin(sure: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(np.minimum(sure * BINS, BINS - 1).astype(int), values, BINS)
