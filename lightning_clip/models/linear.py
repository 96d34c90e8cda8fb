"""A frozen linear layer that keeps its weights in the layout that the CPU multiplies fastest."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

Activation = Literal["silu", "gelu"]
ONEDNN_ACTIVATIONS = {None: ("none", ""), "silu": ("swish", ""), "gelu": ("gelu", "none")}


class FusedLinear(nn.Module):
    """activation(x W' + b), or x W' + b + residual.

    On x86 it calls the oneDNN operators that `torch.compile` would emit after freezing, without the
    minute of compilation.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self, weight: Tensor, bias: Tensor | None, activation: Activation | None = None
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight.detach())
        self.register_buffer("bias", None if bias is None else bias.detach())
        self.activation = activation
        self._packed: Tensor | None = None
        self.register_load_state_dict_post_hook(_forget_packed)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_packed": None}  # oneDNN's tensors cannot be copied

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if not _runs_on_onednn(x):
            y = functional.linear(x, self.weight, self.bias)
            if residual is not None:
                return y.add_(residual)
            return getattr(functional, self.activation)(y) if self.activation else y
        operators = torch.ops.mkldnn
        if self._packed is None or self._packed.dtype != x.dtype:
            self._packed = operators._reorder_linear_weight(self.weight, x.shape[:-1].numel())
        if residual is not None:
            return operators._linear_pointwise.binary(x, residual, self._packed, self.bias, "add")
        name, algorithm = ONEDNN_ACTIVATIONS[self.activation]
        return operators._linear_pointwise(x, self._packed, self.bias, name, [], algorithm)


def _forget_packed(layer: FusedLinear, _keys: object) -> None:
    layer._packed = None


def _runs_on_onednn(x: Tensor) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (x.is_cpu and is_x86 and torch.backends.mkldnn.is_available()):
        return False
    if x.requires_grad or torch.is_autocast_enabled("cpu"):
        return False
    is_bf16 = x.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return x.dtype == torch.float32 or is_bf16
