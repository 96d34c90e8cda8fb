"""A kernel that is wrong, or will not build, must cost speed and never results."""

import warnings

import pytest
import torch

pytest.importorskip("triton")

from sphere_knn import triton_backend, triton_launch

SPLIT_BANK = triton_launch._split_bank


def without_product(bank, columns):
    operands = SPLIT_BANK(bank, columns)
    operands.references.zero_()
    return operands


def without_build(bank, columns):
    raise RuntimeError("no C compiler")


@pytest.fixture
def unchecked(subject):
    if subject.options["backend"] != "triton":
        pytest.skip("only Triton kernels are checked")
    triton_backend.passes_self_check.cache_clear()
    yield subject
    triton_backend.passes_self_check.cache_clear()


@pytest.mark.parametrize("size", [30, 130])
@pytest.mark.parametrize("fault", [without_product, without_build])
def test_a_faulty_kernel_warns_once_and_falls_back(unchecked, clusters, monkeypatch, fault, size):
    monkeypatch.setattr(triton_launch, "_split_bank", fault)
    queries, references = clusters(10, [size], 16)
    with pytest.warns(RuntimeWarning, match="failed its self-check"):
        unchecked.check_scores(queries, references, 5)
    with warnings.catch_warnings(action="error"):
        unchecked.check_scores(queries, references, 5)


def test_ordinary_queries_never_reach_the_torch_backend(unchecked, clusters, monkeypatch):
    queries, references = clusters(10, [30, 130], 16)
    index = unchecked.index(references, 5)
    expected = unchecked.score(index, queries)  # the self-check itself does use torch
    monkeypatch.delattr("sphere_knn.torch_backend._search")
    assert torch.equal(unchecked.score(index, queries), expected)
    assert unchecked.neighbors(index, queries)[0].isfinite().all()
