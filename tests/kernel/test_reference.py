"""The reference itself, against answers known by hand or from scikit-learn."""

import math

import pytest
import torch

from sphere_knn import reference


def on_circle(*angles):
    return torch.tensor([[math.cos(a), math.sin(a), 0.0] for a in angles], dtype=torch.float64)


def test_scores_along_a_great_circle_are_those_of_a_line():
    group, query = on_circle(-0.3, -0.1, 0.1, 0.3), on_circle(0.8)
    # The neighbours 0.3 and 0.1 lie 0.5 and 0.7 away. Their 2-distances are 0.4 and 0.2, and
    # both have a mean reachability distance of 0.3.
    expected = {"knn": 0.7, "slof": 0.7 * (1 / 0.4 + 1 / 0.2) / 2, "lof": 0.6 / 0.3}
    for estimator, value in expected.items():
        assert reference.score(query, [group], 2, "tangent", estimator) == pytest.approx(value)


def test_lof_matches_scikit_learn(clusters):
    neighbors = pytest.importorskip("sklearn.neighbors")
    queries, (group,) = clusters(40, [60], 12)
    model = neighbors.LocalOutlierFactor(7, novelty=True).fit(group.double().numpy())
    expected = -torch.from_numpy(model.score_samples(queries.double().numpy()))
    found = reference.score(queries, [group], 7, "chord", "lof")[:, 0]
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("estimator", ["slof", "lof", "knn"])
def test_admits_the_exact_score_and_little_else(clusters, estimator):
    case = (*clusters(50, [40], 32), 5, "tangent", estimator)
    exact, error = reference.score(*case), reference.SQUARED_ERROR["accurate"]
    assert reference.admits(exact, *case, error).all()
    for factor in (1 - 5e-5, 1 + 5e-5, math.nan):
        assert not reference.admits(exact * factor, *case, error).any()
