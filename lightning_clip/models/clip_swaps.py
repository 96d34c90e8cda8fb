"""The fast path's modules for open_clip's vision transformers and ResNets."""

from itertools import pairwise
from typing import Any

import torch
from open_clip.modified_resnet import AttentionPool2d, Bottleneck, ModifiedResNet
from open_clip.transformer import QuickGELU, ResidualAttentionBlock, VisionTransformer
from timm.layers import PatchEmbed
from timm.models import VisionTransformer as TimmTransformer
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.fusion import fuse_conv_bn_eval

from lightning_clip.models.base import InFloat32
from lightning_clip.models.fast import FusedConvolution, FusedLinear, Patches, Swaps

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
    for number in (1, 2, 3):
        setattr(tower, f"conv{number}", FusedConvolution(getattr(tower, f"conv{number}")))
        setattr(tower, f"act{number}", nn.Identity())
    for stage in (tower.layer1, tower.layer2, tower.layer3, tower.layer4):
        for index, block in enumerate(stage):
            stage[index] = FusedBottleneck(block)
    tower.part_sizes = 2, 3  # for `in_parts`; an image's first layers fill 3 MB each
    tower.attnpool = MeanTokenPool(tower.attnpool)
    for name in RESNET_FLOAT32_LAYERS:
        setattr(tower, name, InFloat32(getattr(tower, name)))
    tower.layer2.register_forward_pre_hook(_to_own_precision)


def _to_own_precision(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].to(next(layer.buffers()).dtype)


class FusedBottleneck(nn.Module):
    def __init__(self, block: Bottleneck) -> None:
        super().__init__()
        convolutions = block.conv1, block.conv2, block.conv3
        self.narrow, self.middle, self.widen = map(FusedConvolution, convolutions)
        self.pool, self.shortcut = block.avgpool, block.downsample or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.widen(self.pool(self.middle(self.narrow(x))), residual=self.shortcut(x))


class MeanTokenPool(nn.Module):
    """A ResNet's attention pool, with only the one query whose result is kept."""

    def __init__(self, pool: AttentionPool2d) -> None:
        super().__init__()
        self.heads, self.positions = pool.num_heads, pool.positional_embedding
        self.queries, self.keys, self.values, self.out = (
            FusedLinear(layer.weight, layer.bias)
            for layer in (pool.q_proj, pool.k_proj, pool.v_proj, pool.c_proj)
        )

    def forward(self, x: Tensor) -> Tensor:  # [B, C, H, W] -> [B, D]
        x = x.flatten(2).mT
        x = torch.cat([x.mean(1, keepdim=True), x], 1) + self.positions
        parts = self.queries(x[:, :1].contiguous()), self.keys(x), self.values(x)
        by_head = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        return self.out(scaled_dot_product_attention(*by_head).flatten(1))


def swap_transformer(tower: VisionTransformer) -> None:
    blocks = tower.transformer.resblocks
    tower.conv1 = Patches(tower.conv1)
    for index, block in enumerate(blocks):
        if _is_plain(block):
            blocks[index] = Block(block, _pools_class_token(tower) and index == len(blocks) - 1)


def swap_timm_transformer(tower: Any) -> None:
    """As in SigLIP. `tower` holds open_clip's whole model."""
    trunk = tower.model.visual.trunk
    trunk.patch_embed.proj = Patches(trunk.patch_embed.proj)
    for part in filter(None, [trunk.blocks, trunk.attn_pool]):
        for parent in list(part.modules()):
            for name in ("qkv", "kv", "proj", "fc1", "fc2"):
                if type(layer := getattr(parent, name, None)) is nn.Linear:
                    setattr(parent, name, FusedLinear(layer.weight, layer.bias))


OWN_TOWERS: dict[type, Swaps] = {VisionTransformer: swap_transformer, ModifiedResNet: swap_resnet}


def swaps_for(visual: nn.Module) -> Swaps | None:
    trunk = getattr(visual, "trunk", None)
    if type(trunk) is TimmTransformer and type(trunk.patch_embed) is PatchEmbed:
        return swap_timm_transformer
    return OWN_TOWERS.get(type(visual))


def suits_int8(visual: Any) -> bool:
    """Whether `swap_transformer` swaps every block, and only the class token counts."""
    if type(visual) is not VisionTransformer or not _pools_class_token(visual):
        return False
    blocks = visual.transformer.resblocks
    return all(map(_is_plain, blocks)) and all(
        isinstance(norm, nn.LayerNorm) and norm.bias is not None
        for block in blocks
        for norm in (block.ln_1, block.ln_2)
    )


def _pools_class_token(tower: VisionTransformer) -> bool:
    return tower.pool_type == "tok" and tower.attn_pool is None


def _is_plain(block: Any) -> bool:
    if type(block) is not ResidualAttentionBlock or not isinstance(block.ls_1, nn.Identity):
        return False
    activation = block.mlp.gelu
    is_exact_gelu = isinstance(activation, nn.GELU) and activation.approximate == "none"
    return is_exact_gelu or isinstance(activation, QuickGELU)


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
