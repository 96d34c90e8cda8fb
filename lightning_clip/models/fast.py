"""Module swaps that make the models faster and leave their outputs as they were."""

from itertools import pairwise
from typing import Any, Literal

import torch
from open_clip.modified_resnet import ModifiedResNet
from open_clip.transformer import QuickGELU, ResidualAttentionBlock, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import conv2d, scaled_dot_product_attention
from torch.nn.utils.fusion import fuse_conv_bn_eval

Activation = Literal["silu", "gelu"]
ONEDNN_ACTIVATIONS = {None: ("none", ""), "silu": ("swish", ""), "gelu": ("gelu", "none")}


QUICK_GELU = 1.702  # QuickGELU(x) = SiLU(1.702 x) / 1.702
RESNET_FLOAT32_LAYERS = ("conv1", "conv2", "conv3", "layer1")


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


def speed_up(tower: nn.Module) -> nn.Module:
    """Changes a frozen tower in place. Other architectures are returned as they are."""
    if type(tower) is VisionTransformer:
        _speed_up_transformer(tower)
    elif type(tower) is ModifiedResNet:
        _fold_batch_norms(tower)
        tower.to(memory_format=torch.channels_last)
        _keep_first_layers_in_float32(tower)
    return tower.eval().requires_grad_(False)


class Patches(nn.Module):
    """A convolution whose windows do not overlap, as the matrix product that it is."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.height, self.width = convolution.kernel_size
        self.linear = FusedLinear(convolution.weight.flatten(1), convolution.bias)

    def forward(self, pixels: Tensor) -> Tensor:
        patches = pixels.unfold(2, self.height, self.height).unfold(3, self.width, self.width)
        rows = patches.permute(0, 2, 3, 1, 4, 5).flatten(3)  # [B, H', W', 3 * height * width]
        return self.linear(rows).permute(0, 3, 1, 2)


class Block(nn.Module):
    """A transformer block whose activation and residual sums happen inside its matrix products."""

    def __init__(self, block: ResidualAttentionBlock, class_token_only: bool) -> None:
        super().__init__()
        attention, (up, activation, down) = block.attn, block.mlp
        is_quick = isinstance(activation, QuickGELU)
        gain = QUICK_GELU if is_quick else 1.0
        self.class_token_only = class_token_only
        self.heads = attention.num_heads
        self.ln_1, self.ln_2 = block.ln_1, block.ln_2
        self.qkv = FusedLinear(attention.in_proj_weight, attention.in_proj_bias)
        self.out = FusedLinear(attention.out_proj.weight, attention.out_proj.bias)
        self.up = FusedLinear(up.weight * gain, up.bias * gain, "silu" if is_quick else "gelu")
        self.down = FusedLinear(down.weight / gain, down.bias)

    def forward(self, x: Tensor, attn_mask: None = None) -> Tensor:  # [B, L, W]
        qkv = self.qkv(self.ln_1(x)).unflatten(2, (3, self.heads, -1))
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4)  # each [B, heads, L, W / heads]
        if self.class_token_only:
            x, queries = x[:, :1], queries[:, :, :1]
        mixed = scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)
        x = self.out(mixed, residual=x)
        return self.down(self.up(self.ln_2(x)), residual=x)


class Float32Convolution(nn.Module):
    def __init__(self, stock: nn.Conv2d) -> None:
        super().__init__()
        self.stride, self.padding = stock.stride, stock.padding
        # Their bits as integers, which follow the module to a device but not to another precision.
        for name, tensor in stock.named_parameters():
            self.register_buffer(name, tensor.detach().view(torch.int32))

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = (bits.view(torch.float32) for bits in self.buffers())
        return conv2d(x.float(), weight, bias, self.stride, self.padding)


def _speed_up_transformer(tower: VisionTransformer) -> None:
    blocks = tower.transformer.resblocks
    pools_class_token = tower.pool_type == "tok" and tower.attn_pool is None
    tower.output_tokens = False
    tower.conv1 = Patches(tower.conv1)
    for index, block in enumerate(blocks):
        if _is_plain(block):
            blocks[index] = Block(block, pools_class_token and index == len(blocks) - 1)


def _is_plain(block: Any) -> bool:
    if type(block) is not ResidualAttentionBlock or not isinstance(block.ls_1, nn.Identity):
        return False
    activation = block.mlp.gelu
    is_exact_gelu = isinstance(activation, nn.GELU) and activation.approximate == "none"
    return is_exact_gelu or isinstance(activation, QuickGELU)


def _fold_batch_norms(tower: nn.Module) -> None:
    """In this architecture, each batch norm is declared right after its convolution."""
    for parent in list(tower.modules()):
        for (first, convolution), (second, norm) in pairwise(list(parent.named_children())):
            if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, first, fuse_conv_bn_eval(convolution, norm))
                setattr(parent, second, nn.Identity())


def _keep_first_layers_in_float32(tower: ModifiedResNet) -> None:
    """They do a sixth of a ResNet's work, and would cause most of its error in bf16."""
    for name, layer in list(tower.named_modules()):
        if isinstance(layer, nn.Conv2d) and name.startswith(RESNET_FLOAT32_LAYERS):
            tower.set_submodule(name, Float32Convolution(layer))
    tower.layer2.register_forward_pre_hook(_to_own_precision)


def _to_own_precision(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].to(next(layer.parameters()).dtype)
