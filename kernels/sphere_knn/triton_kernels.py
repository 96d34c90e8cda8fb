"""The Triton kernels; `torch_backend` derives the identity that they evaluate.

`prepare_kernel` reads the queries once. `score_kernel` or `search_kernel` then fuses the log map,
the distances and the selection into one float16 matrix product.

They cover ordinary queries only. Where a query is broken, badly scaled or close to a mean's
antipode they write NaN, and the host redoes that row with the torch backend. Sizes and switches
stay run-time values, so that one checked binary serves every call. Tiles that overhang the last
query or group read it again and store nothing.
"""

import math

import triton
import triton.language as tl

from . import rules

_INF, _NAN, _PI = tl.constexpr(math.inf), tl.constexpr(0x7FC00000), tl.constexpr(math.pi)
_MIN_KDIST, _FAR_COSINE = tl.constexpr(rules.MIN_KDIST), tl.constexpr(rules.FAR_COSINE)
_MIN_LENGTH, _MAX_LENGTH = tl.constexpr(rules.MIN_LENGTH), tl.constexpr(rules.MAX_LENGTH)
_KEY_LOW, _KEY_HIGH = tl.constexpr(rules.KEY_LOW), tl.constexpr(rules.KEY_HIGH)
_KEY_SCALE, _KEY_BITS = tl.constexpr(rules.KEY_SCALE), tl.constexpr(rules.KEY_BITS)
_KEY_PREFIX = tl.constexpr(rules.KEY_PREFIX)


