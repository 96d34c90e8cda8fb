"""The public interface, apart from the arithmetic."""

import copy
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sphere_knn import DensityIndex, nearest, reference, torch_backend

GOOD = torch.eye(4) + 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([],), "references is empty"),
        ((GOOD,), r"references\[0\] must be a non-empty tensor .* Pass a list"),
        (([GOOD, GOOD[:0]],), r"references\[1\] must be a non-empty tensor"),
        (([GOOD, GOOD[:, :3]],), r"references\[1\] has 3 columns"),
        (([GOOD[:2], GOOD * torch.arange(4.0)[:, None]],), r"Row 0 of references\[1\] is zero"),
        (([GOOD.where(GOOD < 2, math.nan)],), r"Row 0 of references\[0\] is zero or not finite"),
        (([GOOD, torch.cat([GOOD, -GOOD])],), r"references\[1\] cancel out"),
        (([GOOD], 0), "k must be at least 1"),
        (([GOOD], 2, "cosine"), "metric must be one of tangent, chord"),
    ],
)
def test_bad_references_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        DensityIndex(*arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((GOOD[0],), r"of shape \[N, 4\]"),
        ((GOOD[:, :3],), r"of shape \[N, 4\]"),
        ((GOOD.long(),), "floating point"),
        ((GOOD.to("meta"),), r"index\.to"),
        ((GOOD, "svm"), "estimator must be one of slof, lof, knn"),
        ((GOOD, "slof", "cuda"), "backend must be one of"),
        ((GOOD, "slof", "triton"), "backend='triton' needs"),
        ((GOOD, "slof", "auto", "quick"), "mode must be one of"),
    ],
)
def test_bad_calls_are_explained(arguments, message):
    with pytest.raises(ValueError, match=message):
        DensityIndex([GOOD]).score(*arguments)


def test_a_single_reference_has_no_density():
    with pytest.raises(ValueError, match=r"references\[1\] has one row"):
        DensityIndex([GOOD, GOOD[:1]]).score(GOOD)


def test_nearest_ranks_by_cosine(clusters):
    queries, (group,) = clusters(20, [300], 16)
    expected = (queries.double() @ group.double().T).topk(5).indices
    assert torch.equal(nearest(queries, group, 5).indices, expected)


def test_neighbours_and_knn_distance_need_no_fit(clusters, monkeypatch):
    monkeypatch.delattr("sphere_knn.estimators._own_neighbors")
    queries, references = clusters(5, [20], 8)
    index = DensityIndex(references, 3)
    assert torch.equal(index.neighbors(queries).distances[..., 2], index.score(queries, "knn"))


@pytest.mark.parametrize("estimator", ["slof", "lof", "knn"])
def test_one_search_serves_every_smaller_k(clusters, estimator):
    queries, references = clusters(30, [6, 40, 8, 150], 16)
    index = DensityIndex(references, 20)
    found, error = index.neighbors(queries), reference.SQUARED_ERROR["accurate"]
    for k in (1, 6, 20):
        scores = index.score_neighbors(found, estimator, k)
        assert reference.admits(scores, queries, references, k, "tangent", estimator, error).all()
    with pytest.raises(ValueError, match="between 1 and the index's 20"):
        index.score_neighbors(found, estimator, 21)
    with pytest.raises(ValueError, match="from this index"):
        DensityIndex(references, 5).score_neighbors(found)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_worker_threads_leave_torch_as_it_was(clusters, context):
    queries, references = clusters(3000, [50] * 30, 512)
    index, before = DensityIndex(references, 30), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with context():
            scores = index.score(queries.requires_grad_())
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
    case = (queries.detach()[::97], references, 30, "tangent", "slof")
    assert reference.admits(scores[::97], *case, reference.SQUARED_ERROR["accurate"]).all()


def test_a_thread_that_starts_during_a_search_keeps_all_cores(clusters, monkeypatch):
    queries, references = clusters(600, [128] * 30, 8)
    search, counts = torch_backend._search, set()

    def watched(*arguments):
        with ThreadPoolExecutor(1) as newcomer:
            counts.add((torch.get_num_threads(), newcomer.submit(torch.get_num_threads).result()))
        return search(*arguments)

    monkeypatch.setattr(torch_backend, "_search", watched)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        DensityIndex(references, 3).neighbors(queries)
    finally:
        torch.set_num_threads(before)
    assert counts == {(1, 2)}


def test_matmul_precision_still_follows_torch_s_overall_setting():
    libraries = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
    for library in libraries:
        library.fp32_precision = "none"  # the default, which other tests may have changed
    with torch.backends.flags(fp32_precision="tf32"):
        DensityIndex([GOOD]).score(GOOD)
        assert [library.fp32_precision for library in libraries] == ["tf32", "tf32"]
    assert [library.fp32_precision for library in libraries] == ["none", "none"]


def test_inputs_are_left_alone_and_copies_work(clusters):
    queries, references = clusters(5, [20], 8)
    saved = copy.deepcopy((queries, references))
    index = DensityIndex(references, 3)
    expected = index.score(queries)
    torch.testing.assert_close((queries, references), saved, rtol=0, atol=0)
    index = copy.deepcopy(index)
    assert torch.equal(index.to("cpu").score(queries), expected)


def test_compiles_into_one_graph_before_any_fit(clusters):
    queries, references = clusters(12, [20, 5], 8)
    index = DensityIndex(references, 3)

    def run(queries):
        return index.score(queries * 2, "lof").log(), *index.neighbors(queries)

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch in (queries, queries[:7]):
        torch.testing.assert_close(compiled(batch), run(batch))
    arguments = (queries, id(index), 2)
    torch.library.opcheck(torch.ops.sphere_knn.score, (*arguments, "slof", "auto", "fast"))
    torch.library.opcheck(torch.ops.sphere_knn.neighbors, (*arguments, 3, "auto", "fast"))


def test_runs_without_triton_numpy_or_the_compiler_stack():
    program = """
import sys
sys.modules.update(triton=None, numpy=None)
import torch, sphere_knn
from sphere_knn import reference
torch.manual_seed(0)
queries, references = torch.rand(5, 8), [torch.rand(20, 8)]
found = sphere_knn.DensityIndex(references).score(queries)
assert "torch._dynamo" not in sys.modules
assert reference.admits(found, queries, references, 10, "tangent", "slof", 4e-6).all()
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", program], check=True)
