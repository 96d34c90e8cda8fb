"""Linear layers in 8-bit integers, for x86 CPUs. They need no calibration.

Plain rounding would move CLIP's embeddings by 10% of their length. Three steps bring that to 2%:

- A Hadamard matrix mixes the channels, which spreads the few large ones over their neighbours.
  The weights are mixed alike, so the product stays the same (QuaRot, Ashkboos et al. 2024).
- What an image's tokens share is taken out first. Its error would be the same in all of them, and
  attention would not average it away.
- That share, the class token and the pixels are multiplied with twice the bits.

Every scale belongs to one token or one row of weights, and sums of integers are exact. So an
image's result does not depend on its batch.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from lightning_clip.models.backbone import Backbone
from lightning_clip.models.base import InFloat32
from lightning_clip.models.fast import FusedLinear, Patches, cpu_has_bf16, finish, has_x86_onednn
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.guest import plain_float32
from lightning_clip.utils.versions import INT8_VERSION
from sphere_knn.threads import workers_sharing_threads

PART_BYTES = 5 * 2**20  # of a layer's output; a batch is cut into parts that stay in the cache
MIXED_CHANNELS = 16  # more cost time, and gain nothing
LARGEST = 127
BASE = 128  # a second digit is then within 64
ZERO = 128  # oneDNN takes its inputs as unsigned bytes


class Int8Tower(InFloat32):
    """A fast path with its `FusedLinear` layers in int8. The rest, but attention, is in float32."""

    def __init__(self, tower: nn.Module) -> None:
        super().__init__(tower.cpu())
        self.made_for, self.widest = arithmetic(), 1
        with plain_float32():
            for parent in list(tower.modules()):
                if isinstance(parent, Patches):
                    self.patch_pixels = parent.height * parent.width
                if hasattr(parent, "attend") and self.made_for["attention"] == "bf16":
                    parent.attend = _attention_in_bf16
                for name, child in parent.named_children():
                    if isinstance(child, FusedLinear):
                        self.widest = max(self.widest, *child.weight.shape)
                        setattr(parent, name, Int8Linear(child, isinstance(parent, Patches)))

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            raise UserError(f"int8 runs only on a CPU, and the images are on {x.device}.")
        if self.made_for != arithmetic():
            raise UserError("This int8 model was made on another kind of CPU. Load it anew here.")
        # Once glibc has freed a block this large, it keeps twice as much for reuse. Otherwise it
        # would return each layer's memory to the system, and page faults take a fifth of the time.
        torch.empty(31 * 2**20, dtype=torch.uint8)
        image_bytes = 4 * self.widest * x[0, 0].numel() // self.patch_pixels
        parts = x.tensor_split(math.ceil(len(x) / max(PART_BYTES // image_bytes, 1)))
        # Threads that shared each small step would wait for each other, above all on a busy CPU.
        if (count := min(len(parts), torch.get_num_threads())) == 1:
            return torch.cat([*map(self._encode, parts)])
        with workers_sharing_threads(count) as workers:
            return torch.cat([*workers.map(self._encode, parts)])

    def _encode(self, part: Tensor) -> Tensor:
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            return super().forward(part)


def arithmetic() -> dict[str, object]:
    """What int8 embeddings depend on, besides the model."""
    attention = "bf16" if cpu_has_bf16() else "float32"
    return {"version": INT8_VERSION, "wide_sums": sums_in_32_bits(), "attention": attention}


def _attention_in_bf16(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Each [B, heads, L, D]. On a CPU these two products are quicker than torch's fused one."""
    if queries.shape[2] == 1:
        return scaled_dot_product_attention(queries, keys, values)
    low = torch.empty(3, *keys.shape, dtype=torch.bfloat16)
    # The softmax ignores what all keys share. Without it, the scores are small and round well.
    centred = (keys - _shared(keys)).mul_(keys.shape[3] ** -0.5)
    low[0], low[1], low[2] = queries, centred, values
    mixed = (low[0] @ low[1].mT).softmax(3) @ low[2]
    return torch.empty_like(keys).copy_(mixed)  # tokens before heads, as the next layer reads them


def _shared(tokens: Tensor) -> Tensor:
    """[..., 1, K]. Any point near the mean will do. Rounded, it hides the order of the sum."""
    return tokens[..., ::3, :].mean(-2, keepdim=True).bfloat16().float()


