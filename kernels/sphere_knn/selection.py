"""The k smallest of each row, which `torch.topk` is slow at on a CPU."""

from importlib.util import find_spec

import torch
from torch import Tensor

from .rules import KEY_BITS, KEY_COLUMNS, KEY_HIGH, KEY_LOW, KEY_PREFIX, KEY_SCALE

_HAS_NUMPY = find_spec("numpy") is not None
_MAX_DEPTH = 8  # entries that one minimum stands for
# Up to this many entries, in short rows and in long ones, a single `topk` beats several calls.
_FEW_SHORT, _FEW_LONG = 2**13, 2**16
_COLUMNS = torch.arange(KEY_COLUMNS, dtype=torch.int32, device="cpu")
_KEY_LOW = torch.tensor(KEY_LOW, dtype=torch.float32, device="cpu")


def uses_numpy(device: torch.device) -> bool:
    """Whether selection goes through NumPy's vectorised sort, which uses one thread."""
    return _HAS_NUMPY and device.type == "cpu"


def smallest_squares(partial: Tensor, offset: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k smallest squared distances `partial` [..., n] + `offset` [..., 1], with indices.

    May overwrite `partial` if n <= KEY_COLUMNS. Infinite entries come last, though not always as
    infinite.
    """
    width = partial.shape[-1]
    few = _FEW_SHORT if width < 64 * k else _FEW_LONG
    if partial.numel() > few and uses_numpy(partial.device):
        if width <= KEY_COLUMNS:
            return _by_sorted_keys(partial, offset, k)
        depth = min(-(-width // KEY_COLUMNS), _MAX_DEPTH)
        if (k + 1) * depth <= 0.75 * width:
            return _by_minima(partial, offset, k, depth)
    values, indices = partial.topk(k, largest=False)
    return values.add_(offset).relu_(), indices


def _by_minima(partial: Tensor, offset: Tensor, k: int, depth: int) -> tuple[Tensor, Tensor]:
    """Fold a row into `depth` lines. Its k smallest lie in the k columns with the least minima."""
    width = partial.shape[-1]
    line = width // depth
    folded = partial[..., : depth * line].unflatten(-1, (depth, line))
    _, columns = smallest_squares(folded.amin(-2), offset, k)
    starts = torch.arange(0, depth * line, line, device=partial.device)
    candidates = (starts[:, None] + columns[..., None, :]).flatten(-2)
    if depth * line < width:
        rest = torch.arange(depth * line, width, device=partial.device)
        candidates = torch.cat([candidates, rest.expand(*partial.shape[:-1], -1)], -1)
    values, places = smallest_squares(partial.gather(-1, candidates), offset, k)
    return values, candidates.gather(-1, places)


def _by_sorted_keys(partial: Tensor, offset: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """One 32-bit key holds a distance and its column; `rules` explains the packing."""
    torch.add(_KEY_LOW.add(offset, alpha=KEY_SCALE), partial, alpha=KEY_SCALE, out=partial)
    keys = partial.clamp_(KEY_LOW, KEY_HIGH).view(torch.int32)
    # keys << KEY_BITS | columns, in one pass
    torch.add(_COLUMNS[: keys.shape[-1]], keys, alpha=KEY_COLUMNS, out=keys)
    unsigned = keys.numpy().view("uint32")
    unsigned.sort()
    first = unsigned[..., :k].copy()
    indices = (first & (KEY_COLUMNS - 1)).astype("int64")
    first >>= KEY_BITS
    first |= KEY_PREFIX
    values = first.view("float32")
    values -= KEY_LOW
    values /= KEY_SCALE
    return torch.from_numpy(values), torch.from_numpy(indices)
