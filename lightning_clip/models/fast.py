"""The fast path: swapping a frozen model's modules for quicker ones that give the same result."""

import copy
from collections.abc import Callable
from itertools import chain
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_clip.utils.console import log
from lightning_clip.utils.guest import plain_float32

Model = TypeVar("Model", bound=nn.Module)
Swaps = Callable[[Any], None]
"""Changes a model in place."""

Activation = Literal["silu", "gelu"]
ONEDNN_ACTIVATIONS: dict[Activation | None, tuple[str, str]] = {
    None: ("none", ""),
    "silu": ("swish", ""),
    "gelu": ("gelu", "none"),
}
TOLERANCE = 1e-3  # relative; rounding in float32 is under 1e-5


def speed_up(
    model: Model, swaps: Swaps | None, probe: Callable[[Model], Tensor], enabled: bool = True
) -> Model:
    """A copy of a frozen float32 model with `swaps` made, or else the model itself.

    Swaps rely on private operators and on other libraries' modules, so they are used only if the
    operators work and `probe` gets the same from both models.
    """
    if not (enabled and swaps):
        return model
    with torch.no_grad(), plain_float32():
        try:
            _check_operators()
            swaps(fast := float32_copy(model))
            _require_close(probe(fast), probe(model))
        except MemoryError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            log.warning("The fast path is left out, which costs only time (%.120s).", cause)
            return model
    for layer in fast.modules():
        if isinstance(layer, Fused):
            layer.may_pack = True  # only now, or the probe would pack for its own size and type
    return fast


def float32_copy(model: Model) -> Model:
    """New modules, which share the memory of the weights that are float32 already."""
    weights: dict[int, Tensor] = {}
    for weight in chain(model.parameters(), model.buffers()):
        shared = weight.detach().float() if weight.is_floating_point() else weight
        is_parameter = isinstance(weight, nn.Parameter)
        weights[id(weight)] = nn.Parameter(shared, requires_grad=False) if is_parameter else shared
    return copy.deepcopy(model, memo=weights)


def probe_pixels(height: int, width: int) -> Tensor:
    """Normalised noise [1, 3, H, W]."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(1, 3, height, width, generator=generator, dtype=torch.float32, device="cpu")


def has_x86_onednn() -> bool:
    """An x86 CPU with at least AVX2, and torch's library of routines for it."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and torch.backends.mkldnn.is_available()


def onednn_has_bf16() -> bool:
    is_supported = getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", None)
    return bool(is_supported and is_supported())


def cpu_has_bf16() -> bool:
    """oneDNN does the products, and may be held to older instructions than the CPU's."""
    return torch.cpu.get_capabilities().get("avx512_bf16", False) and onednn_has_bf16()


class Fused(nn.Module):
    """A layer with what follows it.

    With AVX-512 it calls the oneDNN operators that `torch.compile` would emit after freezing,
    without the minute of compilation.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.register_buffer("weight", weight.detach())
        self.register_buffer("bias", None if bias is None else bias.detach())
        self.may_pack = False
        self._packed: Tensor | None = None
        self.register_load_state_dict_post_hook(_forget_packed)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_packed": None}  # oneDNN's tensors cannot be copied


class FusedConvolution(Fused):
    """relu(convolution(x) + residual)."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__(convolution.weight, convolution.bias)
        self.stride, self.padding = convolution.stride, convolution.padding

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if not (self.may_pack and _runs_on_onednn(x)):
            y = functional.conv2d(x, self.weight, self.bias, self.stride, self.padding)
            return finish(y, None, residual).relu_()
        operators, geometry = torch.ops.mkldnn, (self.padding, self.stride, (1, 1), 1)
        x = x.contiguous(memory_format=torch.channels_last)
        if self._packed is None or self._packed.dtype != x.dtype:
            self._packed = operators._reorder_convolution_weight(self.weight, *geometry, x.shape)
        layer = self._packed, self.bias, *geometry
        if residual is None:
            return operators._convolution_pointwise(x, *layer, "relu", [], "")
        return operators._convolution_pointwise.binary(
            x, residual, *layer, "add", 1, "relu", [], ""
        )


class FusedLinear(Fused):
    """activation(x W' + b), or x W' + b + residual."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, activation: Activation | None = None
    ) -> None:
        super().__init__(weight, bias)
        self.activation = activation

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if not (self.may_pack and _runs_on_onednn(x)):
            return finish(functional.linear(x, self.weight, self.bias), self.activation, residual)
        operators = torch.ops.mkldnn
        if self._packed is None or self._packed.dtype != x.dtype:
            self._packed = operators._reorder_linear_weight(self.weight, x.shape[:-1].numel())
        if residual is not None:
            return operators._linear_pointwise.binary(x, residual, self._packed, self.bias, "add")
        name, algorithm = ONEDNN_ACTIVATIONS[self.activation]
        return operators._linear_pointwise(x, self._packed, self.bias, name, [], algorithm)


class Patches(nn.Module):
    """A convolution whose windows do not overlap, as the matrix product that it is."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.height, self.width = convolution.kernel_size
        self.linear = FusedLinear(convolution.weight.flatten(1), convolution.bias)

    def forward(self, pixels: Tensor) -> Tensor:
        patches = pixels.unfold(2, self.height, self.height).unfold(3, self.width, self.width)
        rows = patches.permute(0, 2, 3, 1, 4, 5).flatten(3)  # [B, H', W', 3 * height * width]
        return self.linear(rows.flatten(1, 2)).unflatten(1, rows.shape[1:3]).permute(0, 3, 1, 2)


def finish(y: Tensor, activation: Activation | None, residual: Tensor | None) -> Tensor:
    """What a `FusedLinear` does after its product. It may overwrite `y`."""
    if residual is not None:
        return y.add_(residual)
    if activation == "silu":
        return functional.silu(y, inplace=True)
    return functional.gelu(y) if activation else y


def _forget_packed(layer: Fused, _keys: object) -> None:
    layer._packed = None


def _runs_on_onednn(x: Tensor) -> bool:
    if not (x.is_cpu and has_x86_onednn()):
        return False
    if x.requires_grad or torch.is_autocast_enabled("cpu"):
        return False
    if x.dtype == torch.float32:  # with AVX2 alone, torch's usual product is quicker
        return torch.backends.cpu.get_cpu_capability() == "AVX512"
    return x.dtype == torch.bfloat16 and onednn_has_bf16()


def _check_operators() -> None:
    x = torch.linspace(-1, 1, 16).view(4, 4)
    cases: Any = [(FusedLinear(x, x[0], activation), x, None) for activation in ONEDNN_ACTIVATIONS]
    cases.append((FusedLinear(x, x[0]), x, x))
    convolution, image = nn.Conv2d(4, 4, 1, device="meta"), x.view(1, 4, 2, 2)
    convolution.weight, convolution.bias = nn.Parameter(x.view(4, 4, 1, 1)), nn.Parameter(x[0])
    cases += [(FusedConvolution(convolution), image, residual) for residual in (None, image)]
    for layer, inputs, residual in cases:
        expected = layer(inputs, residual)
        layer.may_pack = True
        _require_close(layer(inputs, residual), expected)


def _require_close(found: Tensor, expected: Tensor) -> None:
    if found.shape != expected.shape or (found - expected).norm() > TOLERANCE * expected.norm():
        raise ValueError("a swapped module gives another result")
