"""The Triton backend: launches in chunks, checks each binary once, and leaves the rest to torch."""

import warnings
from collections.abc import Iterator
from functools import cache

import torch
import triton
from torch import Tensor

from . import torch_backend
from .bank import Bank, build_banks, spans
from .estimators import Density, fit_density
from .rules import Mode
from .triton_launch import Plan, fused_score, plan_score, plan_search, search

_CHUNK_ELEMENTS = 2**26  # of queries, or of results, in one launch


def score(queries: Tensor, bank: Bank, density: Density, mode: Mode) -> Tensor:
    """[N, G] scores."""
    plan = plan_score(queries, bank.width, density.max_k, mode)
    if plan is None or not passes_self_check(plan, queries.device):
        return torch_backend.score(queries, bank, density)
    scores = bank.sq_norms.new_empty(len(queries), len(bank))
    for rows in _chunks(len(queries), bank, plan):
        scores[rows] = _kernel_scores(plan, queries[rows], bank, density)
    for declined in _declined_rows(scores, bank, plan):
        scores[declined] = torch_backend.score(queries[declined], bank, density)
    return scores


def neighbors(queries: Tensor, bank: Bank, k: int, mode: Mode) -> tuple[Tensor, Tensor]:
    """Distances and indices [N, G, k], nearest first. Entries past a group's size mean nothing."""
    plan = plan_search(queries, k, mode)
    if plan is None or not passes_self_check(plan, queries.device):
        return torch_backend.neighbors(queries, bank, k)
    distances = bank.sq_norms.new_empty(len(queries), len(bank), k)
    indices = torch.empty_like(distances, dtype=torch.int64)
    for rows in _chunks(len(queries), bank, plan):
        distances[rows], indices[rows] = search(plan, queries[rows], bank, k)
    for declined in _declined_rows(distances[..., 0], bank, plan):
        distances[declined], indices[declined] = torch_backend.neighbors(queries[declined], bank, k)
    return distances, indices


def _kernel_scores(plan: Plan, queries: Tensor, bank: Bank, density: Density) -> Tensor:
    if plan.main.tiles.slots:
        return density.score(*search(plan, queries, bank, density.max_k))
    return fused_score(plan, queries, bank, density)


def _chunks(count: int, bank: Bank, plan: Plan) -> Iterator[slice]:
    # Sorting and scoring a list of neighbours takes several copies of it.
    results = len(bank) * max(8 * plan.main.tiles.slots, 1)
    rows = _CHUNK_ELEMENTS // max(bank.means.shape[1], results)
    return spans(count, max(rows, plan.main.tiles.rows))


def _declined_rows(results: Tensor, bank: Bank, plan: Plan) -> Iterator[Tensor]:
    rows = results.isnan().any(1).nonzero().flatten()
    return (rows[some] for some in _chunks(len(rows), bank, plan))


@cache
def passes_self_check(plan: Plan, device: torch.device) -> bool:
    """Run a plan's binaries once against torch. GPU compilers have been seen to drop the dot."""
    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise ValueError(
            f"backend='triton' needs CUDA tensors, and these are on {device}. Use backend='auto', "
            "or set TRITON_INTERPRET=1 before Python starts."
        )
    try:
        _compare_with_torch(plan, device)
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernel, so it must not be remembered
    except Exception as error:  # a wrong result, a failed build, a missing C compiler, ...
        warnings.warn(
            f"The Triton kernel {plan.main.kind} failed its self-check on {device}, so the slower "
            f"torch backend is used instead. Cause: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True


def _compare_with_torch(plan: Plan, device: torch.device) -> None:
    size = plan.main.tiles.columns * (2 if plan.main.tiles.slots else 1)
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(2 * size + 100, 256, generator=generator, device="cpu").add_(0.7).to(device)
    (bank,) = build_banks([rows[:size], rows[size : 2 * size - 5]], "tangent")
    queries = rows[2 * size :].to(plan.prepare.dtype)
    density = fit_density(bank, "lof", 5)  # LOF reads everything that the other estimators do
    found = _kernel_scores(plan, queries, bank, density)
    error = (found / torch_backend.score(queries, bank, density) - 1).abs()
    # Two nearly tied neighbours may swap, which moves a few scores by more than rounding does.
    rounding = 5e-6 if plan.mode == "accurate" else 2e-4
    if not (error.max() < 0.05 and (error > rounding).float().mean() < 0.05):
        raise ArithmeticError(f"its scores are off by up to {error.max():.1e}")
