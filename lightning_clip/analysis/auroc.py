"""The area under the ROC curve, without the import time of scikit-learn or scipy.stats."""

import numpy as np

from lightning_clip.metrics import ratio


def auroc(values: np.ndarray, marked: np.ndarray) -> float:
    """[N], [N] -> the chance that a marked image has a higher value than an unmarked one.

    Ties count half. NaN unless there are images of both kinds.
    """
    own, others = values[marked], np.sort(values[~marked])
    beaten = (others.searchsorted(own, "left") + others.searchsorted(own, "right")).sum() / 2
    return float(ratio(beaten, len(own) * len(others)))
