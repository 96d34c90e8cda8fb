"""The CPU's shortcuts for large groups, on any CPU and on data that is made to mislead them."""

import math
import random

import pytest
import torch
from torch.nn.functional import normalize

from sphere_knn import DensityIndex, products, reference, shortlist, torch_backend
from sphere_knn.products import Bfloat16, Int8
from sphere_knn.selection import smallest_squares

pytest.importorskip("numpy")

ERROR = reference.SQUARED_ERROR["accurate"]
X86 = torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2", False)
needs_x86 = pytest.mark.skipif(not X86, reason="needs oneDNN on x86")


@pytest.fixture(params=[Bfloat16, pytest.param(Int8, marks=needs_x86)], ids=["bf16", "int8"])
def coarse(request, monkeypatch):
    """Every search tries a shortlist in this format, over several small tiles."""
    monkeypatch.setattr(torch_backend, "format_for", lambda *_: request.param)
    monkeypatch.setattr(torch_backend, "_FEW_ROWS", 0)
    monkeypatch.setattr(shortlist, "TILE", 512)
    monkeypatch.setattr(shortlist, "_CROWDED", 1 / 4)
    return request.param


@pytest.fixture
def exact_rows(monkeypatch):
    """How many queries each float32 search was given."""
    counts, search = [], torch_backend._search

    def counted(queries, *rest):
        counts.append(len(queries))
        return search(queries, *rest)

    monkeypatch.setattr(torch_backend, "_search", counted)
    return counts


def assert_nearest(found, queries, references, metric, error=ERROR):
    for group, rows in enumerate(references):
        squares = reference.distances(queries, rows, metric) ** 2
        distances, indices = (part[:, group] for part in found)
        least = squares.topk(indices.shape[1], largest=False).values
        assert (distances.double() ** 2 - least).abs().max() <= error
        assert (squares.gather(1, indices) - least).abs().max() <= error
        assert (indices.sort().values.diff() > 0).all()


def shell(centre, count, radius, step, generator):
    """Unit rows around `centre`, whose squared distances to it rise by `step`."""
    across = torch.randn(count, len(centre), generator=generator, dtype=torch.float64)
    across = normalize(across - (across @ centre.double())[:, None] * centre, dim=1)
    cosines = 1 - (radius**2 + step * torch.arange(count, dtype=torch.float64)[:, None]) / 2
    return (cosines * centre + (1 - cosines**2).sqrt() * across).float()


@pytest.mark.parametrize("seed", range(12))
def test_selection_matches_a_full_sort(seed):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    width, k = draw.choice([129, 200, 1023, 1025, 9001]), draw.choice([1, 2, 15, 47, 100])
    squares = torch.randint(draw.choice([3, 4096]), (40, 2, width), generator=generator) / 1024
    squares[0], squares[1] = squares[0].sort().values, squares[1].sort(descending=True).values
    squares[2, :, k + 1 :] = math.inf
    offset = torch.rand(40, 2, 1, generator=generator)
    values, indices = smallest_squares(squares - offset, offset, k)
    assert torch.equal(squares.gather(2, indices), squares.sort().values[..., :k])
    assert (indices.sort().values.diff() > 0).all()
    torch.testing.assert_close(values, squares.gather(2, indices), atol=1e-6, rtol=0)


@pytest.mark.parametrize("metric", ["tangent", "chord"])
def test_float32_search_joins_its_tiles(clusters, monkeypatch, metric):
    monkeypatch.setattr(torch_backend, "_CPU_BLOCK", 1)
    queries, references = clusters(40, [64 * 3 * 4 + 1, 600], 16)  # the last tile has one row
    queries[0] = 0.05 * queries[0] - references[0].mean(0)  # mapped literally
    queries[1] = references[0][-1]
    found = DensityIndex(references, 3, metric).neighbors(queries)
    assert_nearest(found, queries, references, metric, 3 * ERROR)


@pytest.mark.parametrize("size", [37, 301])
def test_many_queries_and_an_odd_number_of_references(clusters, size):
    queries, references = clusters(300, [size] * 3, 16)
    assert_nearest(DensityIndex(references, 4).neighbors(queries), queries, references, "tangent")


@pytest.mark.parametrize("seed", range(6))
def test_a_shortlist_finds_the_neighbours_by_itself(coarse, exact_rows, clusters, seed):
    draw, metric = random.Random(seed), ["tangent", "chord"][seed % 2]
    sizes, k = [draw.randint(600, 1500) for _ in range(2)], draw.choice([1, 5, 12])
    queries, references = clusters(33, sizes, draw.choice([24, 65]), seed, draw.choice([0.1, 0.7]))
    queries *= 10 ** torch.linspace(-20, 20, 33)[:, None]
    index = DensityIndex(references, k, metric)
    assert_nearest(index.neighbors(queries), queries, references, metric)
    assert reference.admits(
        index.score(queries), queries, references, k, metric, "slof", ERROR
    ).all()
    assert sum(exact_rows) == 0


@pytest.mark.parametrize("radius", [0.003, 0.05, 0.3])
def test_near_ties_that_rounding_reorders(coarse, exact_rows, clusters, radius):
    queries, (group,) = clusters(20, [400], 64)
    generator = torch.Generator().manual_seed(0)
    group = torch.cat([group, *(shell(q, 40, radius, 3 * ERROR, generator) for q in queries)])
    group = group[torch.randperm(len(group), generator=generator)]
    assert_nearest(DensityIndex([group], 7, "chord").neighbors(queries), queries, [group], "chord")
    assert sum(exact_rows) == 0


