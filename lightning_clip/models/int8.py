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

from lightning_clip.models.backbone import Backbone
from lightning_clip.models.base import InFloat32
from lightning_clip.models.fast import FusedLinear, Patches, finish, has_x86_onednn
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.guest import plain_float32

MIXED_CHANNELS = 16  # more cost time, and gain nothing
LARGEST = 127
BASE = 128  # a second digit is then within 64, and a pair of them within 128
ZERO = 128  # oneDNN takes its inputs as unsigned bytes


class Int8Tower(InFloat32):
    """A fast path with its `FusedLinear` layers in int8. All between them stays in float32."""

    def __init__(self, tower: nn.Module) -> None:
        super().__init__(tower.cpu())
        with plain_float32():
            for parent in list(tower.modules()):
                for name, child in parent.named_children():
                    if isinstance(child, FusedLinear):
                        setattr(parent, name, Int8Linear(child, isinstance(parent, Patches)))

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            raise UserError(f"int8 runs only on a CPU, and the images are on {x.device}.")
        with torch.autocast("cpu", enabled=False):
            return super().forward(x)


class Int8Linear(nn.Module):
    """Stands in for a `FusedLinear` over the tokens of images [B, L, K]."""

    mixer: Tensor  # [n, n], orthogonal
    bias: Tensor  # [N]

    def __init__(self, layer: FusedLinear, all_precise: bool = False) -> None:
        super().__init__()
        outputs, inputs = layer.weight.shape
        self.activation, self.all_precise = layer.activation, all_precise
        self.register_buffer("bias", torch.zeros(outputs) if layer.bias is None else layer.bias)
        self.register_buffer("mixer", _hadamard(math.gcd(inputs, MIXED_CHANNELS)))
        weight = self._mix(layer.weight)
        steps = _weight_steps(weight)
        integers, remainder = _two_digits(weight.div_(steps))
        self.weights = IntegerWeights(integers, steps)
        self.remainder = IntegerWeights(remainder, steps)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self._mix(x)
        if self.all_precise or x.shape[1] == 1:
            return finish(self._precisely(x)[0], self.activation, residual)
        # Any point near the mean will do. Rounded, it does not show the order of the sum.
        shared = x.mean(1, keepdim=True).bfloat16().float()
        first_and_shared = torch.cat([x[:, :1], shared], 1)
        steps = _steps(x.sub_(shared))
        precise, y = self._precisely(first_and_shared, x.div_(steps).round_().to(torch.int8))
        torch.addcmul(precise[:, 1:], y, steps, out=y)
        y[:, 0] = precise[:, 0]
        return finish(y, self.activation, residual)

    def _mix(self, rows: Tensor) -> Tensor:
        return (rows.reshape(-1, len(self.mixer)) @ self.mixer).view(rows.shape)

    def _precisely(self, x: Tensor, *riders: Tensor) -> list[Tensor]:
        """x W' + b from two digits of each, then the plain products of `riders`, which are int8."""
        steps = _steps(x)
        integers, remainder = _two_digits(x / steps)
        main, correction, *others = self.weights(integers, remainder, *riders)
        correction += self.remainder(integers)[0]
        return [torch.addcmul(self.bias, main.add_(correction, alpha=1 / BASE), steps), *others]


class IntegerWeights(nn.Module):
    integers: Tensor  # [N, K], int8
    steps: Tensor  # [N]; what 1 stands for in each row
    zeros: Tensor  # [N]

    def __init__(self, integers: Tensor, steps: Tensor) -> None:
        super().__init__()
        self.register_buffer("integers", integers)
        self.register_buffer("steps", steps.flatten())
        self.register_buffer("zeros", torch.zeros(len(steps), dtype=torch.long))
        self._packed: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_packed": None}  # oneDNN's tensors cannot be copied

    def forward(self, *parts: Tensor) -> list[Tensor]:
        """int8 [..., K] to float32 [..., N] for each part, in one pass over the weights."""
        operators = torch.ops.onednn
        if self._packed is None:
            self._packed = operators.qlinear_prepack(self.integers, None)
        rows = [part.flatten(0, -2) for part in parts]
        inputs = torch.cat(rows).view(torch.uint8).bitwise_xor_(ZERO), 1.0, ZERO  # step, zero
        weights, outputs = (self._packed, self.steps, self.zeros), (1.0, 0, torch.float32)
        y = operators.qlinear_pointwise(*inputs, *weights, None, *outputs, "none", [], "")
        products = y.split([*map(len, rows)])
        return [one.view(*part.shape[:-1], -1) for one, part in zip(products, parts, strict=True)]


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
        with plain_float32():
            _check_products()
    except (RuntimeError, AttributeError, ValueError) as error:
        log.warning("int8 is left out (%.120s).", str(error).partition("\n")[0])
        return False
    return True


def _check_products() -> None:
    generator = torch.Generator().manual_seed(0)
    weight = torch.rand(96, 768, generator=generator) - 0.3
    steps = _weight_steps(weight)
    integers = (weight / steps).round()
    weights = IntegerWeights(integers.to(torch.int8), steps)
    for rows in (1, 4, 200):  # oneDNN has routines for few and for many
        x = (torch.randn(rows, 768, generator=generator) * LARGEST).clamp(-LARGEST, LARGEST).round()
        expected = x @ integers.T * steps.T  # the sums stay below 2^24, so float32 holds them
        if not torch.allclose(weights(x.to(torch.int8))[0], expected, rtol=1e-6, atol=1e-2):
            raise ValueError("its products are wrong on this CPU")


def _two_digits(x: Tensor) -> tuple[Tensor, Tensor]:
    """x as first + second / BASE, both int8. It overwrites x."""
    first = x.round()
    return first.to(torch.int8), x.sub_(first).mul_(BASE).round_().to(torch.int8)


def _weight_steps(weight: Tensor) -> Tensor:
    """Without VNNI, a CPU adds the products of two neighbours in 16 bits, and cuts off the rest.

    So each such pair of weights is kept within 128, as 255 * 128 fits. All CPUs then sum alike.
    """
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
