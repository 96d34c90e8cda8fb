"""The frozen image encoder."""

from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.config.run import ModelConfig, default_cache_dir
from lightning_clip.models.backbone import Backbone, load_backbone
from lightning_clip.models.base import ImageModule
from lightning_clip.utils.guest import as_guest


class ClipEncoder(ImageModule):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.tower = backbone.image_tower()
        self.takes_float32 = bool(backbone.float32_layers)
        self.preprocess = backbone.preprocessing.crop
        # Not a buffer, which would be rounded to bf16 along with the weights.
        self.normalisation = torch.tensor(
            [backbone.preprocessing.scale, backbone.preprocessing.offset]
        )
        self.freeze()

    @classmethod
    @as_guest()
    def from_pretrained(
        cls, name: str = "ViT-B-32", pretrained: str = "openai", trained_like: str | None = None
    ) -> Self:
        """The arguments are those of a config's `model`."""
        model = ModelConfig(name=name, pretrained=pretrained, trained_like=trained_like)
        return cls(load_backbone(model, default_cache_dir()))

    def forward(self, pixels: Tensor) -> tuple[Tensor]:  # uint8 [B, 3, H, W] -> unit rows [B, D]
        self.normalisation = self.normalisation.to(pixels.device)
        scale, offset = self.normalisation[:, :, None, None]
        inputs = torch.addcmul(offset, pixels.float(), scale)
        features = self.tower(inputs if self.takes_float32 else inputs.to(self.dtype))
        return (normalize(features.float(), dim=1),)
