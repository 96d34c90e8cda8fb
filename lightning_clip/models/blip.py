"""BLIP: a checkpoint's files, and the frozen captioner."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from torch import Tensor

from lightning_clip.config.load import load_config
from lightning_clip.config.run import BlipConfig
from lightning_clip.data.pixels.resizing import Crop
from lightning_clip.models.backbone import linear_form
from lightning_clip.models.base import ImageModule, Images, InFloat32, Normalise
from lightning_clip.models.blip_swaps import ImageAttention, swap_blip
from lightning_clip.models.fast import float32_copy, probe_pixels, speed_up
from lightning_clip.models.from_transformers import load_model, load_part
from lightning_clip.models.weights import (
    GET_IT_AGAIN,
    check_pixels,
    check_vocabulary,
    digest_weights,
    local_first,
    refusing,
)
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.guest import as_guest

NEEDED = ["config.json", "tokenizer.json", "*processor_config.json", "*.safetensors"]

# Images at a time: the decoder holds keys and values for every patch of each.
CPU_CHUNK, GPU_CHUNK = 8, 64


class BlipFiles:
    """All that is known of a checkpoint without building its model."""

    def __init__(self, model: str) -> None:
        """Downloads the model unless it is a folder or already in the Hugging Face cache."""
        if Path(model).is_absolute():
            self.folder = _complete(Path(model))
        else:
            self.folder = local_first(model, partial(_snapshot, model))
        with refusing(str(self.folder), GET_IT_AGAIN):
            config = json.loads((self.folder / "config.json").read_bytes())
            self.tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        if "BlipForConditionalGeneration" not in config.get("architectures", []):
            raise UserError(
                f"{model} is not a BLIP captioning model. Set blip.model to one whose "
                "architecture is BlipForConditionalGeneration."
            )
        text, vision = config["text_config"], config["vision_config"]
        check_vocabulary(model, self.tokenizer.get_vocab_size(), text.get("vocab_size", 30524))
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.resolution: int = vision.get("image_size", 384)  # that it was trained at
        self.patch_size: int = vision.get("patch_size", 16)
        self.max_tokens: int = text.get("max_position_embeddings", 512)

    def tokens(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def digest(self, cache_dir: Path) -> str:
        files = [file for pattern in NEEDED for file in self.folder.glob(pattern)]
        return digest_weights(files, cache_dir)

    def check(self, config: BlipConfig, preambles: Sequence[str]) -> None:
        if config.resolution and config.resolution % self.patch_size:
            raise UserError(
                f"blip.resolution is {config.resolution}, so BLIP would miss the image's edge. "
                f"Use a multiple of {self.patch_size}, such as 224."
            )
        for preamble in preambles:
            if 1 + len(self.tokens(preamble)) + config.max_new_tokens > self.max_tokens:
                raise too_long(preamble, config, reader=config.model)


def too_long(preamble: str, config: BlipConfig, reader: str) -> UserError:
    return UserError(
        f"The preamble {preamble!r:.80} and {config.max_new_tokens} more tokens are too long "
        f"for {reader}. Shorten it in blip.preambles, or lower blip.max_new_tokens."
    )


class BlipCaptioner(ImageModule):
    """Images to captions. It cannot be trained."""

    def __init__(
        self, files: BlipFiles, config: BlipConfig, preambles: Sequence[str], fast_path: bool = True
    ) -> None:
        super().__init__()
        folder, kind = str(files.folder), transformers.BlipForConditionalGeneration
        model = load_model(kind, folder, dtype=torch.float32, use_safetensors=True)
        self.model = speed_up(model, swap_blip, _probe, fast_path)
        # In bf16 the logits would lie 1/16 apart, and close words would tie.
        head = self.model.text_decoder.cls.predictions
        head.decoder = InFloat32(float32_copy(head.decoder))  # untied from the embedding table

        size = config.resolution or files.resolution
        self.preprocess = Crop(size, squashes=True)
        processor = load_part(transformers.BlipImageProcessor, folder)
        scale, offset = linear_form(processor.image_mean, processor.image_std)
        self.normalise = InFloat32(Normalise(scale, offset))
        stock = partial(processor, size=[size, size], return_tensors="pt")
        check_pixels(
            folder,
            lambda image: self.normalise(self.preprocess(image)),
            lambda image: stock(image).pixel_values[0],
        )

        text = model.config.text_config
        self.tokenizer, self.preambles = files.tokenizer, preambles
        self.prefixes = [[text.bos_token_id, *files.tokens(preamble)] for preamble in preambles]
        self.decoding = transformers.GenerationConfig(
            max_new_tokens=config.max_new_tokens,
            num_beams=config.beams,
            do_sample=False,
            eos_token_id=text.sep_token_id,
            pad_token_id=text.pad_token_id,
        )
        self.freeze()

    @classmethod
    @as_guest()
    def from_pretrained(
        cls,
        model: str | Path | None = None,
        preamble: str = "",
        *,
        resolution: int | None = None,
        max_new_tokens: int | None = None,
        beams: int | None = None,
        fast_path: bool = True,
    ) -> Self:
        """Every caption starts with `preamble`. None gives the default of a config's `blip`."""
        options = {"model": model, "preambles": [preamble], "resolution": resolution}
        options |= {"max_new_tokens": max_new_tokens, "beams": beams}
        config = load_config(None, {"blip": options}).blip
        files, preambles = BlipFiles(config.model), [preamble.strip()]
        files.check(config, preambles)
        return cls(files, config, preambles, fast_path)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, batch: Images) -> list[str]:  # -> B captions, from the first preamble
        return [(self.preambles[0] + text).strip() for text in self.complete(batch)[0]]

    @torch.no_grad()
    def complete(self, batch: Images) -> list[list[str]]:
        """[P][B] texts that continue the preambles, from one pass through the vision tower."""
        pixels = self.pixels_of(batch)
        # BLIP's positions ignore padding, so only prefixes of one length may share a batch.
        by_length = defaultdict(list)
        for index, prefix in enumerate(self.prefixes):
            by_length[len(prefix)].append(index)
        columns: list[list[str]] = [[] for _ in self.prefixes]
        size = CPU_CHUNK if pixels.is_cpu else GPU_CHUNK
        for start in range(0, len(pixels), size):
            with _looking_at(self.model, self.see(pixels[start : start + size])) as patches:
                for indices in by_length.values():
                    texts = self._generate([self.prefixes[index] for index in indices], patches)
                    for place, index in enumerate(indices):
                        columns[index] += texts[place :: len(indices)]
        return columns

    def see(self, pixels: Tensor) -> Tensor:  # -> [B, patches, width]
        inputs = self.normalise(pixels).to(self.model.dtype)
        return self.model.vision_model(inputs, interpolate_pos_encoding=True).last_hidden_state

    def _generate(self, prefixes: list[list[int]], patches: Tensor) -> list[str]:
        """[B * P]: for each image in turn, its completion of each prefix."""
        ids = torch.tensor(prefixes * len(patches), device=patches.device)
        sequences = self.model.text_decoder.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            encoder_hidden_states=patches.repeat_interleave(len(prefixes), dim=0),
            generation_config=self.decoding,
        )
        # Decoded together, because a completion may continue the preamble's last word.
        decode = self.tokenizer.decode
        return [
            decode(sequence[1:]).removeprefix(decode(prefix[1:]))
            for sequence, prefix in zip(sequences.tolist(), ids.tolist(), strict=True)
        ]