class Int8Linear(nn.Module):
    """Stands in for a `FusedLinear` over the tokens of images [B, L, K]."""

    bias: Tensor  # [N]

    def __init__(self, layer: FusedLinear, all_precise: bool = False) -> None:
        super().__init__()
        outputs, inputs = layer.weight.shape
        self.activation, self.all_precise = layer.activation, all_precise
        self.register_buffer("bias", torch.zeros(outputs) if layer.bias is None else layer.bias)
        self.mixer = FusedLinear(_hadamard(math.gcd(inputs, MIXED_CHANNELS)).T.contiguous(), None)
        self.mixer.may_pack = True
        weight = self._mix(layer.weight)
        steps = _weight_steps(weight, sums_in_32_bits())
        integers = weight.div_(steps).round()
        self.weights = IntegerWeights(integers, steps)
        self.remainder = IntegerWeights(weight.sub_(integers).mul_(BASE).round_(), steps / BASE)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        images, tokens, inputs = x.shape
        if self.all_precise or tokens == 1:
            y = torch.addcmul(self.bias, *self._product(x, slice(tokens)))
            return finish(y, self.activation, residual)
        rows = x.new_empty(images, tokens + 1, inputs)  # what each token adds, then what they share
        rows[:, -1:] = _shared(x)
        torch.sub(x, rows[:, -1:], out=rows[:, :-1])
        y, steps = self._product(rows, slice(0, tokens + 1, tokens))
        shared = torch.addcmul(self.bias, y[:, -1:], steps[:, -1:])
        return finish(torch.addcmul(shared, y[:, :-1], steps[:, :-1]), self.activation, residual)

    def _mix(self, rows: Tensor) -> Tensor:
        return self.mixer(rows.reshape(-1, len(self.mixer.weight))).view(rows.shape)

    def _product(self, x: Tensor, precise: slice) -> tuple[Tensor, Tensor]:
        """x W' as [B, L, N] times [B, L, 1]. The `precise` tokens get a second digit."""
        images, tokens, inputs = x.shape
        x = self._mix(x)
        steps = _steps(x)
        first = x.mul_(steps.reciprocal())[:, precise]
        second = (first - first.round()).mul_(BASE)
        digits = x.new_empty(images, tokens + second.shape[1], inputs, dtype=torch.uint8)
        digits[:, :tokens], digits[:, tokens:] = _as_bytes(x), _as_bytes(second)
        y = self.weights(digits)
        correction = self.remainder(digits[:, precise]).add_(y[:, tokens:], alpha=1 / BASE)
        y[:, precise].add_(correction)
        return y[:, :tokens], steps


class IntegerWeights(nn.Module):
    integers: Tensor  # [N, K], int8
    steps: Tensor  # [N]; what 1 stands for in each row
    zeros: Tensor  # [N]

    def __init__(self, integers: Tensor, steps: Tensor) -> None:
        super().__init__()
        self.register_buffer("integers", integers.to(torch.int8))
        self.register_buffer("steps", steps.flatten())
        self.register_buffer("zeros", torch.zeros(len(steps), dtype=torch.long))
        self._packed: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_packed": None}  # oneDNN's tensors cannot be copied

    def forward(self, digits: Tensor) -> Tensor:
        """uint8 [..., K], each ZERO too high, to float32 [..., N]."""
        operators = torch.ops.onednn
        if self._packed is None:
            self._packed = operators.qlinear_prepack(self.integers, None)
        inputs, weights = (digits.contiguous(), 1.0, ZERO), (self._packed, self.steps, self.zeros)
        outputs = 1.0, 0, torch.float32  # step, zero and type
        return operators.qlinear_pointwise.default(
            *inputs, *weights, None, *outputs, "none", [], ""
        )


def require_int8(backbone: Backbone, fast_path: bool) -> None:
    if not backbone.has_int8:
        cause = f"is for open_clip's vision transformers, and {backbone.name} is none"
    elif not fast_path:
        cause = "is part of the fast path, which is switched off"
    elif not int8_works():
        cause = "needs an x86 CPU with AVX2, on which torch's integer products work"
    else:
        return
    raise UserError(f"int8 {cause}. Choose another precision, such as auto.")


@cache
def int8_works() -> bool:
    """Whether oneDNN's products equal plain arithmetic here, also at the ends of their range."""
    if not has_x86_onednn():
        return False
    try:
        if not (sums_in_32_bits() or _is_exact(wide_sums=False)):
            raise ValueError("its products are wrong on this CPU")
    except (RuntimeError, AttributeError, ValueError) as error:
        log.warning("int8 is left out (%.120s).", str(error).partition("\n")[0])
        return False
    return True


@cache
def sums_in_32_bits() -> bool:
    """As with VNNI. It is tried, since oneDNN may be held to older instructions than the CPU's."""
    return _is_exact(wide_sums=True)


def _is_exact(wide_sums: bool) -> bool:
    with plain_float32():
        generator = torch.Generator().manual_seed(0)
        weight = torch.rand(96, 768, generator=generator) - 0.3
        steps = _weight_steps(weight, wide_sums)
        integers = (weight / steps).round()
        x = torch.randn(200, 768, generator=generator).clamp(-1, 1).mul(LARGEST).round()
        expected = x @ integers.T * steps.T  # the sums stay below 2^24, so float32 holds them
        weights, digits = IntegerWeights(integers, steps), (x + ZERO).to(torch.uint8)
        return all(
            torch.allclose(weights(digits[:rows]), expected[:rows], rtol=1e-6, atol=1e-2)
            for rows in (1, 4, 200)  # oneDNN has routines for few and for many
        )


def _as_bytes(x: Tensor) -> Tensor:
    """int32 whose lowest byte is round(x) + ZERO. It overwrites x.

    From 2^23 on, float32 has no fractions. So one sum both rounds and shifts.
    """
    return x.add_(2**23 + ZERO).view(torch.int32)


def _weight_steps(weight: Tensor, wide_sums: bool) -> Tensor:
    """Without VNNI, a CPU adds the products of two neighbours in 16 bits, and cuts off the rest.

    There each such pair of weights is kept within 128, as 255 * 128 fits.
    """
    if wide_sums:
        return _steps(weight)
    return torch.maximum(_steps(weight), _steps(weight[:, :-1:2] + weight[:, 1::2]))


def _steps(x: Tensor) -> Tensor:
    """[..., 1]: the unit in which each row just fits into int8."""
    largest = torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True))  # abs would copy
    return largest.div_(LARGEST).clamp_(min=torch.finfo(x.dtype).tiny)


def _hadamard(size: int) -> Tensor:
    """With some rows negated, or it would gather what all channels have in common into one."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    # The parity of neighbouring set bits: these signs are equally far from every column.
    signs = torch.tensor([(-1.0) ** (row & row >> 1).bit_count() for row in range(size)])
    return matrix * signs[:, None] / size**0.5
