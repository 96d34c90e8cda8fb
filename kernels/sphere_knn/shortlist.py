"""A quicker search of one large group on a CPU, with the results of float32.

A product of coarsely rounded rows gives a lower bound on every squared distance. Only references
whose bound lies below the k-th float32 distance found so far can be neighbours, so only these few
are measured in float32.

The bound: let rounding move the centred rows x and v by dx and dv, and let X = |x| + dx and
V = |v| + dv. The product p then misses <x, v> by at most dx V + X dv + r X V, where r covers the
rounding of its sums and its output. Since 2 b c <= b^2 / a + a c^2 for every a > 0,

    |x - v|^2 >= floor(x) + floor(v) - 2 p,    floor(x) = |x|^2 - dx^2 / a - (a + r) X^2

which needs one number for each row. It is tightest if a is the usual dx / X.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import pad

from .products import Rounded, coarse_format
from .selection import smallest_squares, uses_numpy

TILE = 2**14  # references in one product
_ALIGNMENT = 64  # of a tile's size; an odd one takes oneDNN a third longer
_PIECE = 1024  # references rounded at a time, which stay in the cache
_MIN_QUERIES, _MAX_K = 256, 64
_MIN_DIM, _MAX_DIM = 256, 2**15  # the product must be most of the time; its sums must fit int32
_CROWDED = 1 / 32  # a shortlist of more than this share of a tile costs more than it saves


def format_for(count: int, points: Tensor, k: int) -> type[Rounded] | None:
    """The format in which `count` queries should shortlist groups `points` [G, n, d], if any."""
    _, width, dim = points.shape
    fits = count >= _MIN_QUERIES and k <= _MAX_K and _MIN_DIM <= dim <= _MAX_DIM
    if not (fits and uses_numpy(points.device)):
        return None
    coarse = coarse_format()
    return coarse if coarse and width >= coarse.min_width + k * coarse.width_per_neighbor else None


class _Rows(NamedTuple):
    numbers: Tensor  # [n, d] in the coarse format,
    scales: Tensor  # [n, 1] to be multiplied by these
    floors: Tensor  # [n, 1]


class Shortlist:
    """One group's `points` [n, d] with their `sq_norms` [n], and a rounded copy of them."""

    def __init__(self, points: Tensor, sq_norms: Tensor, coarse: type[Rounded]) -> None:
        self._points, self._sq_norms, self._coarse = points, sq_norms, coarse
        self._centre = points.mean(0)
        # Tile t holds rows t, t + step, ..., so that each is a fair sample of a sorted group.
        step = -(-len(points) // TILE)
        self._tiles = [self._round_tile(points[first::step]) for first in range(step)]

    def pays(self, queries: Tensor, offsets: Tensor, k: int) -> bool:
        """Whether most of a few queries are settled. Among many near copies, they are not."""
        *_, settled = self.search(queries, offsets, k, tiles=1)
        return 4 * int(settled.sum()) >= 3 * len(queries)

    def search(
        self, queries: Tensor, offsets: Tensor, k: int, tiles: int | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Squared distances and indices [N, k], and which queries [N] they are right for.

        The `queries` [N, d] are mapped as the points are, with squared lengths `offsets` [N, 1].
        """
        settled = offsets[:, 0].isfinite()
        if not settled.all():
            queries, offsets = queries.nan_to_num(0.0), offsets.nan_to_num(0.0)
        rounded = self._round(queries, are_queries=True)
        step = len(self._tiles)
        for first, (points, floors) in enumerate(self._tiles[:tiles]):
            bounds = points.products(rounded.numbers).float()
            # Lower bounds, but for the query's floor
            torch.addcmul(floors, bounds, rounded.scales, value=-2, out=bounds)
            if first == 0:  # any k references will do to start with, and the likeliest do best
                _, columns = smallest_squares(bounds, rounded.floors, k)
                bounds.scatter_(1, columns, torch.inf)
                rows = torch.arange(len(queries), device="cpu").repeat_interleave(k)
                indices = columns * step
                best = self._measure(queries, rows, indices.flatten()).view(-1, k)
            limits = best.amax(1)
            ceilings = limits[:, None] + offsets - rounded.floors
            rows, columns, settled = _at_most(bounds, ceilings, settled)
            found = first + columns * step
            partial = self._measure(queries, rows, found)
            (nearer,) = (partial < limits[rows]).nonzero(as_tuple=True)
            best, indices = _merge(best, indices, rows[nearer], partial[nearer], found[nearer])
        squares, order = smallest_squares(best, offsets, k)
        return squares, indices.gather(1, order), settled

    def _round(self, rows: Tensor, are_queries: bool) -> _Rows:
        centred = rows - self._centre
        numbers, scales = self._coarse.round(centred, are_queries)
        lengths = vector_norm(centred, dim=1, keepdim=True)
        centred.addcmul_(numbers.float(), scales, value=-1)
        moved = vector_norm(centred, dim=1, keepdim=True)
        # Three float32 sums of d terms (the product and two lengths), and a few single operations.
        r = self._coarse.output_error + (3 * rows.shape[1] + 32) * 2**-23
        a = self._coarse.typical_error
        slack = moved.square() / a + (a + r) * (lengths + moved).square()
        return _Rows(numbers, scales, lengths.square() - slack)

    def _round_tile(self, points: Tensor) -> tuple[Rounded, Tensor]:
        pieces = [self._round(piece, are_queries=False) for piece in points.split(_PIECE)]
        numbers, scales, floors = map(torch.cat, zip(*pieces, strict=True))
        room = (0, 0, 0, -len(points) % _ALIGNMENT)
        rounded = self._coarse(pad(numbers, room), pad(scales, room, value=1))
        return rounded, pad(floors, room, value=torch.inf).flatten()

    def _measure(self, queries: Tensor, rows: Tensor, indices: Tensor) -> Tensor:
        """|v|^2 - 2 <q, v> in float32, for each pair of a query's row and a reference's index."""
        if len(rows) == 0:
            return queries.new_empty(0)
        # Despite its name, this is just the pairs' dot products, without a gathered copy of a row.
        dot_pairs = torch.ops.aten._embedding_bag_per_sample_weights_backward
        dots = dot_pairs(queries, self._points, indices, rows[:0], rows, 0)
        return self._sq_norms[indices].add_(dots, alpha=-2)


def _at_most(bounds: Tensor, ceilings: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rows and columns of `bounds` [N, n] <= `ceilings` [N, 1], and which rows [N] are listed.

    These are the `wanted` ones that are not crowded.
    """
    import numpy  # it compares and counts in a quarter of torch's time

    width, below = bounds.shape[1], bounds.numpy() <= ceilings.numpy()
    counts = numpy.fromiter(map(numpy.count_nonzero, below), "int64")
    listed = wanted.numpy() & (counts <= _CROWDED * width)
    below[~listed] = False
    rows, columns = numpy.divmod(numpy.flatnonzero(below), width)
    return torch.from_numpy(rows), torch.from_numpy(columns), torch.from_numpy(listed)


def _merge(
    best: Tensor, indices: Tensor, rows: Tensor, values: Tensor, found: Tensor
) -> tuple[Tensor, Tensor]:
    """The k smallest of `best` [N, k] and the further `values` of sorted `rows`, with indices."""
    count, k = best.shape
    counts = rows.bincount(minlength=count)
    places = k + torch.arange(len(rows), device="cpu") - (counts.cumsum(0) - counts)[rows]
    room = (0, int(counts.max()))
    best = pad(best, room, value=torch.inf).index_put_((rows, places), values)
    indices = pad(indices, room).index_put_((rows, places), found)
    best, order = best.topk(k, largest=False, sorted=False)
    return best, indices.gather(1, order)