@pytest.mark.parametrize("dim", [8, 300, 4096])
def test_the_bound_holds_where_all_rounding_errors_point_one_way(coarse, dim):
    generator = torch.Generator().manual_seed(dim)
    lengths = 2.0 ** torch.randint(-3, 1, (200, 1), generator=generator) / dim**0.5
    signs = torch.randn(dim, generator=generator).sign()
    if coarse is Bfloat16:  # just short of half a step, where a step is largest
        rows = 1 + torch.randint(12, (200, 1), generator=generator) / 128 + 0.49 / 128
        rows = rows.expand(-1, dim)
    else:  # the first entry sets the step
        rows = torch.randint(63, (200, 1), generator=generator).add(0.49).repeat(1, dim) / 63
        rows[100:] = (rows[100:] * 127).floor().add(0.49) / 127
        rows[:, 0] = 1
    rows = rows * signs * lengths
    queries, points = rows[:100], torch.stack([rows[100:], -rows[100:]], 1).flatten(0, 1)
    search = shortlist.Shortlist(points, points.square().sum(1), coarse)
    ((rounded_points, floors),), rounded = search._tiles, search._round(queries, are_queries=True)
    dots = rounded_points.products(rounded.numbers).double() * rounded.scales
    bounds = (rounded.floors + floors - 2 * dots)[:, : len(points)]
    squares = torch.cdist(queries.double(), points.double()) ** 2
    scale = queries.square().sum(1)[:, None] + points.square().sum(1)
    assert 0 <= ((squares - bounds) / scale).min() < 0.02


@pytest.mark.parametrize("metric", ["tangent", "chord"])
def test_crowded_and_broken_queries_go_to_float32(coarse, exact_rows, clusters, metric):
    queries, (group,) = clusters(32, [1000], 32)
    group[:400] = queries[1] + 1e-5 * group[:400]
    queries[3], queries[5, 0], queries[7, 0] = 0, math.nan, math.inf
    distances, indices = DensityIndex([group], 4, metric).neighbors(queries)
    good = ~torch.isin(torch.arange(32), torch.tensor([3, 5, 7]))
    assert_nearest((distances[good], indices[good]), queries[good], [group], metric)
    assert distances[~good].isnan().all() and (indices[~good] == -1).all()
    assert 4 <= sum(exact_rows) <= 8


def test_a_group_of_copies_is_only_probed(coarse, clusters, monkeypatch):
    queries, (group,) = clusters(200, [600], 32)
    references = [group[:2].repeat(300, 1), group]
    searched, search = [], shortlist.Shortlist.search

    def counted(self, queries, *rest, **options):
        searched.append(len(queries))
        return search(self, queries, *rest, **options)

    monkeypatch.setattr(shortlist.Shortlist, "search", counted)
    assert_nearest(DensityIndex(references, 3).neighbors(queries), queries, references, "tangent")
    assert 200 < sum(searched) < 250  # all queries for the second group alone


def test_antipodes_and_the_centre(coarse, clusters):
    queries, (group,) = clusters(20, [700], 32)
    mean = normalize(group.double().mean(0), dim=0).float()
    group[0], queries[1], queries[2] = -mean, mean, -queries[2]
    found = DensityIndex([group], 5).neighbors(queries)
    expected = reference.distances(queries, group).topk(5, largest=False)
    torch.testing.assert_close(found.distances[:, 0].double(), expected.values, atol=1e-5, rtol=0)


def test_threads_share_a_shortlist(coarse, clusters, monkeypatch):
    monkeypatch.setattr(torch_backend, "_THREAD_BLOCK", 2**10)
    queries, references = clusters(520, [600], 16)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            found = DensityIndex(references, 3).neighbors(queries.requires_grad_())
    finally:
        torch.set_num_threads(before)
    assert_nearest(found, queries.detach(), references, "tangent")


@needs_x86
@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ("avx2", Int8),
        ("avx2 avx512_f", None),
        ("avx2 avx512_f avx512_vnni", Int8),
        ("avx2 avx512_f avx512_vnni avx512_bf16", Bfloat16),
        ("neon", None),
    ],
)
def test_features_and_shape_choose_the_format(monkeypatch, features, expected):
    monkeypatch.setattr(
        torch.cpu, "get_capabilities", lambda: dict.fromkeys(features.split(), True)
    )
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    points = torch.zeros(1).expand(1, 30_000, 512)
    assert shortlist.format_for(256, points, 10) is expected
    assert shortlist.format_for(1, points, 10) is None
    assert shortlist.format_for(256, points[:, :700], 10) is None
    assert shortlist.format_for(256, points[..., :16], 10) is None
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert shortlist.format_for(256, points, 10) is None


def test_sums_that_lose_their_digits_fail_the_self_check():
    class Sloppy(Bfloat16):
        def products(self, numbers):
            return sum((numbers[:, None] * self._points).unbind(2))

    with pytest.warns(RuntimeWarning, match="sloppy products failed their self-check"):
        assert products._checked(Sloppy) is None


@needs_x86
def test_onednn_s_float32_product(clusters, monkeypatch):
    features = {"avx512_f": True, "cpu_name": "AMD EPYC"}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(products, "_LARGE_PRODUCT", 1)
    monkeypatch.delattr(products, "linear")
    queries, references = clusters(130, [50, 60, 300], 24)
    found = DensityIndex(references, 5).neighbors(queries.T.contiguous().T)
    assert_nearest(found, queries, references, "tangent")
