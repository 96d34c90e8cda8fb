"""The portable backend: one matrix product per block of queries and groups.

With c = <q, mean>, theta = acos c and s = theta / sin theta, a query's log map is s (q - c mean).
References v are orthogonal to the mean, so

    |log q - v|^2 = theta^2 + |v|^2 - 2 s <q, v>

and no query has to be mapped. The chord metric is the same expression with theta = s = 1.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product
from threading import Barrier
from typing import Any

import torch
from torch import Tensor

from .bank import Bank, spans
from .estimators import Density
from .geometry import log_map, unit_rows
from .rules import FAR_COSINE, MAX_LENGTH, MIN_LENGTH
from .selection import smallest_squares, sorts_keys

# Distances held at a time: by each sorting thread, by a CPU otherwise, and by an accelerator.
_THREAD_BLOCK, _CPU_BLOCK, _DEVICE_BLOCK = 2**19, 2**22, 2**26
_MIN_ROWS = 256  # a product with fewer rows is bound by reading the references


def score(queries: Tensor, bank: Bank, density: Density) -> Tensor:
    """[N, G] scores."""
    scores = bank.sq_norms.new_empty(len(queries), len(bank))

    def fill(rows: slice, groups: slice) -> None:
        found = _search(queries[rows], bank[groups], density.max_k)
        scores[rows, groups] = density[groups].score(*found)

    _for_each_block(fill, len(queries), bank)
    return scores


def neighbors(queries: Tensor, bank: Bank, k: int) -> tuple[Tensor, Tensor]:
    """Distances and indices [N, G, k], nearest first. Entries past a group's size mean nothing."""
    distances = bank.sq_norms.new_empty(len(queries), len(bank), k)
    indices = torch.empty_like(distances, dtype=torch.int64)

    def fill(rows: slice, groups: slice) -> None:
        distances[rows, groups], indices[rows, groups] = _search(queries[rows], bank[groups], k)

    _for_each_block(fill, len(queries), bank)
    return distances, indices


def _search(queries: Tensor, bank: Bank, k: int) -> tuple[Tensor, Tensor]:
    """The identity above on one block. `angles` is theta; `stretch` is s over a query's length."""
    queries, lengths = _with_lengths(queries.float())
    dots = (queries @ bank.points.flatten(0, 1).T).unflatten(1, (len(bank), -1))  # [N, G, n]
    if bank.metric == "chord":
        angles, stretch = torch.ones_like(lengths), 1 / lengths
    else:
        cosines = ((bank.means @ queries.T).T / lengths).clamp_(-1, 1)  # [N, G]
        angles = cosines.acos()
        stretch = 1 / (torch.sinc(angles / torch.pi) * lengths)
        far = cosines < FAR_COSINE  # s magnifies rounding there, so these are mapped literally
        for group in far.any(0).nonzero().flatten().tolist():
            rows = far[:, group]
            tangents, angles[rows, group] = log_map(unit_rows(queries[rows]), bank.means[group])
            dots[rows, group], stretch[rows, group] = tangents @ bank.points[group].T, 1

    # |v|^2 - 2 s <q, v>. theta^2 is the same along a row, so it cannot change the ranking.
    partial = torch.addcmul(bank.sq_norms, dots, -2 * stretch[..., None], out=dots)
    squares, indices = smallest_squares(partial, angles.square_()[..., None], k)
    nan_if_broken = 0 * lengths[..., None]  # such a row's length is NaN
    return squares.sqrt_().add_(nan_if_broken), indices


def _with_lengths(queries: Tensor) -> tuple[Tensor, Tensor]:
    """Queries of a harmless scale, and their lengths [N, 1]. Cheaper than normalising them all."""
    lengths = torch.linalg.vector_norm(queries, dim=1, keepdim=True)
    usable = (lengths >= MIN_LENGTH) & (lengths <= MAX_LENGTH)
    if usable.all():
        return queries, lengths
    queries = queries.where(usable, unit_rows(queries))
    return queries, torch.linalg.vector_norm(queries, dim=1, keepdim=True)


def _for_each_block(fill: Callable[[slice, slice], None], count: int, bank: Bank) -> None:
    """Call `fill(rows, groups)` on blocks that together cover `count` queries and the bank."""
    device = bank.points.device
    sorting = sorts_keys(device, bank.width)
    size = _CPU_BLOCK if device.type == "cpu" else _DEVICE_BLOCK
    blocks = _blocks(count, bank, _THREAD_BLOCK if sorting else size)

    def run(block: tuple[slice, slice]) -> None:
        with torch.inference_mode():  # the mode is per thread, and the output may need it
            fill(*block)

    threads = torch.get_num_threads()
    with true_float32():
        if sorting and 1 < threads <= len(blocks):
            with _single_threaded_workers(threads) as workers:
                list(workers.map(run, blocks))
        else:
            for block in blocks:
                run(block)


def _blocks(count: int, bank: Bank, size: int) -> list[tuple[slice, slice]]:
    """Rows and groups with about `size` distances each: many rows, then as many groups as fit."""
    _, width, dim = bank.points.shape
    rows = max(size // max(width, dim), _MIN_ROWS)
    distances_per_group = max(min(rows, count), 1) * width
    return list(product(spans(count, rows), spans(len(bank), size // distances_per_group)))


@contextmanager
def _single_threaded_workers(threads: int) -> Iterator[ThreadPoolExecutor]:
    """A block per core keeps every core busy during the sort, and the block in its cache."""
    all_started = Barrier(threads)

    def confine(_: int) -> None:
        torch.get_num_threads()  # a thread's first call adopts the default, so get that done
        torch.set_num_threads(1)
        all_started.wait()

    with ThreadPoolExecutor(threads) as pool:
        try:
            list(pool.map(confine, range(threads)))
        finally:
            all_started.abort()
            # They also set the default, which any thread that started now would keep for good.
            torch.set_num_threads(threads)
        yield pool


@contextmanager
def true_float32() -> Iterator[None]:
    """Suspend `set_float32_matmul_precision`: TF32 and bfloat16 products change neighbours."""
    backends: Any = torch.backends  # its settings are made at run time
    libraries = [backends.cuda.matmul, backends.mkldnn.matmul]
    reduced = [
        (lib, lib.fp32_precision) for lib in libraries if lib.fp32_precision in ("tf32", "bf16")
    ]
    for library, _ in reduced:
        library.fp32_precision = "ieee"
    try:
        yield
    finally:
        for library, precision in reduced:
            # A library at "none" reports torch's overall setting, and must go on following it.
            library.fp32_precision = "none"
            if library.fp32_precision != precision:
                library.fp32_precision = precision
