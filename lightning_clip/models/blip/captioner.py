"""The frozen captioner."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from PIL.Image import Image
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import pil_to_tensor, resize
from transformers import BlipForConditionalGeneration, BlipImageProcessor, GenerationConfig

from lightning_clip.config.blip import BlipConfig
from lightning_clip.models.base import ImageModule
from lightning_clip.models.blip.files import BlipFiles
from lightning_clip.models.blip.swaps import ImageAttention, speed_up
from lightning_clip.models.checks import check_pixels
from lightning_clip.models.pretrained import load_model, load_part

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
