"""Image-text models that only transformers has, such as ALIGN and AltCLIP."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import AutoModel, AutoProcessor
from transformers.utils import cached_file

from lightning_clip.errors import UserError
from lightning_clip.models.backbones.base import Backbone, Preprocessing
from lightning_clip.models.weights import digest_weights, fetch


class TransformersBackbone(Backbone):
    def __init__(self, name: str, cache_dir: Path) -> None:
        self.name = name
        self.model = self._load()
        processor = fetch(name, partial(AutoProcessor.from_pretrained, name))
        self.tokenizer = processor.tokenizer
        self.max_tokens = min(
            self.tokenizer.model_max_length, self.model.config.text_config.max_position_embeddings
        )
        self.preprocessing = _preprocessing(processor.image_processor)
        config = Path(fetch(name, partial(cached_file, name, "config.json")) or "")
        weights = [*config.parent.glob("*.safetensors")] or [*config.parent.glob("*.bin")]
        self.identity = {
            "weights": digest_weights([config, *weights], cache_dir),
            "preprocessing": json.loads(processor.image_processor.to_json_string()),
        }

    def image_tower(self) -> nn.Module:
        return _ImageTower(self._load())

    def encode_texts(self, texts: Sequence[str], device: torch.device) -> Tensor:
        # SigLIP pools its last position, so it must see the padding that it was trained with.
        is_fixed = "siglip" in self.model.config.model_type
        tokens = self.tokenizer(
            list(texts),
            padding="max_length" if is_fixed else "longest",
            max_length=self.max_tokens if is_fixed else None,
            return_tensors="pt",
        )
        return self.model.to(device).get_text_features(**tokens.to(device)).pooler_output

    def fits(self, text: str) -> bool:
        return len(self.tokenizer(text, verbose=False).input_ids) <= self.max_tokens

    def _load(self) -> Any:
        load = partial(AutoModel.from_pretrained, dtype=torch.float32, output_loading_info=True)
        model, report = fetch(self.name, partial(load, self.name))
        if not (hasattr(model, "get_image_features") and hasattr(model, "get_text_features")):
            raise UserError(f"{self.name} does not embed both images and texts. Choose another.")
        if report["missing_keys"]:
            raise UserError(f"{self.name} lacks weights, such as {min(report['missing_keys'])}.")
        return model.eval().requires_grad_(False)


class _ImageTower(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        model.text_model = None
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model.get_image_features(pixel_values=pixels).pooler_output


def _pixels(processor: Any, image: Image.Image, **options: bool) -> Tensor:
    return processor(image, return_tensors="pt", **options).pixel_values[0]


def _crop(processor: Any, image: Image.Image) -> Tensor:
    # include_top is ALIGN's second normalisation.
    raw = dict.fromkeys(("do_rescale", "do_normalize", "include_top"), False)
    options = {name: off for name, off in raw.items() if hasattr(processor, name)}
    return _pixels(processor, image, **options).to(torch.uint8)


def _preprocessing(processor: Any) -> Preprocessing:
    """Each processor normalises in its own way, but all linearly, so two colours tell how."""
    black, white = (_pixels(processor, Image.new("RGB", (64, 64), c)) for c in ("black", "white"))
    _, height, width = black.shape
    offset, top = black[:, height // 2, width // 2], white[:, height // 2, width // 2]
    return Preprocessing(
        crop=partial(_crop, processor),
        resolution=max(height, width),
        scale=((top - offset) / 255).tolist(),
        offset=offset.tolist(),
    )
