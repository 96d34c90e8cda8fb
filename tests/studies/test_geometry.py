import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from torch.nn.functional import normalize

from lightning_clip.studies.diagnose import positions as geometry


def cloud(count, dim=12, seed=0):
    noise = torch.randn(count, dim, generator=torch.Generator().manual_seed(seed))
    return normalize(noise * torch.linspace(1, 0.1, dim) + 1, dim=1)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(geometry, "BLOCK", 16)


def test_principal_axes_match_scikit_learn():
    points = cloud(100)
    axes, shares = geometry.principal_axes(points)
    want = PCA(2).fit(points.double().numpy())
    np.testing.assert_allclose(axes, want.components_, atol=1e-5)
    np.testing.assert_allclose(shares, want.explained_variance_ratio_, atol=1e-6)


def test_explained_variance_is_the_r2_of_the_labels():
    labels = torch.arange(60) % 3 * 2 - 1
    values = cloud(60)[:, :2] + 0.1 * labels[:, None]
    indicators = (labels[:, None] == labels.unique()).numpy()
    residual = values.numpy() - LinearRegression().fit(indicators, values).predict(indicators)
    want = (
        1 - residual.var(0, ddof=len(labels.unique())).sum() / values.numpy().var(0, ddof=1).sum()
    )
    assert geometry.explained_by(values, labels) == pytest.approx(want, abs=1e-5)


def test_many_random_labels_explain_nothing():
    assert geometry.explained_by(cloud(186), torch.arange(186) % 62) < 0.1
    assert geometry.explained_by(cloud(62), torch.arange(62)) == 0


def test_mean_cosine_leaves_out_each_row_with_itself():
    points = cloud(9)
    want = (points @ points.T)[~torch.eye(9, dtype=torch.bool)].mean()
    assert geometry.mean_cosine_within(points) == pytest.approx(float(want), abs=1e-6)


@pytest.mark.parametrize("count", [2, 7, 50])
def test_mahalanobis_follows_its_formula(count):
    points, targets = cloud(count), -cloud(5, seed=1).roll(3, 1)
    mean = points.double().numpy().mean(0)
    mean /= np.linalg.norm(mean)

    def log(rows):
        rows = normalize(rows.double(), dim=1).numpy()
        angles = np.arccos(rows @ mean)[:, None]
        return angles / np.sin(angles) * (rows - np.cos(angles) * mean)

    covariance = log(points).T @ log(points) / count
    covariance += 0.1 * np.trace(covariance) / 12 * np.eye(12)
    want = np.sqrt(np.diag(log(targets) @ np.linalg.inv(covariance) @ log(targets).T))
    np.testing.assert_allclose(geometry.mahalanobis_distances(points, targets), want, rtol=1e-4)


def test_identical_images_give_finite_distances():
    assert geometry.mahalanobis_distances(cloud(1).expand(4, -1), cloud(3, seed=1)).isfinite().all()
