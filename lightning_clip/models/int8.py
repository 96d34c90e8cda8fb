"""open_clip's vision transformers in 8-bit integers, for x86 CPUs. They need no calibration.

A few channels are far larger than the rest, and plain rounding would leave those few bits. So the
tokens are rotated, which spreads each channel over all, and the weights are rotated alike, so the
products stay the same (QuaRot, Ashkboos et al. 2024). Only the patches are rounded. The class
token, which becomes the embedding, goes through the blocks with twice the bits, and meets them
in attention.

Every scale is fixed, or belongs to one token. So no image affects another's embedding.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, scaled_dot_product_attention

from lightning_clip.models.backbone import Backbone
from lightning_clip.models.base import InFloat32
from lightning_clip.models.clip_swaps import Block
from lightning_clip.models.fast import FusedLinear, cpu_has_bf16
from lightning_clip.models.int8_products import (
    LARGEST,
    WHOLE,
    ZERO,
    IntegerLinear,
    TwoDigitLinear,
    int8_works,
    lowest_bytes,
    steps_of,
    sums_in_32_bits,
)
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.guest import plain_float32
from lightning_clip.utils.versions import INT8_VERSION
from sphere_knn.threads import workers_sharing_threads

DEVIATIONS = 3.8  # a normalised, rotated token is bell-shaped, and is cut off here
MIXED_CHANNELS = 32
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
    """Made from the fast path of a `VisionTransformer`, which it uses up."""

    def __init__(self, tower: Any) -> None:
        super().__init__(tower.cpu())
        self.made_for, self.tokens = arithmetic(), len(tower.positional_embedding)
        floats = torch.bfloat16 if cpu_has_bf16() else torch.float32
        with plain_float32(), torch.no_grad():
            tower.conv1.linear = TwoDigitLinear(tower.conv1.linear)
            tower.transformer = Int8Blocks(
                Int8Block(block, floats) for block in tower.transformer.resblocks
            )

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            raise UserError(f"int8 runs only on a CPU, and the images are on {x.device}.")
        if self.made_for != arithmetic():
            raise UserError("This int8 model was made on another kind of CPU. Load it anew here.")
        # Once glibc has freed a block this large, it keeps twice as much for reuse. Otherwise it
        # would return each layer's memory to the system, and page faults take a fifth of the time.
        torch.empty(31 * 2**20, dtype=torch.uint8)
        fewest, most = (max(count // self.tokens, 1) for count in (FEWEST_TOKENS, MOST_TOKENS))
        # Threads that shared each small step would wait for each other, above all on a busy CPU.
        count = max(min(len(x) // fewest, torch.get_num_threads()), 1)
        parts = x.tensor_split(min(count * math.ceil(len(x) / (count * most)), len(x)))
        if count == 1:
            return torch.cat([*map(self._encode, parts)])
        with workers_sharing_threads(count) as workers:
            return torch.cat([*workers.map(self._encode, parts)])

    def _encode(self, part: Tensor) -> Tensor:
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            return super().forward(part)


class Int8Blocks(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:  # [B, 1 + P, W] -> the class token [B, 1, W]
        first, patches = x[:, :1], rotated(x[:, 1:])
        for block in self:
            first = block(first, patches)
        return first


class Int8Block(nn.Module):
    def __init__(self, block: Block, floats: torch.dtype) -> None:
        super().__init__()
        self.heads, self.floats, self.is_last = block.heads, floats, block.class_token_only
        self.ln_1, self.ln_2 = block.ln_1, block.ln_2
        width = block.qkv.weight.shape[1]
        gains = torch.ones(3 * width)
        gains[:width] = (width / self.heads) ** -0.5  # attention's scale, put into the queries
        qkv = FusedLinear(block.qkv.weight * gains[:, None], _bias(block.qkv) * gains)
        # Floats would round differently for a single image, which the patches' rounding magnifies.
        layers = qkv, block.out, block.up, block.down
        self.qkv, self.out, self.up, self.down = map(TwoDigitLinear, layers)
        if self.is_last:  # of the patches, only keys and values are still needed
            keys_and_values = FusedLinear(qkv.weight[width:], _bias(qkv)[width:])
            self.read_qkv = Reader(block.ln_1, keys_and_values)
            return
        self.read_qkv, self.read_up = Reader(block.ln_1, qkv), Reader(block.ln_2, block.up)
        self.write_out, self.write_down = Writer(block.out, floats), Writer(block.down, floats)

    def forward(self, first: Tensor, patches: Tensor) -> Tensor:
        """The next class token [B, 1, W]. The rotated `patches` [B, P, W] change in place."""
        mixed = self._attend(self.qkv(self.ln_1(first)), self.read_qkv(patches, self.floats))
        if not self.is_last:
            self.write_out(mixed[:, 1:], patches)
            self.write_down(self.read_up(patches, self.floats), patches)
        first = first + self.out(mixed[:, :1].flatten(2).float())
        return first + self.down(self.up(self.ln_2(first)))

    def _attend(self, of_first: Tensor, of_patches: Tensor) -> Tensor:
        """From queries, keys and values, to [B, 1 + P, heads, W / heads]."""
        (images, patches, _), size = of_patches.shape, of_first.shape[2] // (3 * self.heads)
        qkv = of_patches.new_empty(3, images, self.heads, 1 + patches, size)
        by_token = qkv.permute(1, 3, 0, 2, 4)
        by_token[:, :1] = of_first.view(images, 1, 3, self.heads, size)
        by_token[:, 1:, int(self.is_last) :] = of_patches.view(
            images, patches, -1, self.heads, size
        )
        queries, keys, values = qkv
        if self.is_last:
            queries = queries[:, :, :1]
        if self.floats == torch.bfloat16:  # then two products are quicker than torch's fused one
            return ((queries @ keys.mT).softmax(3) @ values).transpose(1, 2)
        return scaled_dot_product_attention(queries, keys, values, scale=1.0).transpose(1, 2)


class Reader(nn.Module):
    """A layer norm and the layer after it, on rotated tokens. One scale suits all of them."""

    gains: Tensor  # [W]
    shifts: Tensor  # [W]

    def __init__(self, norm: nn.LayerNorm, layer: FusedLinear) -> None:
        super().__init__()
        step, self.epsilon = DEVIATIONS / LARGEST, norm.eps
        self.register_buffer("gains", torch.full_like(norm.weight, 1 / step))
        self.register_buffer("shifts", torch.full_like(norm.weight, WHOLE + ZERO))
        weight = rotated(layer.weight * (norm.weight * step))
        bias = layer.weight @ norm.bias + _bias(layer)
        self.product = IntegerLinear(weight, bias, layer.activation)

    def forward(self, tokens: Tensor, dtype: torch.dtype) -> Tensor:
        x = layer_norm(tokens, self.gains.shape, self.gains, self.shifts, self.epsilon)
        return self.product(lowest_bytes(x.clamp_(WHOLE, WHOLE + 255)), dtype)


class Writer(nn.Module):
    """A layer that adds to the rotated tokens. Nothing bounds its input, so each token is scaled.

    A whole rotation of that input would take too long, so neighbouring channels are mixed.
    """

    bias: Tensor  # [W]

    def __init__(self, layer: FusedLinear, floats: torch.dtype) -> None:
        super().__init__()
        self.size = size = math.gcd(layer.weight.shape[1], MIXED_CHANNELS)
        mixer = _hadamard(size)
        weight = rotated(layer.weight.T).T.reshape(-1, size) @ (mixer.T / size)
        self.mix = FusedLinear(mixer.to(floats), None)
        self.mix.may_pack = True
        self.product = IntegerLinear(weight.view(layer.weight.shape))
        self.register_buffer("bias", rotated(_bias(layer)))

    def forward(self, x: Tensor, tokens: Tensor) -> None:
        x = self.mix(x.reshape(-1, self.size)).view(*tokens.shape[:2], -1).float()
        steps = steps_of(x)
        digits = lowest_bytes(x.mul_(steps.reciprocal()).add_(WHOLE + ZERO))
        tokens.addcmul_(self.product(digits), steps).add_(self.bias)


def rotated(rows: Tensor) -> Tensor:
    """[..., W], convolved with a chirp: that spreads each channel evenly over all.

    It keeps a row's length and its mean, so a layer norm may come before it or after.
    """
    width = rows.shape[-1]
    turns = torch.arange(width // 2 + 1).square().remainder(width).float() / width
    chirp = torch.polar(torch.ones_like(turns), 2 * math.pi * turns)
    return torch.fft.irfft(torch.fft.rfft(rows).mul_(chirp), width)


def _bias(layer: FusedLinear) -> Tensor:
    return torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias


def _hadamard(size: int) -> Tensor:
    """With some columns negated, or it would gather what all channels have in common into one."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    # The parity of neighbouring set bits: these signs are equally far from every row.
    return matrix * torch.tensor([(-1.0) ** (at & at >> 1).bit_count() for at in range(size)])
