"""The portable backend: one matrix product per block of queries and groups.

With c = <q, mean>, theta = acos c and s = theta / sin theta, a query's log map is s (q - c mean).
References v are orthogonal to the mean, so

    |log q - v|^2 = theta^2 + |v|^2 - 2 s <q, v>

and no query has to be mapped. The chord metric is the same expression with theta = s = 1.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from math import ceil
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import linear

from .bank import Bank, spans
from .estimators import Density
from .geometry import log_map, unit_rows
from .products import float32_products
from .rules import FAR_COSINE, KEY_COLUMNS, MAX_LENGTH, MIN_LENGTH
from .selection import smallest_squares, uses_numpy
from .shortlist import TILE, Shortlist, format_for
from .threads import workers_sharing_threads

# Distances held at a time: by a thread that sorts small groups, at most by any thread of a CPU,
# and by an accelerator.
_THREAD_BLOCK, _CPU_BLOCK, _DEVICE_BLOCK = 2**19, 2**22, 2**26
_MIN_ROWS = 256  # a product with fewer rows is bound by reading the references
_WIDE_ROWS = 1024  # with large groups, more rows still gain a tenth
_FEW_ROWS = 64  # so few are searched without a plan of blocks
_PROBES = 16  # queries on which a shortlist is tried first
_MAX_COSINE = 1 - 2**-24  # keeps theta / sin theta from 0 / 0

_shortlists: WeakKeyDictionary[Bank, list[Shortlist]] = WeakKeyDictionary()


def score(queries: Tensor, bank: Bank, density: Density) -> Tensor:
    """[N, G] scores."""
    if _is_small(queries, bank):
        with true_float32():
            return density.score(*_search(queries.float(), bank, density.max_k))
    scores = bank.sq_norms.new_empty(len(queries), len(bank))

    def keep(rows: slice, groups: slice, distances: Tensor, indices: Tensor) -> None:
        scores[rows, groups] = density[groups].score(distances, indices)

    _search_blocks(queries, bank, density.max_k, keep)
    return scores


def neighbors(queries: Tensor, bank: Bank, k: int) -> tuple[Tensor, Tensor]:
    """Distances and indices [N, G, k], nearest first. Entries past a group's size mean nothing."""
    if _is_small(queries, bank):
        with true_float32():
            return _search(queries.float(), bank, k)
    distances = bank.sq_norms.new_empty(len(queries), len(bank), k)
    indices = torch.empty_like(distances, dtype=torch.int64)

    def keep(rows: slice, groups: slice, *found: Tensor) -> None:
        distances[rows, groups], indices[rows, groups] = found

    _search_blocks(queries, bank, k, keep)
    return distances, indices


def _is_small(queries: Tensor, bank: Bank) -> bool:
    count = queries.shape[0]
    return 0 < count <= _FEW_ROWS and count * bank.sq_norms.numel() <= _THREAD_BLOCK


def _search_blocks(
    queries: Tensor, bank: Bank, k: int, keep: Callable[[slice, slice, Tensor, Tensor], None]
) -> None:
    """Call `keep(rows, groups, distances, indices)` on blocks that cover the queries and bank."""

    def run(block: tuple[slice, slice]) -> None:
        rows, groups = block
        with torch.inference_mode():  # the mode is per thread, and the output may need it
            some = queries[rows].float()
            if shortlist := shortlists.get(groups.start):
                keep(rows, groups, *_search_shortlist(some, bank[groups], k, shortlist))
            else:
                keep(rows, groups, *_search(some, bank[groups], k))

    threads = torch.get_num_threads()
    with true_float32():
        shortlists = _paying_shortlists(queries, bank, k)
        blocks = _blocks(queries.shape[0], bank, threads, shortlisted=bool(shortlists))
        if 1 < threads <= len(blocks) and uses_numpy(queries.device):
            # A block per core keeps every core busy during the sort, and the block in its cache.
            with workers_sharing_threads(threads) as workers:
                list(workers.map(run, blocks))
        else:
            for block in blocks:
                run(block)