class BlipCompleter(BlipCaptioner):
    """For a run, which caches each preamble's completions apart."""

    def predict_step(self, batch: Images, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        return self.complete(batch)


@contextmanager
def _looking_at(model: Any, patches: Tensor) -> Iterator[Tensor]:
    """Yields the patches to give the decoder: none where the fast path's attention holds them."""
    attentions = [module for module in model.modules() if isinstance(module, ImageAttention)]
    for attention in attentions:
        attention.look(patches)
    try:
        yield patches[:, :0] if attentions else patches
    finally:
        for attention in attentions:
            attention.forget()


def _probe(model: Any) -> Tensor:
    """Four patches, and the logits that follow two tokens."""
    side = 2 * model.config.vision_config.patch_size
    seen = model.vision_model(probe_pixels(side, side), interpolate_pos_encoding=True)
    with _looking_at(model, seen.last_hidden_state) as patches:
        logits = model.text_decoder(torch.tensor([[0, 1]]), encoder_hidden_states=patches).logits
    return torch.cat([seen.last_hidden_state.flatten(), logits.flatten()])


def _snapshot(model: str, local_files_only: bool) -> Path:
    patterns = [*NEEDED, "*.index.json"]
    folder = snapshot_download(model, allow_patterns=patterns, local_files_only=local_files_only)
    return _complete(Path(folder))


def _complete(folder: Path) -> Path:
    for pattern in NEEDED:
        if not any(folder.glob(pattern)):
            raise UserError(
                f"{folder} has no {pattern}. blip.model needs a model and its processor as "
                "save_pretrained writes them."
            )
    return folder
