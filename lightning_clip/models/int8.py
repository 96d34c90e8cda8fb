"""open_clip's vision transformers in 8-bit integers, for x86 CPUs. They need no calibration.

A few channels are far larger than the rest, and plain rounding would leave those few bits. So the
tokens are rotated, which spreads each channel over all, and the weights are rotated alike, so the
products stay the same (QuaRot, Ashkboos et al. 2024). The embedding is most sensitive to the
first layer and to the class token, so these get twice the bits.

Every scale is fixed, or belongs to one token. So no image affects another's embedding.
"""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad, scaled_dot_product_attention

from lightning_clip.models.backbone import Backbone
from lightning_clip.models.base import InFloat32
from lightning_clip.models.fast import FusedLinear, cpu_has_bf16, finish
from lightning_clip.models.int8_products import (
    LARGEST,
    ZERO,
    Integers,
    Product,
    int8_works,
    steps_of,
    sums_in_32_bits,
)
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.guest import plain_float32
from lightning_clip.utils.versions import INT8_VERSION
from sphere_knn.threads import workers_sharing_threads

if TYPE_CHECKING:  # it imports open_clip
    from lightning_clip.models.clip_swaps import Block

DEVIATIONS = 3.8  # a normalised, rotated token is bell-shaped, and is cut off here
MIXED_CHANNELS = 32
BLOCKS_AT_ONCE = 4  # while the weights are rounded; each takes up to 100 MB
FEWEST_TOKENS = 200  # in a part of a batch; fewer would wait for the weights to be read
MOST_TOKENS = 800  # more would not stay in the processor's cache


def require_int8(backbone: Backbone, fast_path: bool) -> None:
    if not backbone.has_int8:
        cause = f"is for vision transformers like CLIP's own, and {backbone.name} is none"
    elif not fast_path:
        cause = "is part of the fast path, which is switched off"
    elif not int8_works():
        cause = "needs an x86 CPU with AVX2, on which torch's integer products work"
    else:
        return
    raise UserError(f"int8 {cause}. Choose another precision, such as auto.")


def arithmetic() -> dict[str, object]:
    """What int8 embeddings depend on, besides the model."""
    return {"version": INT8_VERSION, "wide_sums": sums_in_32_bits(), "bf16": cpu_has_bf16()}


