"""A pretrained image-text model, whichever library it comes from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from lightning_clip.config.run import ModelConfig, Precision
from lightning_clip.data.decoding import AsStored
from lightning_clip.models.fast import Swaps
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.importing import import_large
from lightning_clip.utils.versions import DECODING_VERSION, EARLIER_DECODING


@dataclass(frozen=True)
class Preprocessing:
    crop: Callable[[Image], Tensor]  # RGB -> uint8 [3, H, W]; picklable
    scale: Sequence[float]  # [3]; the model takes pixel * scale + offset
    offset: Sequence[float]  # [3]
    library_crop: Callable[[Image], Tensor] | None = None  # where `crop` is a quicker one of ours


def linear_form(mean: Sequence[float], std: Sequence[float]) -> tuple[list[float], list[float]]:
    """The scale and offset of (pixel / 255 - mean) / std."""
    return [1 / (255 * s) for s in std], [-m / s for m, s in zip(mean, std, strict=True)]


class Backbone(ABC):
    name: str  # for messages

    identity: dict[str, object]
    """Weights, architecture and preprocessing as JSON: all that image embeddings depend on."""

    text_identity: dict[str, object]
    """What a text's embedding depends on besides `identity` and its tokens."""

    preprocessing: Preprocessing

    decoding: int = DECODING_VERSION
    """The version of the way from a file to pixels."""

    max_tokens: int  # of one text

    vocabulary_size: int  # rows in the model's table of token embeddings

    tolerates: tuple[Precision, ...] = ()
    """Those known to change under 1% of this kind of image tower's predictions, quickest first."""

    swaps: Swaps | None = None
    """The fast path of this kind of image tower."""

    has_int8: bool = False
    """Whether an `Int8Tower` can be made of what `swaps` gives."""

    float32_layers: tuple[str, ...] = ()
    """The first layers of the image tower, if `swaps` keeps them in float32 at any precision."""

    arguments: tuple[object, ...]  # of `load_backbone`

    def __reduce__(self) -> tuple[Any, ...]:
        """Other ranks are sent the way to load it, not its weights."""
        return load_backbone, self.arguments

    @abstractmethod
    def image_tower(self) -> nn.Module:
        """A new stock module, frozen, from normalised pixels [B, 3, H, W] to features [B, D]."""

    @abstractmethod
    def encode_texts(self, texts: Sequence[str], device: torch.device) -> Tensor:
        """[T, D]. It is quickest on texts of like length."""

    @abstractmethod
    def tokenize(self, text: str) -> list[int]:
        """The tokens that the model reads, neither padded nor cut."""


def load_backbone(
    config: ModelConfig, cache_dir: Path | None, fitted_on: dict[str, Any] | None = None
) -> Backbone:
    """Only the library that has the model is imported.

    `fitted_on` is a classifier's `identity`, which says what a checkpoint file does not.
    Without a `cache_dir`, nothing is written.
    """
    if fitted_on is None:
        _refuse_unused(config)
    if config.name.startswith("transformers:"):
        from lightning_clip.models.from_transformers import TransformersBackbone

        backbone = TransformersBackbone(config.name.removeprefix("transformers:"), cache_dir)
    else:
        module = import_large(f"{__package__}.from_open_clip")
        backbone = module.OpenClipBackbone(config, cache_dir, fitted_on)
    backbone.arguments = config, cache_dir, fitted_on
    if fitted_on is not None and "decoding" not in fitted_on:
        _keep_earlier_pixels(backbone)
    return backbone


def _keep_earlier_pixels(backbone: Backbone) -> None:
    """Up to 0.4.0, colour profiles were ignored, and the model's library did the resizing."""
    steps = backbone.preprocessing
    backbone.preprocessing = replace(steps, crop=AsStored(steps.library_crop or steps.crop))
    backbone.decoding = EARLIER_DECODING


def as_fitted_on(identity: dict[str, object]) -> dict[str, object]:
    """What a new classifier keeps of its backbone."""
    return identity | {"decoding": DECODING_VERSION}


def _refuse_unused(config: ModelConfig) -> None:
    """Whoever sets these options means another model than the one that would load."""
    has_weights = config.name.startswith(("transformers:", "hf-hub:", "local-dir:"))
    is_file = Path(config.pretrained).is_file()
    if has_weights and is_file:
        raise UserError(
            f"model.pretrained: {config.pretrained} would not be used, since {config.name} brings "
            "its own weights. Put yours in their place in a copy of its folder, and name that."
        )
    if config.trained_like and not is_file:
        raise UserError(
            "model.trained_like is for a checkpoint file, and model.pretrained names none: "
            f"{config.pretrained}. Name your file there, or set model.trained_like to null."
        )
