"""What the models that read images have in common."""

from collections.abc import Callable, Sequence

from lightning import LightningModule
from PIL.Image import Image
from torch import Tensor

from lightning_clip.data.datamodule import Batch

Output = Tensor | Sequence[str]
"""Vectors [B, D], or B texts."""


class ImageModule(LightningModule):
    """A frozen model whose `forward` maps uint8 pixels [B, 3, H, W] to one `Output` per cache."""

    preprocess: Callable[[Image], Tensor]
    """An RGB image to uint8 [3, H, W]. It runs in the workers, so it must be picklable."""

    def predict_step(self, batch: Batch | Tensor) -> Sequence[Output]:
        return self(batch if isinstance(batch, Tensor) else batch["pixels"])

    def unload(self) -> None:
        """Free the weights now. A Trainer's cycles of references outlast several further loads."""
        for name in dict(self.named_children()):
            delattr(self, name)
