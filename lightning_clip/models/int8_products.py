"""oneDNN's products of 8-bit integers, rounding for them, and whether this CPU gets them right."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from lightning_clip.models.fast import (
    ONEDNN_ACTIVATIONS,
    Activation,
    FusedLinear,
    finish,
    has_x86_onednn,
)
from lightning_clip.utils.console import log
from lightning_clip.utils.guest import plain_float32

LARGEST = 127
ZERO = 128  # oneDNN takes its inputs as unsigned bytes
BASE = 2 * LARGEST  # of a second digit
WHOLE = 2**23  # from here on float32 has no fractions, so adding this rounds a number


class IntegerLinear(nn.Module):
    """activation((x - ZERO) W' + b) for bytes x [..., K], with each row of W rounded to int8."""

    integers: Tensor  # [N, K], int8
    steps: Tensor  # [N]; what 1 stands for in each row
    zeros: Tensor  # [N]
    bias: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        wide_sums: bool | None = None,
    ) -> None:
        super().__init__()
        steps = steps_of(weight)
        if not (sums_in_32_bits() if wide_sums is None else wide_sums):
            steps = torch.maximum(steps, _steps_of_pairs(weight))
        self.register_buffer("integers", (weight / steps).round_().to(torch.int8))
        self.register_buffer("steps", steps.flatten())
        self.register_buffer("zeros", torch.zeros(len(steps), dtype=torch.long))
        self.register_buffer("bias", bias)
        self.activation = activation
        self._packed: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_packed": None}  # oneDNN's tensors cannot be copied

    def forward(self, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        operators = torch.ops.onednn
        if self._packed is None:
            self._packed = operators.qlinear_prepack(self.integers, None)
        inputs, weights = (x, 1.0, ZERO), (self._packed, self.steps, self.zeros, self.bias)
        name, algorithm = ONEDNN_ACTIVATIONS[self.activation]
        outputs: Any = 1.0, 0, dtype, name, [], algorithm  # its step and its zero come first
        return operators.qlinear_pointwise.default(*inputs, *weights, *outputs)


class TwoDigitLinear(nn.Module):
    """A `FusedLinear` with two int8 digits for each number. Its sums are exact in any batch."""

    def __init__(self, layer: FusedLinear) -> None:
        super().__init__()
        self.bias, self.activation = layer.bias, layer.activation
        self.main = main = IntegerLinear(layer.weight)
        self.rest = IntegerLinear(layer.weight - main.integers * main.steps[:, None])

    def forward(self, x: Tensor) -> Tensor:  # float32 [..., K] -> [..., N]
        steps = steps_of(x)
        both = x.new_empty(2, *x.shape)
        first, second = both
        torch.round(torch.div(x, steps, out=second), out=first)
        second.sub_(first).mul_(BASE)
        digits = lowest_bytes(both.add_(WHOLE + ZERO))
        y, correction = self.main(digits)
        y = y.add_(correction, alpha=1 / BASE).add_(self.rest(digits[0])) * steps
        return finish(y if self.bias is None else y.add_(self.bias), self.activation, None)


def steps_of(rows: Tensor) -> Tensor:
    """[..., 1]: the unit in which each row just fits into int8."""
    largest = torch.maximum(rows.amax(-1, True), rows.amin(-1, True).neg_())  # abs would copy
    return largest.div_(LARGEST).clamp_(min=1e-30)


def lowest_bytes(x: Tensor) -> Tensor:
    """x - WHOLE as uint8, for float32 from WHOLE to WHOLE + 255. A cast would take far longer."""
    return x.view(torch.int32).to(torch.uint8)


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


def _steps_of_pairs(weight: Tensor) -> Tensor:
    """Without VNNI, a CPU adds the products of two neighbours in 16 bits, and cuts off the rest.

    There each such pair of weights is kept within 128, as 255 * 128 fits.
    """
    return steps_of(weight[:, :-1:2] + weight[:, 1::2])


def _is_exact(wide_sums: bool) -> bool:
    with plain_float32():
        generator = torch.Generator().manual_seed(0)
        layer = IntegerLinear(torch.rand(96, 768, generator=generator) - 0.3, wide_sums=wide_sums)
        x = torch.randn(200, 768, generator=generator).clamp(-1, 1).mul(LARGEST).round()
        expected = x @ layer.integers.float().T * layer.steps  # float32 holds sums up to 2^24
        digits = (x + ZERO).to(torch.uint8)
        return all(
            torch.allclose(layer(digits[:rows]), expected[:rows], rtol=1e-6, atol=1e-2)
            for rows in (1, 4, 200)  # oneDNN has routines for few and for many
        )
