"""oneDNN's products of 8-bit integers, rounding for them, and whether this CPU gets them right."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_clip.models.fast import has_x86_onednn
from lightning_clip.utils.console import log
from lightning_clip.utils.guest import plain_float32

LARGEST = 127
ZERO = 128  # oneDNN takes its inputs as unsigned bytes
BASE = 2 * LARGEST  # of a second digit
WHOLE = 2**23  # from here on float32 has no fractions, so adding this rounds a number


class Integers:
    """(x - ZERO) W' + b for bytes x [..., K], with each row of W rounded to int8."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None = None, wide_sums: bool | None = None
    ) -> None:
        steps = steps_of(weight)
        if not (sums_in_32_bits() if wide_sums is None else wide_sums):
            steps = torch.maximum(steps, _steps_of_pairs(weight))
        self.integers = (weight / steps).round_().to(torch.int8)  # [N, K]
        self.steps = steps.flatten()  # [N]; what 1 stands for in each row
        self.bias = bias
        self._pack()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_weights": None}  # oneDNN's tensors cannot be copied

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._pack()

    def left_of(self, weight: Tensor) -> Tensor:
        """What rounding has taken from W."""
        return weight.addcmul(self.integers, self.steps[:, None], value=-1)

    def _pack(self) -> None:
        packed = torch.ops.onednn.qlinear_prepack(self.integers, None)
        self._weights = packed, self.steps, torch.zeros(len(self.steps), dtype=torch.long)

    def __call__(self, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        # Each of the three tensors is followed by its step and its zero.
        return torch.ops.onednn.qlinear_pointwise.default(
            x, 1.0, ZERO, *self._weights, self.bias, 1.0, 0, dtype, "none", [], ""
        )


class Product:
    """x W' + b with x rounded to whole numbers. One row gets a second digit, as does W for it.

    Sums of integers are exact, so a row's result is the same in any batch.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.main = Integers(weight, bias)
        left = self.main.left_of(weight)
        self.rest = Integers(left, None if bias is None else -bias / BASE)  # `main` adds it twice

    def __call__(
        self, x: Tensor, dtype: torch.dtype = torch.float32, clamps: bool = False
    ) -> Tensor:
        """[B, L, K] to [B, L, N]. It overwrites x, which must lie within LARGEST or be clamped.

        Row 0 only makes room for the second digits of row 1.
        """
        precise = x.select(1, 1)
        torch.sub(precise, precise.round(), out=x.select(1, 0)).mul_(BASE)
        x.add_(WHOLE + ZERO)
        if clamps:
            x.clamp_(WHOLE, WHOLE + 255)
        digits = x.view(torch.int32).to(torch.uint8)  # the lowest bytes; a cast takes far longer
        y = self.main(digits, dtype)
        correction = self.rest(digits.select(1, 1).contiguous(), dtype)
        y.select(1, 1).add_(correction.add_(y.select(1, 0), alpha=1 / BASE))
        return y


def steps_of(rows: Tensor) -> Tensor:
    """[..., 1]: the unit in which each row just fits into int8."""
    largest = torch.maximum(rows.amax(-1, True), rows.amin(-1, True).neg_())  # abs would copy
    return largest.div_(LARGEST).clamp_(min=1e-30)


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
        layer = Integers(torch.rand(96, 768, generator=generator) - 0.3, wide_sums=wide_sums)
        x = torch.randn(200, 768, generator=generator).clamp(-1, 1).mul(LARGEST).round()
        expected = x @ layer.integers.float().T * layer.steps  # float32 holds sums up to 2^24
        digits = (x + ZERO).to(torch.uint8)
        return all(
            torch.allclose(layer(digits[:rows]), expected[:rows], rtol=1e-6, atol=1e-2)
            for rows in (1, 4, 200)  # oneDNN has routines for few and for many
        )
