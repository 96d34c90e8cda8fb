"""Every backend against the float64 reference, on ordinary input and at the edges."""

import math
import random

import pytest
import torch
from torch.nn.functional import normalize

from sphere_knn import SubsetDensity, reference

ESTIMATORS = ["slof", "lof", "knn"]
METRICS = ["tangent", "chord"]


@pytest.mark.parametrize("seed", range(9))
def test_random_shapes(subject, clusters, seed):
    draw = random.Random(seed)
    sizes = [draw.choice([2, 3, 9, 33, 50, 63, 64, 65, 127, 128, 129, 200]) for _ in range(3)]
    count, dim = draw.choice([1, 7, 63, 65, 130]), draw.choice([8, 17, 64, 100])
    k, metric = draw.choice([1, 2, 5, 10, 17, 30]), METRICS[seed % 2]
    queries, references = clusters(count, sizes, dim, seed, spread=draw.choice([0.1, 0.7]))
    subject.check_scores(queries, references, k, metric, ESTIMATORS[seed % 3])
    subject.check_neighbors(queries, references, k, metric)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_ragged_groups_keep_their_order_and_their_own_k(subject, clusters, estimator):
    queries, references = clusters(20, [7, 40, 5, 150, 8, 64, 131], 24)
    subject.check_scores(queries, references, 6, estimator=estimator)


@pytest.mark.parametrize("dim", [2, 3, 768])
def test_narrow_and_wide_embeddings(subject, clusters, dim):
    queries, references = clusters(30, [12], dim, spread=0.3)
    subject.check_scores(queries, references, 5)


def test_more_groups_than_one_tile_of_means(subject, clusters):
    subject.check_scores(*clusters(9, [5] * 19, 16), k=3)


@pytest.mark.parametrize("k", [16, 64, 65, 300])
def test_large_k(subject, clusters, k):
    queries, references = clusters(9, [140], 16)
    subject.check_neighbors(queries, references, k, "chord")
    subject.check_scores(queries, [references[0][:100]], k, estimator="lof")


def test_streams_several_tiles_through_one_program(subject, clusters, monkeypatch):
    if subject.options["backend"] == "triton":
        monkeypatch.setattr("sphere_knn.triton_launch._BUSY_PROGRAMS", 4)
    queries, references = clusters(70, [450, 330], 16)
    subject.check_neighbors(queries, references, 10)


