"""The index's two searches as custom operators, which `torch.compile` keeps whole in its graph.

An operator names its index by `id`. Fitting on first use and the choice of backend then stay
out of the trace, where a compiler would break on them or fold the float16 split away.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

if TYPE_CHECKING:
    from .index import DensityIndex

INDEXES: WeakValueDictionary[int, "DensityIndex"] = WeakValueDictionary()

# Not `torch.library.custom_op`, whose first call spends seconds importing torch._dynamo.
_library = torch.library.Library("sphere_knn", "DEF")
_TAGS = (torch.Tag.cudagraph_unsafe,)  # the host reads back which rows need the literal log map
_library.define(
    "score(Tensor queries, int index, int groups, str estimator, str backend, str mode) -> Tensor",
    tags=_TAGS,
)
_library.define(
    "neighbors(Tensor queries, int index, int groups, int k, str backend, str mode)"
    " -> (Tensor, Tensor)",
    tags=_TAGS,
)


def score(queries: Tensor, index: "DensityIndex", *options: str) -> Tensor:
    search = torch.ops.sphere_knn.score if _is_traced() else _score
    return search(queries.detach(), id(index), len(index.sizes), *options)


def neighbors(queries: Tensor, index: "DensityIndex", *options: str) -> tuple[Tensor, Tensor]:
    search = torch.ops.sphere_knn.neighbors if _is_traced() else _neighbors
    return search(queries.detach(), id(index), len(index.sizes), index.k, *options)


def _is_traced() -> bool:
    """Other calls go around the operators, whose dispatch takes a fifth of one query's time."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _score(queries: Tensor, index: int, groups: int, *options: Any) -> Tensor:
    with _no_autocast(queries.device.type):
        return INDEXES[index]._score(queries, *options)


def _neighbors(
    queries: Tensor, index: int, groups: int, k: int, *options: Any
) -> tuple[Tensor, Tensor]:
    with _no_autocast(queries.device.type):
        return INDEXES[index]._neighbors(queries, *options)


def _no_autocast(device: str) -> AbstractContextManager:
    is_on = torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else nullcontext()


def _empty_scores(queries: Tensor, index: int, groups: int, *options: str) -> Tensor:
    return queries.new_empty(queries.shape[0], groups, dtype=torch.float32)


def _empty_neighbors(
    queries: Tensor, index: int, groups: int, k: int, *options: str
) -> tuple[Tensor, Tensor]:
    distances = queries.new_empty(queries.shape[0], groups, k, dtype=torch.float32)
    return distances, torch.empty_like(distances, dtype=torch.int64)


_library.impl("score", _score, "CompositeExplicitAutograd")
_library.impl("neighbors", _neighbors, "CompositeExplicitAutograd")
torch.library.register_fake("sphere_knn::score", _empty_scores, lib=_library)
torch.library.register_fake("sphere_knn::neighbors", _empty_neighbors, lib=_library)