class Int8Tower(InFloat32):
    """Made from the fast path of a `VisionTransformer`, which it uses up. It takes bytes too."""

    def __init__(self, tower: Any, scale: Sequence[float], offset: Sequence[float]) -> None:
        super().__init__(tower.cpu())
        self.made_for, tokens = arithmetic(), len(tower.positional_embedding)
        self.part_sizes = [max(count // tokens, 1) for count in (FEWEST_TOKENS, MOST_TOKENS)]
        with plain_float32(), torch.no_grad():
            tower.conv1.linear = Int8Patches(tower.conv1.linear, scale, offset)
            tower.transformer = Int8Blocks(tower.transformer.resblocks)

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            raise UserError(f"int8 runs only on a CPU, and the images are on {x.device}.")
        if self.made_for != arithmetic():
            raise UserError("This int8 model was made on another kind of CPU. Load it anew here.")
        return self.inner(x)


class Int8Patches(nn.Module):
    """The layer on the pixels [B, P, K]. Bytes need no rounding; its weights get two digits."""

    def __init__(self, layer: FusedLinear, scale: Sequence[float], offset: Sequence[float]) -> None:
        super().__init__()
        area = layer.weight.shape[1] // len(scale)
        scales, offsets = torch.tensor([scale, offset]).repeat_interleave(area, 1)
        bias = _applied(layer, offsets + ZERO * scales)
        self.main = Integers(weight := layer.weight * scales, bias)
        self.rest, self.of_floats = Integers(self.main.left_of(weight)), layer

    def forward(self, x: Tensor) -> Tensor:
        return self.of_floats(x) if x.is_floating_point() else self.main(x).add_(self.rest(x))


class Int8Blocks(nn.Module):
    def __init__(self, blocks: Iterable["Block"]) -> None:
        super().__init__()
        with workers_sharing_threads(min(torch.get_num_threads(), BLOCKS_AT_ONCE)) as workers:
            self.blocks = [*workers.map(Int8Block, blocks)]

    def forward(self, x: Tensor) -> Tensor:  # [B, L, W] -> the class token [B, 1, W]
        tokens = pad(rotated(x), (0, 0, 1, 0))  # a spare row, for the class token's second digit
        for block in self.blocks:
            tokens = block(tokens)
        return rotated(tokens[:, 1:], back=True)


class Int8Block:
    """A `Block` on rotated tokens [B, 1 + L, W], which it changes in place."""

    def __init__(self, block: "Block") -> None:
        self.heads, self.class_token_only = block.heads, block.class_token_only
        self.floats = torch.bfloat16 if cpu_has_bf16() else torch.float32  # of attention
        width = block.qkv.weight.shape[1]
        gains = torch.ones(3 * width)
        gains[:width] = (width / self.heads) ** -0.5  # attention's scale, put into the queries
        qkv = FusedLinear(block.qkv.weight * gains[:, None], _bias(block.qkv) * gains)
        self.qkv, self.up = Reader(block.ln_1, qkv), Reader(block.ln_2, block.up)
        self.out, self.down = Writer(block.out), Writer(block.down)

    def __call__(self, tokens: Tensor) -> Tensor:
        mixed = self._attend(self.qkv(tokens, self.floats)[:, 1:])
        tokens = tokens[:, : mixed.shape[1]]
        self.out(mixed, tokens)
        self.down(self.up(tokens), tokens)
        return tokens

    def _attend(self, qkv: Tensor) -> Tensor:
        """[B, L, 3 W] to float32 [B, 1 + L, heads, W / heads], or to the first two rows of that."""
        queries, keys, values = qkv.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.class_token_only:
            queries = queries[:, :, :1]
        if self.floats == torch.bfloat16:  # then two products are quicker than torch's fused one
            weights = (queries.contiguous() @ keys.contiguous().mT).float().softmax(3)
            mixed = weights.bfloat16() @ values.contiguous()
        else:
            mixed = scaled_dot_product_attention(queries, keys, values, scale=1.0)
        images, heads, tokens, size = mixed.shape
        rows = torch.zeros(images, 1 + tokens, heads, size, dtype=torch.float32, device="cpu")
        rows[:, 1:] = mixed.transpose(1, 2)
        return rows


class Reader:
    """A layer norm and the layer after it, on rotated tokens. One scale suits all of them."""

    def __init__(self, norm: nn.LayerNorm, layer: FusedLinear) -> None:
        step = DEVIATIONS / LARGEST
        self.gains, self.epsilon = torch.full_like(norm.weight, 1 / step), norm.eps
        weight = rotated(layer.weight * (norm.weight * step))
        self.product = Product(weight, _applied(layer, norm.bias))
        self.activation = layer.activation

    def __call__(self, tokens: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        x = layer_norm(tokens, self.gains.shape, self.gains, None, self.epsilon)
        return finish(self.product(x, dtype=dtype, clamps=True), self.activation, None)


class Writer:
    """A layer that adds to the rotated tokens. Nothing bounds its input, so each token is scaled.

    A whole rotation of that input would take too long, so neighbouring channels are mixed.
    """

    def __init__(self, layer: FusedLinear) -> None:
        size = math.gcd(layer.weight.shape[1], MIXED_CHANNELS)
        self.mixer = _hadamard(size) / size**0.5
        weight = self._mix(rotated(layer.weight.T).T)
        self.product, self.bias = Product(weight.view(layer.weight.shape)), rotated(_bias(layer))

    def __call__(self, x: Tensor, tokens: Tensor) -> None:
        x = self._mix(x).view(*tokens.shape[:2], -1)
        steps = steps_of(x)
        tokens.addcmul_(self.product(x.mul_(steps.reciprocal())), steps).add_(self.bias)

    def _mix(self, x: Tensor) -> Tensor:
        """By oneDNN, since torch's usual product rounds differently when there are few rows."""
        rows = x.reshape(-1, len(self.mixer))
        return torch.ops.mkldnn._linear_pointwise(rows, self.mixer, None, "none", [], "")


def rotated(rows: Tensor, back: bool = False) -> Tensor:
    """[..., W], convolved with a chirp: that spreads each channel evenly over all.

    It keeps a row's length and its mean, so a layer norm may come before it or after.
    """
    width = rows.shape[-1]
    turns = torch.arange(width // 2 + 1).square().remainder(width).float() / width
    chirp = torch.polar(torch.ones_like(turns), (-2 if back else 2) * math.pi * turns)
    return torch.fft.irfft(torch.fft.rfft(rows).mul_(chirp), width)


def _applied(layer: FusedLinear, vector: Tensor) -> Tensor:
    """On copies: the product's rounding depends on alignment, and mapped weights may have any."""
    return layer.weight.clone() @ vector.clone() + _bias(layer)


def _bias(layer: FusedLinear) -> Tensor:
    return torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias


def _hadamard(size: int) -> Tensor:
    """With some columns negated, or it would gather what all channels have in common into one."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    # The parity of neighbouring set bits: these signs are equally far from every row.
    return matrix * torch.tensor([(-1.0) ** (at & at >> 1).bit_count() for at in range(size)])