def test_results_do_not_depend_on_chunking(subject, clusters, monkeypatch):
    for name in ("_THREAD_BLOCK", "_CPU_BLOCK", "_DEVICE_BLOCK", "_MIN_ROWS"):
        monkeypatch.setattr(f"sphere_knn.torch_backend.{name}", 13)
    monkeypatch.setattr("sphere_knn.bank._MAP_ELEMENTS", 100)
    monkeypatch.setattr("sphere_knn.estimators._FIT_ELEMENTS", 100)
    if subject.options["backend"] == "triton":
        monkeypatch.setattr("sphere_knn.triton_backend._CHUNK_ELEMENTS", 16 * 128)
    queries, references = clusters(150, [20, 30], 16)
    subject.check_scores(queries, references, 4, estimator="lof")
    subject.check_scores(queries[:20], clusters(1, [270], 16)[1], 4)
    subject.check_neighbors(queries[:20], references, 4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_query_types(subject, clusters, dtype):
    queries, references = clusters(20, [30], 64)
    subject.check_scores(queries.to(dtype), references, 5)


def test_strided_and_unaligned_queries(subject, clusters):
    queries, references = clusters(20, [30], 64)
    index = subject.index(references, 5)
    expected = subject.score(index, queries)
    queries = queries.to(subject.device)
    unaligned = torch.cat([queries[0, :1], queries.flatten()])[1:].view_as(queries)
    for view in (queries.T.contiguous().T, queries.repeat(1, 2)[:, :64], unaligned):
        torch.testing.assert_close(subject.score(index, view), expected)


def test_rows_past_element_two_to_the_31(subject, clusters):
    queries, references = clusters(3, [30], 64)
    memory = torch.empty(2**31 + 64, dtype=torch.float16, device=subject.device)  # barely touched
    far_apart = memory.as_strided((3, 64), (2**30, 1)).copy_(queries)
    index = subject.index(references, 5)
    expected = subject.score(index, queries.half())
    torch.testing.assert_close(subject.score(index, far_apart), expected)


@pytest.mark.parametrize("metric", METRICS)
def test_only_directions_count(subject, clusters, metric):
    queries, references = clusters(8, [30], 32)
    lengths = torch.tensor([1e-30, 1e-6, 0.1, 0.6, 1.001, 11, 1e5, 1e30])[:, None]
    subject.check_scores(queries * lengths, [references[0] * 7], 5, metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_broken_rows_give_nan_and_spare_the_rest(subject, clusters, metric, estimator):
    queries, references = clusters(8, [3, 130], 16)
    queries[1], queries[3, 2], queries[4, 0] = 0, math.nan, -math.inf
    broken = torch.tensor([0, 1, 0, 1, 1, 0, 0, 0], dtype=torch.bool)
    index = subject.index(references, 4, metric)
    scores = subject.score(index, queries, estimator)
    assert scores[broken].isnan().all()
    case = (queries[~broken], references, 4, metric, estimator)
    assert reference.admits(scores[~broken], *case, subject.error).all()
    distances, indices = subject.neighbors(index, queries)
    assert distances[broken].isnan().all() and (indices[broken] == -1).all()
    assert not distances[~broken].isnan().any()


@pytest.mark.parametrize("size", [30, 130])
@pytest.mark.parametrize(
    ("angles", "slack"),  # the map itself magnifies input rounding by theta / sin theta
    [
        ([0, 1e-7, 1e-4, 1e-2, 1, math.pi / 2 - 1e-6, math.pi / 2, 2], 1),
        ([2.5, 2.99, 3.01, 3.1, math.pi], 10),
        ([math.pi - 1e-3], 100),
    ],
)
def test_every_angle_from_the_mean(subject, clusters, size, angles, slack):
    (other,), (group,) = clusters(1, [size], 32)
    mean = normalize(group.double().mean(0), dim=0)
    across = normalize(other - (other.double() @ mean) * mean, dim=0)
    queries = torch.stack([math.cos(a) * mean + math.sin(a) * across for a in angles]).float()
    subject.check_scores(queries, [group], 5, slack=slack)
    subject.check_neighbors(queries, [group], 5, slack=slack)


def test_references_all_over_the_sphere(subject, clusters):
    queries, references = clusters(100, [40, 140], 3, spread=3)
    subject.check_scores(queries, references, 30, slack=20)


def test_a_reference_at_the_antipode_is_far_from_everything(subject):
    group = torch.tensor([[1, 0.1, 0], [1, -0.1, 0], [1, 0, 0], [-1, 0, 0]])
    distances, indices = subject.neighbors(subject.index([group], 4), group[2:3])
    assert indices[0, 0, 3] == 3
    assert distances[0, 0, 3] == pytest.approx(math.pi)
    subject.check_scores(group[:2], [group], 3, estimator="lof", slack=2)


@pytest.mark.parametrize("estimator", ["slof", "lof"])
def test_duplicates_warn_and_stay_finite(subject, clusters, estimator):
    queries, (group,) = clusters(10, [8], 32)
    queries[0] = group[0]
    with pytest.warns(UserWarning, match="5 references have all their k neighbours within"):
        subject.check_scores(queries, [torch.cat([group, group[[0] * 4]])], 3, estimator=estimator)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("copies", [1, 12, 40])
def test_plain_knn_takes_duplicates_and_k_up_to_n(subject, clusters, copies):
    _, (group,) = clusters(1, [5], 16)
    subject.check_neighbors(
        group, [group.repeat(copies, 1), group[:1]], min(5 * copies, 60), "chord"
    )


def test_no_queries(subject, clusters):
    queries, references = clusters(0, [5, 200], 16)
    index = subject.index(references, 3)
    assert subject.score(index, queries).shape == (0, 2)
    assert subject.neighbors(index, queries)[1].shape == (0, 2, 3)


def test_ignores_autocast_and_reduced_matmul_precision(subject, clusters):
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(subject.device.type, torch.bfloat16):
            subject.check_scores(*clusters(40, [50], 128), k=5)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("metric", "estimator", "count"),
    [("tangent", "slof", 6), ("chord", "lof", 2), ("tangent", "knn", 2)],
)
def test_overlapping_subsets(subject, clusters, metric, estimator, count):
    queries, (rows,) = clusters(20, [40], 64)
    generator = torch.Generator().manual_seed(0)
    subsets = torch.stack([torch.randperm(40, generator=generator)[:17] for _ in range(count)])
    queries[0], queries[1], queries[2] = -rows[subsets[0]].mean(0) + 1e-3, 0, 5 * queries[2]
    on_device = (3 * rows).to(subject.device)
    density = SubsetDensity(on_device, subsets.to(subject.device), 5, metric, estimator)
    found = density.score(queries.to(subject.device), on_device, subject.options["backend"]).cpu()
    assert found[1].isnan().all()
    kept, error = torch.arange(20) != 1, 4 * subject.error
    groups = list(rows[subsets])
    assert reference.admits(found[kept], queries[kept], groups, 5, metric, estimator, error).all()
