"""The k smallest of many short rows, which `torch.topk` is slow at on a CPU."""

from importlib.util import find_spec

import torch
from torch import Tensor

from .rules import KEY_BITS, KEY_COLUMNS, KEY_HIGH, KEY_LOW, KEY_PREFIX, KEY_SCALE

_HAS_NUMPY = find_spec("numpy") is not None


def sorts_keys(device: torch.device, width: int) -> bool:
    """Whether rows this wide go through NumPy's vectorised sort, which uses one thread."""
    return _HAS_NUMPY and device.type == "cpu" and width <= KEY_COLUMNS


def smallest_squares(partial: Tensor, offset: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k smallest squared distances `partial` [..., n] + `offset` [..., 1], with indices.

    Overwrites `partial`. Infinite entries come last, though not always as infinite.
    """
    width = partial.shape[-1]
    if not sorts_keys(partial.device, width):
        values, indices = partial.topk(k, largest=False)
        return values.add_(offset).clamp_min_(0), indices

    # One 32-bit key holds a distance and its column; `rules` explains the packing.
    torch.add(KEY_LOW + KEY_SCALE * offset, partial, alpha=KEY_SCALE, out=partial)
    keys = partial.clamp_(KEY_LOW, KEY_HIGH).view(torch.int32)
    columns = torch.arange(width, dtype=torch.int32, device=keys.device)
    torch.add(columns, keys, alpha=KEY_COLUMNS, out=keys)  # keys << KEY_BITS | columns, in one pass
    unsigned = keys.numpy().view("uint32")
    unsigned.sort()
    first = unsigned[..., :k].copy()
    values = torch.from_numpy(((first >> KEY_BITS) | KEY_PREFIX).view("float32"))
    indices = torch.from_numpy((first & (KEY_COLUMNS - 1)).astype("int64"))
    return values.sub_(KEY_LOW).div_(KEY_SCALE), indices
