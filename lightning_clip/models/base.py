"""What the LightningModules that read images have in common."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from lightning import LightningModule
from PIL.Image import Image
from torch import Tensor, nn

from lightning_clip.utils.errors import UserError, some

Output = Tensor | Sequence[str]
"""Vectors [B, D], or B texts."""

Images = Tensor | Sequence[Any] | Mapping[str, Any]
"""uint8 pixels [B, 3, H, W]: alone, first in a tuple or list, or under the key "images"."""


class ImageModule(LightningModule):
    preprocess: Callable[[Image], Tensor]
    """An RGB image to uint8 [3, H, W]. It runs in the workers, so it must be picklable."""

    _for_floats = ""  # what else to do, for the error

    def predict_step(self, batch: Images, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        return self(self.pixels_of(batch))

    def pixels_of(self, batch: Images) -> Tensor:
        """Floats are refused: nothing tells whether they run to 1, to 255, or are normalised."""
        pixels: Any = batch
        if isinstance(batch, Mapping):
            if (pixels := batch.get("images")) is None:
                raise UserError(f"The batch has {some(batch)}. Put the pixels under 'images'.")
        elif isinstance(batch, tuple | list) and batch:
            pixels = batch[0]
        if not isinstance(pixels, Tensor):
            found = f"of type {type(pixels).__name__}"
        elif pixels.dtype != torch.uint8 or pixels.ndim != 4 or pixels.shape[1] != 3:
            found = f"{pixels.dtype} {[*pixels.shape]}"
        else:
            return pixels
        raise UserError(
            f"The images are {found}, and not uint8 [B, 3, H, W]. Make each with the module's "
            f"preprocess, and stack them.{self._for_floats}"
        )

    def unload(self) -> None:
        """Free the weights now. A Trainer's cycles of references outlast several further loads."""
        for name in dict(self.named_children()):
            delattr(self, name)


class InFloat32(nn.Module):
    """A part of a model that follows it to another device, but not to another precision."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor) -> Tensor:
        return self.inner(x.float())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every move and cast of a module, or of one that holds it, comes through here."""

        def move(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        return super()._apply(move, recurse)


class Normalise(nn.Module):
    """pixel * scale + offset, for each channel."""

    colours: Tensor  # [2, 3]

    def __init__(self, scale: Sequence[float], offset: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("colours", torch.tensor([scale, offset]), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        scale, offset = self.colours[:, :, None, None]
        return torch.addcmul(offset, pixels, scale)
