"""The fast path's modules for transformers' BLIP."""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from lightning_clip.models.fast import FusedLinear


def swap_blip(model: Any) -> None:
    for layer in model.vision_model.encoder.layers:
        layer.self_attn = FusedSelfAttention(layer.self_attn)
        if model.config.vision_config.hidden_act == "gelu":
            up = layer.mlp.fc1
            layer.mlp = nn.Sequential(FusedLinear(up.weight, up.bias, "gelu"), layer.mlp.fc2)
    for layer in model.text_decoder.bert.encoder.layer:
        layer.crossattention.self = ImageAttention(layer.crossattention.self)
    logits = model.text_decoder.cls.predictions.decoder
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear) and child is not logits:
                setattr(parent, name, FusedLinear(child.weight, child.bias))


class FusedSelfAttention(nn.Module):
    """The vision tower's attention, without its [patches, patches] matrix in memory."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.qkv, self.projection, self.heads = stock.qkv, stock.projection, stock.num_heads

    def forward(self, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
        qkv = self.qkv(hidden_states).unflatten(-1, (3, self.heads, -1))  # [B, T, 3, heads, d]
        mixed = scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
        return self.projection(mixed.transpose(1, 2).flatten(2)), None


class ImageAttention(nn.Module):
    """The decoder's cross-attention, with one set of keys and values for each image.

    All of an image's preambles and beams read that set. They must be neighbours in the batch.
    """

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.query, self.key, self.value = stock.query, stock.key, stock.value
        self.heads = stock.num_attention_heads
        self.seen: tuple[Tensor, ...] = ()

    def look(self, patches: Tensor) -> None:  # [B, patches, width]
        self.seen = tuple(self._split(f(patches)).contiguous() for f in (self.key, self.value))

    def forget(self) -> None:
        self.seen = ()

    def forward(self, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
        keys, values = self.seen
        # Queries do not see each other, so an image's sequences can pass as one long sequence.
        queries = self.query(hidden_states).view(len(keys), -1, hidden_states.shape[-1])
        mixed = scaled_dot_product_attention(self._split(queries), keys, values)
        return mixed.transpose(1, 2).reshape_as(hidden_states), None

    def _split(self, states: Tensor) -> Tensor:  # [B, T, width] -> [B, heads, T, d]
        return states.unflatten(-1, (self.heads, -1)).transpose(1, 2)
