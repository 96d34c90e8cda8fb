"""A batch on a CPU, cut into parts that stay in the processor's cache."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sphere_knn.threads import workers_sharing_threads


def in_parts(encode: Callable[[Tensor], Tensor], images: Tensor, fewest: int, most: int) -> Tensor:
    """`encode(images)` without gradients or autocast, in parts of `fewest` to `most` images.

    Each part has threads of its own. Threads that shared every small step would wait for each
    other, above all on a busy machine.
    """

    def encode_part(part: Tensor) -> Tensor:
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            return encode(part)

    # Once glibc has freed a block this large, it keeps twice as much for reuse. Otherwise it
    # would return each layer's memory to the system, and page faults take a fifth of the time.
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
    count = max(min(len(images) // fewest, torch.get_num_threads()), 1)
    parts = images.tensor_split(min(count * math.ceil(len(images) / (count * most)), len(images)))
    if count == 1:
        return torch.cat([*map(encode_part, parts)])
    with workers_sharing_threads(count) as workers:
        return torch.cat([*workers.map(encode_part, parts)])
