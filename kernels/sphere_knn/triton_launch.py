"""Tile sizes, operand layout and grids for the Triton kernels."""

from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
import triton
from torch import Tensor
from torch.nn.functional import pad

from .bank import Bank
from .estimators import Density
from .rules import KEY_COLUMNS, Mode
from .triton_kernels import prepare_kernel, score_kernel, search_kernel

Kind = Literal["prepare", "score64", "score128", "search16", "search64"]

_QUERY_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_DIM_MULTIPLE = 64  # every tile depth divides it, so no load needs a mask
_BUSY_PROGRAMS = 512  # a few waves on a large GPU
_TERMS = {"accurate": 3, "fast": 1}


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    slots: int = 0  # neighbours that a search kernel can keep
    max_registers: int | None = None


# Chosen by register, byte and instruction counts; not yet timed on a GPU.
TILES: dict[Kind, Tiles] = {
    # Too few rows for Blackwell's tensor cores, onto which Triton 3.6 would move the cosines of
    # 16-bit queries, in TF32. With no register limit, ptxas aims lower and spills.
    "prepare": Tiles(32, 16, 32, 2, 3, max_registers=128),
    "score64": Tiles(128, 64, 64, 8, 3),
    "score128": Tiles(128, 128, 64, 8, 3),
    "search16": Tiles(128, 64, 64, 8, 3, slots=16),
    "search64": Tiles(128, 64, 64, 8, 3, slots=64),
}
# By compute capability. At 128 registers two programs share an SM, so one can select while the
# other multiplies. Both entries spill on other cards.
TILES_BY_CARD: dict[tuple[int, Kind], Tiles] = {
    (90, "score128"): Tiles(128, 128, 64, 8, 3, max_registers=128),
    (90, "search16"): Tiles(128, 128, 64, 8, 3, slots=16),
}


class Variant(NamedTuple):
    """Everything that selects one compiled binary."""

    kind: Kind
    tiles: Tiles
    dtype: torch.dtype = torch.float16  # of the queries that it reads

    @property
    def kernel(self) -> Any:
        if self.kind == "prepare":
            return prepare_kernel
        return search_kernel if self.tiles.slots else score_kernel

    @property
    def constants(self) -> dict[str, int]:
        tiles = self.tiles
        sizes = {"ROWS": tiles.rows, "COLUMNS": tiles.columns, "DEPTH": tiles.depth}
        return (sizes | {"SLOTS": tiles.slots}) if tiles.slots else sizes

    @property
    def options(self) -> dict[str, int | None]:
        tiles = self.tiles
        return {
            "num_warps": tiles.warps,
            "num_stages": tiles.stages,
            "maxnreg": tiles.max_registers,
        }

    def launch(self, programs: int, *arguments: Any) -> Any:
        with torch.cuda.device_of(arguments[0]):
            return self.kernel[(programs,)](*arguments, **self.constants, **self.options)


class Plan(NamedTuple):
    """The two launches that answer a call."""

    prepare: Variant
    main: Variant
    mode: Mode


class _Operands(NamedTuple):
    """A bank padded to whole tiles."""

    means: Tensor  # [G, dim]
    references: Tensor  # [G, n, 2 * dim] float16: low part, then high part
    sq_norms: Tensor  # [G, n]
    order: Tensor  # [n] the bank's column that each one here came from


_operands: WeakKeyDictionary[Bank, dict[int, _Operands]] = WeakKeyDictionary()


def shipped_variants(capability: int) -> list[Variant]:
    """Every binary that a card of this compute capability (90 for sm_90) can be asked to run."""
    prepare = [_variant("prepare", capability, dtype) for dtype in _QUERY_DTYPES]
    return prepare + [_variant(kind, capability) for kind in TILES if kind != "prepare"]