@triton.jit(do_not_specialize=["count", "groups", "terms"])
def prepare_kernel(
    queries: tl.tensor,  # [count, dim]; dim is a multiple of DEPTH
    means: tl.tensor,  # [groups, dim]
    halves: tl.tensor,  # [count, 2 * dim], written: float16 low part, then high part
    lengths: tl.tensor,  # [count], written
    cosines: tl.tensor,  # [count, groups], written
    count: int,
    groups: int,
    dim: int,
    terms: int,  # of the split product: 3, or 1 for the high parts alone
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Take ROWS queries' cosines to COLUMNS means in true float32, and split them into halves."""
    tiles = tl.cdiv(groups, COLUMNS)
    tile = tl.program_id(0) % tiles
    rows = (tl.program_id(0) // tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tile.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    depth = tl.arange(0, DEPTH)
    query_tile = queries + tl.minimum(rows, count - 1) * dim + depth[None, :]
    mean_tile = means + tl.minimum(columns, groups - 1) * dim + depth[:, None]
    low_tile = halves + rows * 2 * dim + depth[None, :]
    # Triton 3.9's interpreter refuses a mask that is joined with a scalar condition.
    owned = rows < tl.where(tile == 0, count, 0)
    owns_low = owned & (rows < tl.where(terms > 1, count, 0))

    along = tl.zeros([ROWS, COLUMNS], tl.float32)
    squares = tl.zeros([ROWS, DEPTH], tl.float32)
    for start in range(0, dim, DEPTH):
        query = tl.load(query_tile + start).to(tl.float32)
        along = tl.dot(query, tl.load(mean_tile + start), along, input_precision="ieee")
        squares += query * query
        high = query.to(tl.float16)
        low = (query - high.to(tl.float32)).to(tl.float16)
        tl.store(low_tile + start, low, mask=owns_low)
        tl.store(low_tile + dim + start, high, mask=owned)

    length = tl.sqrt(tl.sum(squares, 1))[:, None]
    tl.store(lengths + rows, length, mask=owned)
    wanted = (rows < count) & (columns < groups)
    tl.store(cosines + rows * groups + columns, along / length, mask=wanted)


@triton.jit(do_not_specialize=["count", "groups", "terms", "tangent", "width", "reach"])
def score_kernel(
    halves: tl.tensor,  # these three as `prepare_kernel` wrote them
    lengths: tl.tensor,
    cosines: tl.tensor,
    references: tl.tensor,  # [groups, COLUMNS, 2 * dim], split like the queries
    sq_norms: tl.tensor,  # [groups, COLUMNS]
    count: int,
    groups: int,
    dim: int,
    terms: int,
    tangent: int,
    ks: tl.tensor,  # [groups]
    kdists: tl.tensor,  # [groups, width]
    weights: tl.tensor,  # [groups, width]; ones for the k-NN distance
    width: int,
    reach: int,  # LOF: the mean reachability distance stands in for the k-distance
    scores: tl.tensor,  # [count, groups], written
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Score ROWS queries against one whole group, without the distances leaving registers."""
    # The group varies fastest, so programs that run together find their queries in L2.
    group = (tl.program_id(0) % groups).to(tl.int64)
    rows = (tl.program_id(0) // groups).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    read = tl.minimum(rows, count - 1)
    columns = tl.arange(0, COLUMNS)

    dots = _products(halves, references, read, group * COLUMNS, dim, terms, COLUMNS, DEPTH)
    offset, factor, ordinary = _log_map(lengths + read, cosines + read * groups + group, tangent)
    squares = _squares(dots, offset, factor, sq_norms + group * COLUMNS + columns)
    scaled = tl.minimum(squares * _KEY_SCALE + _KEY_LOW, _KEY_HIGH)
    keys = (scaled.to(tl.uint32, bitcast=True) << _KEY_BITS) | columns.to(tl.uint32)[None, :]

    # Keys are unique, and those already passed wrap around to the top: a round finds the next one.
    k = tl.load(ks + group).to(tl.int32)
    passed = tl.zeros([ROWS], tl.uint32)
    weight_sum, reach_sum = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    for _ in range(k):
        key = passed + tl.min(keys - passed[:, None], 1)
        column = tl.minimum((key % COLUMNS).to(tl.int32), width - 1)  # NaN rows find anything
        neighbor = group * width + column
        weight_sum += tl.load(weights + neighbor)
        reach_sum += tl.maximum(_key_distance(key), tl.load(kdists + neighbor))
        passed = key + 1

    kdist = tl.maximum(_key_distance(passed - 1), _MIN_KDIST)
    score = weight_sum / k * tl.where(reach != 0, reach_sum / k, kdist)
    tl.store(scores + rows * groups + group, _or_nan(score, ordinary), mask=rows < count)


@triton.jit(do_not_specialize=["count", "groups", "terms", "tangent", "tiles", "parts", "k"])
def search_kernel(
    halves: tl.tensor,
    lengths: tl.tensor,
    cosines: tl.tensor,
    references: tl.tensor,  # [groups, tiles * COLUMNS, 2 * dim]
    sq_norms: tl.tensor,  # [groups, tiles * COLUMNS]
    count: int,
    groups: int,
    dim: int,
    terms: int,
    tangent: int,
    tiles: int,
    parts: int,
    k: int,
    found_squares: tl.tensor,  # [count, groups, parts, k], written in no order
    found_indices: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Stream every `parts`-th tile of one group past ROWS queries, keeping their k nearest."""
    part = tl.program_id(0) % parts
    group = (tl.program_id(0) // parts % groups).to(tl.int64)
    rows = (tl.program_id(0) // parts // groups).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    read = tl.minimum(rows, count - 1)
    columns, slots = tl.arange(0, COLUMNS), tl.arange(0, SLOTS)[None, :]
    offset, factor, ordinary = _log_map(lengths + read, cosines + read * groups + group, tangent)

    # Slots past k hold -1, so they are never the worst and never replaced.
    kept = tl.where(slots < k, tl.full([ROWS, SLOTS], _INF, tl.float32), -1.0)
    kept_indices = tl.zeros([ROWS, SLOTS], tl.int32)
    for tile in range(part, tiles, parts):
        first = (group * tiles + tile) * COLUMNS
        dots = _products(halves, references, read, first, dim, terms, COLUMNS, DEPTH)
        squares = _squares(dots, offset, factor, sq_norms + first + columns)
        best, worst = tl.min(squares, 1), tl.max(kept, 1)
        # Each round, every row swaps its worst kept neighbour for the tile's best, if nearer.
        while tl.max((ordinary & (best < worst)).to(tl.int32), 0) > 0:
            column = tl.min(tl.where(squares == best[:, None], columns[None, :], COLUMNS), 1)
            slot = tl.min(tl.where(kept == worst[:, None], slots, SLOTS), 1)
            swap = slots == tl.where(best < worst, slot, SLOTS)[:, None]
            kept = tl.where(swap, best[:, None], kept)
            kept_indices = tl.where(swap, (tile * COLUMNS + column)[:, None], kept_indices)
            squares = tl.where(columns[None, :] == column[:, None], _INF, squares)
            best, worst = tl.min(squares, 1), tl.max(kept, 1)

    places = (((rows * groups + group) * parts + part) * k)[:, None] + slots
    wanted = (rows < count)[:, None] & (slots < k)
    tl.store(found_squares + places, _or_nan(kept, ordinary[:, None]), mask=wanted)
    tl.store(found_indices + places, kept_indices, mask=wanted)


@triton.jit
def _products(
    halves: tl.tensor,
    references: tl.tensor,
    rows: tl.tensor,  # [ROWS] int64
    first: tl.tensor,  # int64: the tile's first reference
    dim: int,
    terms: int,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[ROWS, COLUMNS] dot products: the last `terms` of low.high + high.low + high.high.

    All terms run through one dot in one loop. Chained dots are reported to go wrong on Blackwell,
    and ptxas can drop the dot on sm_90 from a loop whose length it knows.
    """
    depth = tl.arange(0, DEPTH)
    query_tile = halves + rows[:, None] * 2 * dim + depth[None, :]
    reference_tile = tl.arange(0, COLUMNS)[None, :] * 2 * dim + depth[:, None]
    dots = tl.zeros([rows.shape[0], COLUMNS], tl.float32)
    # Rows are stored as [low, high]. By thirds of the loop, a query reads low, high, high and a
    # reference high, low, high.
    for step in range((3 - terms) * dim, 3 * dim, DEPTH):
        query = tl.load(query_tile + tl.where(step < 2 * dim, step, step - dim))
        start = first * 2 * dim + tl.where(step < dim, step + dim, step - dim)
        dots = tl.dot(query, tl.load(references + start + reference_tile), dots)
    return dots


@triton.jit
def _log_map(
    lengths: tl.tensor, cosines: tl.tensor, tangent: int
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Per query: theta^2, the factor on its dot products, and whether the two can be trusted."""
    length, cosine = tl.load(lengths), tl.load(cosines)
    ordinary = (length >= _MIN_LENGTH) & (length <= _MAX_LENGTH) & (cosine >= _FAR_COSINE)
    angle, stretch = _angle_and_stretch(cosine)
    offset = tl.where(tangent != 0, angle * angle, 1.0)
    return offset, tl.where(tangent != 0, stretch, 1.0) * -2.0 / length, ordinary


@triton.jit
def _squares(
    dots: tl.tensor, offset: tl.tensor, factor: tl.tensor, sq_norms: tl.tensor
) -> tl.tensor:
    # The sign is in the factor: `x - 2 * s * dots` is the other half of losing the dot on sm_90.
    return tl.maximum(offset[:, None] + tl.load(sq_norms)[None, :] + factor[:, None] * dots, 0.0)


@triton.jit
def _angle_and_stretch(cosine: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """theta and theta / sin(theta), with no 0 / 0 at theta = 0."""
    a = tl.minimum(tl.abs(cosine), 1.0)
    ratio = -0.0012624911 * a + 0.0066700901  # a degree-7 fit of acos(a) / sqrt(1 - a)
    ratio = ratio * a - 0.0170881256
    ratio = ratio * a + 0.0308918810
    ratio = ratio * a - 0.0501743046
    ratio = ratio * a + 0.0889789874
    ratio = ratio * a - 0.2145988016
    ratio = ratio * a + 1.5707963050
    root = tl.sqrt(1.0 - a)
    angle = tl.where(cosine < 0, -ratio * root + _PI, ratio * root)
    return angle, tl.where(cosine < 0, angle / root, ratio) / tl.sqrt(1.0 + a)


@triton.jit
def _key_distance(keys: tl.tensor) -> tl.tensor:
    scaled = ((keys >> _KEY_BITS) | _KEY_PREFIX).to(tl.float32, bitcast=True)
    return tl.sqrt((scaled - _KEY_LOW) / _KEY_SCALE)


@triton.jit
def _or_nan(values: tl.tensor, ordinary: tl.tensor) -> tl.tensor:
    # NaN is given by its bits: Triton checks that a global still equals itself at every launch.
    return tl.where(ordinary, values.to(tl.int32, bitcast=True), _NAN).to(tl.float32, bitcast=True)
