"""The frozen captioner."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import pil_to_tensor, resize
from transformers import BlipForConditionalGeneration, BlipImageProcessor, GenerationConfig

from lightning_clip.config.blip import BlipConfig
from lightning_clip.models.base import ImageModule
from lightning_clip.models.blip_files import BlipFiles
from lightning_clip.models.fast import FusedLinear
from lightning_clip.models.pretrained import load_model, load_part
from lightning_clip.models.weights import check_pixels

# Images at a time: the decoder holds keys and values for every patch of each.
CPU_CHUNK, GPU_CHUNK = 8, 64


class BlipCaptioner(ImageModule):
    """Completes every preamble from one pass through the vision tower."""

    def __init__(self, files: BlipFiles, config: BlipConfig, preambles: Sequence[str]) -> None:
        super().__init__()
        folder = str(files.folder)
        self.model = load_model(
            BlipForConditionalGeneration, folder, dtype=torch.float32, use_safetensors=True
        )
        speed_up(self.model)
        self.tokenizer = files.tokenizer
        self.resolution = config.resolution or files.resolution
        self.preprocess = partial(squash, size=self.resolution)
        processor = load_part(BlipImageProcessor, folder)
        colours = [processor.image_mean, processor.image_std]
        self.normalisation = torch.tensor(colours, dtype=torch.float32) * 255
        stock = partial(processor, size=[self.resolution] * 2, return_tensors="pt")
        check_pixels(
            folder,
            lambda image: self._normalise(self.preprocess(image)),
            lambda image: stock(image).pixel_values[0],
        )

        text = self.model.config.text_config
        self.prefixes = [[text.bos_token_id, *files.tokens(preamble)] for preamble in preambles]
        self.decoding = GenerationConfig(
            max_new_tokens=config.max_new_tokens,
            num_beams=config.beams,
            do_sample=False,
            eos_token_id=text.sep_token_id,
            pad_token_id=text.pad_token_id,
        )
        self.freeze()

    def forward(self, pixels: Tensor) -> list[list[str]]:
        """uint8 [B, 3, H, W] -> [P][B] completions, each to be appended to its preamble."""
        chunks = pixels.split(CPU_CHUNK if pixels.is_cpu else GPU_CHUNK)
        parts = [self.complete(self.see(chunk)) for chunk in chunks]
        return [[text for part in column for text in part] for column in zip(*parts, strict=True)]

    def see(self, pixels: Tensor) -> Tensor:  # -> [B, patches, width]
        inputs = self._normalise(pixels).to(self.dtype)
        return self.model.vision_model(inputs, interpolate_pos_encoding=True).last_hidden_state

    def complete(self, patches: Tensor) -> list[list[str]]:  # -> [P][B]
        attentions = [module for module in self.modules() if isinstance(module, ImageAttention)]
        for attention in attentions:
            attention.look(patches)
        # BLIP's positions ignore padding, so only prefixes of one length may share a batch.
        by_length = defaultdict(list)
        for index, prefix in enumerate(self.prefixes):
            by_length[len(prefix)].append(index)
        columns: dict[int, list[str]] = {}
        for indices in by_length.values():
            texts = self._generate([self.prefixes[index] for index in indices] * len(patches))
            columns |= {index: texts[i :: len(indices)] for i, index in enumerate(indices)}
        for attention in attentions:
            attention.forget()
        return [columns[index] for index in range(len(self.prefixes))]

    def _normalise(self, pixels: Tensor) -> Tensor:
        mean, std = self.normalisation.to(pixels.device)[:, :, None, None]
        return (pixels.float() - mean) / std

    def _generate(self, prefixes: list[list[int]]) -> list[str]:
        ids = torch.tensor(prefixes, device=self.device)
        sequences = self.model.text_decoder.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            encoder_hidden_states=ids[:, :0],  # any tensor turns the cross-attention on
            generation_config=self.decoding,
        )
        # Decoded together, because a completion may continue the preamble's last word.
        decode = self.tokenizer.decode
        return [
            decode(sequence[1:]).removeprefix(decode(prefix[1:]))
            for sequence, prefix in zip(sequences.tolist(), prefixes, strict=True)
        ]


def squash(image: Image, size: int) -> Tensor:
    """BLIP sees the whole picture, stretched to a square."""
    return resize(pil_to_tensor(image), [size, size], InterpolationMode.BICUBIC, antialias=True)


def speed_up(model: Any) -> None:
    """Changes a frozen `BlipForConditionalGeneration` in place."""
    for layer in model.vision_model.encoder.layers:
        layer.self_attn = FusedSelfAttention(layer.self_attn)
        if model.config.vision_config.hidden_act == "gelu":
            up = layer.mlp.fc1
            layer.mlp = nn.Sequential(FusedLinear(up.weight, up.bias, "gelu"), layer.mlp.fc2)
    for layer in model.text_decoder.bert.encoder.layer:
        layer.crossattention.self = ImageAttention(layer.crossattention.self)
    head = model.text_decoder.cls.predictions
    head.decoder = Float32Linear(head.decoder)
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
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


class Float32Linear(nn.Module):
    """The vocabulary's logits. In bf16 they would lie 1/16 apart, and close words would tie."""

    def __init__(self, stock: nn.Linear) -> None:
        super().__init__()
        # Not buffers, which would be rounded along with the other weights.
        self.weight, self.bias = stock.weight.detach(), stock.bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        self.weight, self.bias = self.weight.to(x.device), self.bias.to(x.device)
        return linear(x.float(), self.weight, self.bias)
