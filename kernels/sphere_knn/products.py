"""The matrix products of a CPU: in float32, and in the coarser format that it is quickest in.

Both are chosen by the CPU's features, never by a timing.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

_MANY_ROWS = 128  # fewer spend their time reading the references
_LARGE_PRODUCT = 2**25  # multiplications; oneDNN compiles a kernel for each shape
_UNCACHED = 2**23  # from this many numbers on, references come from main memory


def float32_products(queries: Tensor, points: Tensor) -> Tensor:
    """[N, d] and [n, d] -> [N, n]."""
    rows, width = queries.shape[0], points.shape[0]
    if queries.is_cpu and _prefers_onednn(rows, points.numel()):
        return torch.ops.mkldnn._linear_pointwise(queries, points, None, "none", [], "")
    if queries.is_cpu and rows > 2 * _MANY_ROWS and width % 8:  # MKL may take half as long again
        return linear(queries, pad(points, (0, 0, 0, -width % 8)))[:, :width]
    return linear(queries, points)


class Rounded(ABC):
    """References in a coarse format, made from what `round` gives."""

    typical_error: ClassVar[float]  # of a rounded row, over its length; only speed depends on it
    output_error: ClassVar[float]  # at most, relative, from rounding a finished sum
    min_width: ClassVar[int]  # a shortlist pays from this many references,
    width_per_neighbor: ClassVar[int]  # and this many more for each neighbour

    @abstractmethod
    def __init__(self, numbers: Tensor, scales: Tensor) -> None: ...

    @staticmethod
    @abstractmethod
    def round(rows: Tensor, are_queries: bool) -> tuple[Tensor, Tensor]:
        """`numbers` [n, d] in this format, and `scales` [n, 1] to multiply them by."""

    @abstractmethod
    def products(self, numbers: Tensor) -> Tensor:
        """[N, n] products of the queries' `numbers` [N, d] with the scaled references."""


class Bfloat16(Rounded):
    """The sums are kept in float32, and rounded once."""

    typical_error, output_error = 2**-9, 2**-8
    min_width, width_per_neighbor = 2048, 64

    def __init__(self, numbers: Tensor, scales: Tensor) -> None:
        self._points = numbers

    @staticmethod
    def round(rows: Tensor, are_queries: bool) -> tuple[Tensor, Tensor]:
        return rows.bfloat16(), rows.new_ones(len(rows), 1)

    def products(self, numbers: Tensor) -> Tensor:
        return linear(numbers, self._points)


class Int8(Rounded):
    """The sums are exact. Queries get 7 bits, since AVX2 adds two products in 16 bits."""

    typical_error, output_error = 2**-6, 0.0
    min_width, width_per_neighbor = 3072, 96

    def __init__(self, numbers: Tensor, scales: Tensor) -> None:
        self._points = torch.ops.onednn.qlinear_prepack(numbers, None)
        self._scales = scales.flatten()
        self._zeros = torch.zeros_like(self._scales, dtype=torch.int64)
        self._shift = torch.zeros_like(self._scales)  # undoes the 64 that makes queries unsigned
        self._shift = -self.products(torch.zeros_like(numbers[:1]))[0]

    @staticmethod
    def round(rows: Tensor, are_queries: bool) -> tuple[Tensor, Tensor]:
        scales = rows.abs().amax(1, keepdim=True).clamp_min_(1e-12) / (63 if are_queries else 127)
        return (rows / scales).round_().to(torch.int8), scales

    def products(self, numbers: Tensor) -> Tensor:
        queries = ((numbers + 64).view(torch.uint8), 1.0, 0)  # numbers, scale, zero
        points = (self._points, self._scales, self._zeros, self._shift)
        output: tuple = (1.0, 0, torch.float32, "none", [], "")
        return torch.ops.onednn.qlinear_pointwise(*queries, *points, *output)


def coarse_format() -> type[Rounded] | None:
    """The format whose products take this CPU half the time of float32's or less, if it has one."""
    has = _features().get
    if has("avx512_bf16") and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return _checked(Bfloat16)
    if has("avx512_vnni") if has("avx512_f") else has("avx2"):
        return _checked(Int8)
    return None


@cache
def _checked(coarse: type[Rounded]) -> type[Rounded] | None:
    """A shortlist's proof trusts the sums, so try some that would overflow or lose their digits."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.rand(64, 1000, generator=generator, dtype=torch.float32, device="cpu") + 9
    rows[::2] *= -1
    (queries, _), (points, scales) = coarse.round(rows, True), coarse.round(rows, False)
    exact = queries.double() @ (points.double() * scales).T
    try:
        error = (coarse(points, scales).products(queries) / exact - 1).abs().max()
        if not error <= coarse.output_error + 1e-5:
            raise ArithmeticError(f"they are off by up to {error:.1e}")
    except (ArithmeticError, AttributeError, RuntimeError) as cause:
        warnings.warn(
            f"torch's {coarse.__name__.lower()} products failed their self-check, so large groups "
            f"are searched in float32 alone, which is slower. Cause: {cause}",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    return coarse


def _prefers_onednn(rows: int, numbers: int) -> bool:
    """torch's own product is MKL's, which is tuned for Intel's AVX-512 and memory, not AMD's."""
    if rows < _MANY_ROWS:
        may_gain = numbers >= _UNCACHED
    else:
        may_gain = rows * numbers >= _LARGE_PRODUCT and _features().get("avx512_f", False)
    return may_gain and "AMD" in _features().get("cpu_name", "")


def _features() -> Mapping[str, Any]:
    """Empty without oneDNN, which does all of these products."""
    onednn = torch.backends.mkldnn
    return torch.cpu.get_capabilities() if onednn.is_available() and onednn.enabled else {}
