"""The fast path's modules for open_clip's vision transformers and ResNets."""

from itertools import pairwise
from typing import Any

import torch
from open_clip.modified_resnet import ModifiedResNet
from open_clip.transformer import QuickGELU, ResidualAttentionBlock, VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.fusion import fuse_conv_bn_eval

from lightning_clip.models.base import InFloat32
from lightning_clip.models.fast import FusedLinear

QUICK_GELU = 1.702  # QuickGELU(x) = SiLU(1.702 x) / 1.702

RESNET_FLOAT32_LAYERS = ("conv1", "conv2", "conv3", "layer1")
"""They do a sixth of a ResNet's work, and would cause most of its error in bf16."""


def swap_resnet(tower: ModifiedResNet) -> None:
    # In this architecture, each batch norm is declared right after its convolution.
    for parent in list(tower.modules()):
        for (first, convolution), (second, norm) in pairwise(list(parent.named_children())):
            if isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, first, fuse_conv_bn_eval(convolution, norm))
                setattr(parent, second, nn.Identity())
    tower.to(memory_format=torch.channels_last)
    for name in RESNET_FLOAT32_LAYERS:
        setattr(tower, name, InFloat32(getattr(tower, name)))
    tower.layer2.register_forward_pre_hook(_to_own_precision)


def _to_own_precision(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].to(next(layer.parameters()).dtype)


def swap_transformer(tower: VisionTransformer) -> None:
    blocks = tower.transformer.resblocks
    pools_class_token = tower.pool_type == "tok" and tower.attn_pool is None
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
