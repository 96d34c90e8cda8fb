"""Working on a few rows at a time, so that memory does not grow with rows times groups."""

from collections.abc import Callable

from torch import Tensor

BLOCK = 2**22  # values in one intermediate tensor


def block_rows(width: int) -> int:
    """How many rows of `width` values make a block."""
    return max(BLOCK // max(width, 1), 1)


def blocks(count: int, width: int) -> list[slice]:
    """Slices that cover `count` rows of `width` values. No rows make one empty block."""
    step = block_rows(width)
    return [slice(start, start + step) for start in range(0, max(count, 1), step)]


def by_blocks(compute: Callable[..., Tensor], *inputs: Tensor, width: int) -> Tensor:
    """`compute(*inputs)`, which treats each row alone and holds `width` values for it."""
    first, *others = blocks(len(inputs[0]), width)
    start = compute(*(tensor[first] for tensor in inputs))
    if not others:
        return start
    result = start.new_empty(len(inputs[0]), *start.shape[1:])
    result[first] = start
    for rows in others:
        result[rows] = compute(*(tensor[rows] for tensor in inputs))
    return result


def nearest_prompts(embeddings: Tensor, prompts: Tensor) -> Tensor:
    """[N, D], [P, D] -> [N]: the index of the highest cosine."""
    return by_blocks(lambda rows: (rows @ prompts.T).argmax(1), embeddings, width=len(prompts))
