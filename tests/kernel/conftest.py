"""Fixtures for the sphere_knn tests, which need only torch, triton and pytest."""

import os
import warnings
from importlib.util import find_spec

import pytest
import torch

from sphere_knn import DensityIndex, reference

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
GPU = torch.cuda.is_available() and not INTERPRETING


class Subject:
    """One backend in one mode, with checks of its answers against the float64 reference."""

    def __init__(self, backend, mode):
        self.options = {"backend": backend, "mode": mode}
        self.device = torch.device("cuda" if GPU else "cpu")
        self.error = reference.SQUARED_ERROR[mode]

    def index(self, references, k, metric="tangent"):
        return DensityIndex(references, k, metric).to(self.device)

    def score(self, index, queries, estimator="slof"):
        return index.score(queries.to(self.device), estimator, **self.options).cpu()

    def neighbors(self, index, queries):
        return [part.cpu() for part in index.neighbors(queries.to(self.device), **self.options)]

    def check_scores(self, queries, references, k, metric="tangent", estimator="slof", slack=1):
        found = self.score(self.index(references, k, metric), queries, estimator)
        assert found.dtype == torch.float32
        assert found.shape == (len(queries), len(references))
        error = self.error * slack
        assert reference.admits(found, queries, references, k, metric, estimator, error).all()

    def check_neighbors(self, queries, references, k, metric="tangent", slack=1):
        distances, indices = self.neighbors(self.index(references, k, metric), queries)
        assert distances.shape == indices.shape == (len(queries), len(references), k)
        assert (distances[..., 1:] >= distances[..., :-1]).all()
        for group, rows in enumerate(references):
            real = min(k, len(rows))
            squares = reference.distances(queries, rows, metric) ** 2
            found, chosen = distances[:, group, :real].double() ** 2, indices[:, group, :real]
            assert (found - squares.sort().values[:, :real]).abs().max() <= self.error * slack
            assert (found - squares.gather(1, chosen)).abs().max() <= self.error * slack
            assert (chosen.sort().values.diff() > 0).all()
            assert distances[:, group, real:].isposinf().all()
            assert (indices[:, group, real:] == -1).all()


def pytest_generate_tests(metafunc):
    """Without a GPU, the Triton cases run in the process that test_interpreter.py starts."""
    if "subject" in metafunc.fixturenames:
        cases = [] if INTERPRETING else [("torch", "accurate")]
        if INTERPRETING or (GPU and find_spec("triton")):
            cases.append(("triton", "accurate"))
            # The modes differ by one loop bound, and the interpreter is slow.
            if GPU or metafunc.function.__name__ in ("test_random_shapes", "test_query_types"):
                cases.append(("triton", "fast"))
        metafunc.parametrize("subject", cases, ids="-".join, indirect=True)


@pytest.fixture
def subject(request):
    with warnings.catch_warnings():
        # A fallback would let the torch backend pass the Triton tests.
        warnings.filterwarnings("error", "The Triton kernel")
        yield Subject(*request.param)


@pytest.fixture
def clusters():
    """Unit queries and groups of unit references around one direction, as embeddings lie."""

    def draw(count, sizes, dim, seed=0, spread=0.7):
        generator = torch.Generator().manual_seed(seed)

        def around(centre, rows, width):
            noise = width * torch.randn(rows, dim, generator=generator) / dim**0.5
            return torch.nn.functional.normalize(centre + noise, dim=1)

        centre = around(0, 1, 1)
        references = [around(around(centre, 1, spread / 2), size, spread) for size in sizes]
        return around(centre, count, spread), references

    return draw
