"""A pretrained image-text model, whichever library it comes from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL.Image import Image
from torch import Tensor, nn

from lightning_clip.config.run import ModelConfig
from lightning_clip.importing import import_quickly


@dataclass(frozen=True)
class Preprocessing:
    crop: Callable[[Image], Tensor]  # RGB -> uint8 [3, H, W]; picklable
    resolution: int
    scale: Sequence[float]  # [3]; the model takes pixel * scale + offset
    offset: Sequence[float]  # [3]


class Backbone(ABC):
    identity: dict[str, object]
    """Weights, architecture and preprocessing as JSON: all that embeddings depend on."""

    preprocessing: Preprocessing

    tolerates_bf16: bool = False
    """Whether bf16 is known to change under 1% of the predictions of this kind of image tower."""

    float32_layers: tuple[str, ...] = ()
    """The first layers of the image tower, if they stay in float32 at any precision."""

    @abstractmethod
    def image_tower(self) -> nn.Module:
        """A new frozen module from normalised pixels [B, 3, H, W] to features [B, D]."""

    @abstractmethod
    def encode_texts(self, texts: Sequence[str], device: torch.device) -> Tensor:
        """[T, D]. It is quickest on texts of like length."""

    @abstractmethod
    def fits(self, text: str) -> bool:
        """Whether the model reads the text to its end."""


def load_backbone(config: ModelConfig, cache_dir: Path) -> Backbone:
    """Only the library that has the model is imported."""
    if config.name.startswith("transformers:"):
        from lightning_clip.models.backbones.from_transformers import TransformersBackbone

        return TransformersBackbone(config.name.removeprefix("transformers:"), cache_dir)
    return import_quickly(f"{__package__}.from_open_clip").OpenClipBackbone(config, cache_dir)
