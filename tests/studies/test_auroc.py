import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from lightning_clip.metrics.breakdown import auroc


@pytest.mark.parametrize("seed", range(6))
def test_auroc_matches_scikit_learn_with_ties(seed):
    random = np.random.default_rng(seed)
    values, marked = random.integers(5, size=40), random.random(40) < 0.3
    assert auroc(values, marked) == pytest.approx(roc_auc_score(marked, values))


@pytest.mark.parametrize("marked", [True, False])
def test_images_of_one_kind_have_no_auroc(marked):
    assert np.isnan(auroc(np.arange(3), np.full(3, marked)))