def _search(queries: Tensor, bank: Bank, k: int) -> tuple[Tensor, Tensor]:
    """The identity above on one block. `angles` is theta; `stretch` is s over a query's length."""
    count, (groups, width, dim) = queries.shape[0], bank.points.shape
    queries, lengths, any_broken = _with_lengths(queries)
    literal = []  # rows, group and tangents of the queries that are nearly opposite a mean
    if bank.metric == "chord":
        angles, stretch = torch.ones_like(lengths), lengths.reciprocal()
    else:
        cosines = linear(queries, bank.means).div_(lengths).clamp_(-1, _MAX_COSINE)  # [N, G]
        angles = cosines.acos()
        stretch = angles / angles.sin().mul_(lengths)
        if not cosines.min().item() >= FAR_COSINE:  # s magnifies rounding, so these are mapped
            far = cosines < FAR_COSINE
            for group in far.any(0).nonzero().flatten().tolist():
                rows = far[:, group]
                tangents, angles[rows, group] = log_map(unit_rows(queries[rows]), bank.means[group])
                stretch[rows, group] = 1
                literal.append((rows, group, tangents))
    offsets, stretch = angles.mul_(angles).unsqueeze_(2), stretch.unsqueeze_(2)

    def search_tile(points: Tensor, sq_norms: Tensor) -> tuple[Tensor, Tensor]:
        dots = float32_products(queries, points.reshape(-1, dim)).view(count, groups, -1)
        for rows, group, tangents in literal:
            dots[rows, group] = linear(tangents, points[group])
        # |v|^2 - 2 s <q, v>. theta^2 is the same along a row, so it cannot change the ranking.
        partial = torch.addcmul(sq_norms, dots, stretch, value=-2, out=dots)
        return smallest_squares(partial, offsets, min(k, points.shape[1]))

    tile = 64 * max(_CPU_BLOCK // (64 * count), k)
    if width <= tile or not queries.is_cpu:
        squares, indices = search_tile(bank.points, bank.sq_norms)
    else:
        parts = list(spans(width, tile))
        found = [search_tile(bank.points[:, part], bank.sq_norms[:, part]) for part in parts]
        squares, order = torch.cat([squares for squares, _ in found], 2).topk(k, largest=False)
        shifted = [indices + part.start for part, (_, indices) in zip(parts, found, strict=True)]
        indices = torch.cat(shifted, 2).gather(2, order)
    if any_broken:
        squares += 0 * lengths[..., None]  # such a row's length is NaN
    return squares.sqrt_(), indices


def _with_lengths(queries: Tensor) -> tuple[Tensor, Tensor, bool]:
    """Queries of a harmless scale, their lengths [N, 1], and whether any might have no direction.

    Cheaper than normalising them all.
    """
    lengths = torch.linalg.vector_norm(queries, dim=1, keepdim=True)
    shortest, longest = lengths.aminmax()
    if shortest.item() >= MIN_LENGTH and longest.item() <= MAX_LENGTH:
        return queries, lengths, False
    queries = queries.where((lengths >= MIN_LENGTH) & (lengths <= MAX_LENGTH), unit_rows(queries))
    return queries, torch.linalg.vector_norm(queries, dim=1, keepdim=True), True


def _paying_shortlists(queries: Tensor, bank: Bank, k: int) -> dict[int, Shortlist]:
    """By their groups' places in the bank."""
    coarse = format_for(queries.shape[0], bank.points, k)
    if coarse is None:
        return {}
    if bank not in _shortlists:
        groups = zip(bank.points, bank.sq_norms, bank.sizes.tolist(), strict=True)
        _shortlists[bank] = [Shortlist(v[:size], sq[:size], coarse) for v, sq, size in groups]
    probes = queries[:: max(len(queries) // _PROBES, 1)].float()
    return {
        group: shortlist
        for group, shortlist in enumerate(_shortlists[bank])
        if shortlist.pays(*_mapped(probes, bank[group : group + 1]), k)
    }


def _search_shortlist(
    queries: Tensor, group: Bank, k: int, shortlist: Shortlist
) -> tuple[Tensor, Tensor]:
    """`_search` of one group, which is left only the queries that the shortlist does not settle."""
    squares, indices, settled = shortlist.search(*_mapped(queries, group), k)
    distances, indices = squares.sqrt_()[:, None], indices[:, None]
    if not settled.all():
        distances[~settled], indices[~settled] = _search(queries[~settled], group, k)
    return distances, indices


def _mapped(queries: Tensor, group: Bank) -> tuple[Tensor, Tensor]:
    """Queries [N, d] in the space of one group's points, and their squared lengths [N, 1]."""
    units = unit_rows(queries)
    if group.metric == "chord":
        return units, 1 + 0 * units[:, :1]  # NaN for a broken row
    tangents, angles = log_map(units, group.means)
    return tangents, angles.square_()[:, None]


def _blocks(count: int, bank: Bank, threads: int, shortlisted: bool) -> list[tuple[slice, slice]]:
    """Rows and groups of a block's size: many rows, then as many groups as fit."""
    groups, width, dim = bank.points.shape
    size = _CPU_BLOCK if bank.points.is_cpu else _DEVICE_BLOCK
    rows = max(size // max(width, dim), _MIN_ROWS)
    if uses_numpy(bank.points.device):
        size = _THREAD_BLOCK
        rows = size // max(width, dim) if width <= KEY_COLUMNS else _WIDE_ROWS
        rows = max(min(rows, _CPU_BLOCK // min(width, TILE)) if shortlisted else rows, _MIN_ROWS)
        if count >= threads * max(_MIN_ROWS, size / (groups * width)):  # equal shares for threads
            rows = ceil(count / (threads * ceil(count / (threads * rows))))
    step = 1 if shortlisted else size // (max(min(rows, count), 1) * width)
    return list(product(spans(count, rows), spans(groups, step)))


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