def capability_of(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    return 10 * major + minor


def plan_score(queries: Tensor, width: int, k: int, mode: Mode) -> Plan | None:
    """The fused kernel if a whole group fits in a tile, else a search."""
    if width > KEY_COLUMNS:
        return plan_search(queries, k, mode)
    return _plan("score64" if width <= 64 else "score128", queries, mode)


def plan_search(queries: Tensor, k: int, mode: Mode) -> Plan | None:
    """None where k is more than any kernel can keep."""
    return None if k > 64 else _plan("search16" if k <= 16 else "search64", queries, mode)


def _plan(kind: Kind, queries: Tensor, mode: Mode) -> Plan:
    capability = capability_of(queries.device)
    dtype = queries.dtype if queries.dtype in _QUERY_DTYPES else torch.float32
    return Plan(_variant("prepare", capability, dtype), _variant(kind, capability), mode)


def _variant(kind: Kind, capability: int, dtype: torch.dtype = torch.float16) -> Variant:
    return Variant(kind, TILES_BY_CARD.get((capability, kind), TILES[kind]), dtype)


def fused_score(plan: Plan, queries: Tensor, bank: Bank, density: Density) -> Tensor:
    """[N, G] scores, with NaN where the kernel declines a query."""
    operands = _operands_of(bank, plan.main.tiles.columns)
    scores = bank.sq_norms.new_empty(len(queries), len(bank))
    plan.main.launch(
        triton.cdiv(len(queries), plan.main.tiles.rows) * len(bank),
        *_shared_arguments(plan, queries, bank, operands),
        density.k,
        density.kdist,
        density.weight,
        bank.width,
        int(density.estimator == "lof"),
        scores,
    )
    return scores


def search(plan: Plan, queries: Tensor, bank: Bank, k: int) -> tuple[Tensor, Tensor]:
    """Distances and indices [N, G, k], nearest first; NaN where the kernel declines a query."""
    operands = _operands_of(bank, plan.main.tiles.columns)
    tiles = len(operands.order) // plan.main.tiles.columns
    programs = triton.cdiv(len(queries), plan.main.tiles.rows) * len(bank)
    parts = min(tiles, triton.cdiv(_BUSY_PROGRAMS, programs))  # few queries: share out the tiles
    squares = bank.sq_norms.new_empty(len(queries), len(bank), parts * k)
    columns = torch.empty_like(squares, dtype=torch.int32)
    shared = _shared_arguments(plan, queries, bank, operands)
    plan.main.launch(programs * parts, *shared, tiles, parts, k, squares, columns)
    squares, places = squares.topk(k, largest=False)
    return squares.sqrt_(), operands.order[columns.gather(2, places)]


def _shared_arguments(plan: Plan, queries: Tensor, bank: Bank, operands: _Operands) -> tuple:
    """Run `prepare_kernel`, and return the arguments that both other kernels start with."""
    queries = _pad_dim(queries.to(plan.prepare.dtype)).contiguous()
    if queries.data_ptr() % 16:  # Triton would build another binary for it
        queries = queries.clone()
    count, dim = queries.shape
    halves = queries.new_empty(count, 2 * dim, dtype=torch.float16)
    lengths, cosines = bank.means.new_empty(count), bank.means.new_empty(count, len(bank))
    prepared = (halves, lengths, cosines)
    sizes = (count, len(bank), dim, _TERMS[plan.mode])
    tiles = plan.prepare.tiles
    programs = triton.cdiv(count, tiles.rows) * triton.cdiv(len(bank), tiles.columns)
    plan.prepare.launch(programs, queries, operands.means, *prepared, *sizes)
    tangent = int(bank.metric == "tangent")
    return (*prepared, operands.references, operands.sq_norms, *sizes, tangent)


def _operands_of(bank: Bank, columns: int) -> _Operands:
    by_columns = _operands.setdefault(bank, {})
    if columns not in by_columns:
        by_columns[columns] = _split_bank(bank, columns)
    return by_columns[columns]


def _split_bank(bank: Bank, columns: int) -> _Operands:
    """Each reference as high + low: its float16 rounding, and what that rounding lost."""
    order = torch.arange(bank.width, device="cpu")
    if bank.width > KEY_COLUMNS:
        # Sorted references could make every tile replace what the last one found.
        order = torch.randperm(bank.width, generator=torch.Generator().manual_seed(0), device="cpu")
    order = pad(order, (0, -bank.width % columns)).to(bank.points.device)
    points = _pad_dim(bank.points.index_select(1, order))
    sq_norms = bank.sq_norms.index_select(1, order)
    sq_norms[:, bank.width :] = torch.inf
    high = points.half()
    low = points.sub_(high).half()
    return _Operands(_pad_dim(bank.means), torch.cat([low, high], 2), sq_norms, order)


def _pad_dim(rows: Tensor) -> Tensor:
    extra = -rows.shape[-1] % _DIM_MULTIPLE
    return pad(rows, (0, extra)) if extra else rows
