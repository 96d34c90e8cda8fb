"""A saved classifier and its image encoder, kept in memory for a program that serves them."""

from collections.abc import Iterable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from lightning_clip.config.load import load_config
from lightning_clip.data.batches import CPU_BATCH_SIZE, GPU_BATCH_SIZE, MAX_WORKERS
from lightning_clip.embedding import hardware
from lightning_clip.embedding.passes import refuse_nan
from lightning_clip.methods.base import Queries
from lightning_clip.models.backbone import load_backbone
from lightning_clip.models.clip import ClipEncoder
from lightning_clip.serving.classifier import Classifier
from lightning_clip.serving.decisions import as_asked, decide
from lightning_clip.serving.inputs import OneImage, each_image, pixels_of
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.guest import as_guest, exact_convolutions, inferring
from lightning_clip.utils.launchers import own_cores

DTYPES = {"32-true": torch.float32, "bf16-true": torch.bfloat16, "16-true": torch.float16}


class Predictor:
    """Images in, a table out. A call changes nothing, here or on disk, so threads may share one."""

    @as_guest()
    def __init__(self, classifier: Classifier, **options: Any) -> None:
        """`options` are a config's `model`, `trainer`, `data.batch_size` and `decisions`."""
        classifier.check_embeddings_suffice()
        config = classifier.config_with(load_config(None, options))
        _refuse_unused(options)
        classifier = as_asked(classifier, config.decisions)
        self.device, *others = hardware.devices(config.trainer)
        if others and config.trainer.devices != "auto":
            raise UserError("trainer.devices: a Predictor uses one device. Load one for each.")
        backbone = load_backbone(config.model, None, classifier.backbone)
        classifier.check_backbone(backbone.identity)

        fast_path = config.trainer.fast_path
        self.precision = hardware.precision(config.trainer, backbone)
        # Made from a backbone, an encoder has its fast path at once, and no twin to keep up.
        self.encoder = ClipEncoder(backbone, fast_path, self.precision == "int8")
        self.encoder.to(self.device, DTYPES[hardware.of_floats(self.precision)])
        self.classifier = classifier.to(self.device)
        usual = CPU_BATCH_SIZE if self.device.type == "cpu" else GPU_BATCH_SIZE
        self.batch_size = config.data.batch_size or usual
        self._threads = min(own_cores(), MAX_WORKERS)
        self(Image.new("RGB", (64, 64)))  # all that is built on first use, before threads meet

    @classmethod
    def load(cls, folder: str | Path, **options: Any) -> Self:
        """From OUTPUT_DIR/classifiers/METHOD."""
        return cls(Classifier.load(folder), **options)

    @property
    def classes(self) -> list[str]:
        return self.classifier.classes

    def __call__(self, images: OneImage | Iterable[OneImage]) -> pd.DataFrame:
        """A row for each image, in their order: `prediction`, and `score:CLASS` for each class."""
        return decide(self.classifier, map(self._embed, self._batches(images)))

    def _batches(self, images: OneImage | Iterable[OneImage]) -> Iterator[list[Tensor]]:
        """Only one batch of images is taken from the caller and decoded at a time."""
        each = each_image(images)
        numbered = enumerate(each)
        # An iterator may reuse or close an image as it gives the next, so it gets no threads.
        is_parallel = self._threads > 1 and isinstance(each, Sized) and len(each) > 1
        with ThreadPoolExecutor(self._threads) as threads:
            apply = threads.map if is_parallel else map
            while batch := list(apply(self._pixels, islice(numbered, self.batch_size))):
                yield batch

    def _pixels(self, numbered: tuple[int, object]) -> Tensor:
        with inferring():
            return pixels_of(*numbered, self.encoder.preprocess)

    def _embed(self, pixels: list[Tensor]) -> Queries:
        with inferring(), exact_convolutions() if self.device.type == "cuda" else nullcontext():
            return Queries(refuse_nan(self.encoder(torch.stack(pixels).to(self.device))))


def _refuse_unused(options: dict[str, Any]) -> None:
    unused = [name for name in options if name not in ("model", "trainer", "data", "decisions")]
    unused += [f"data.{name}" for name in dict(options.get("data") or {}) if name != "batch_size"]
    if unused:
        raise UserError(
            f"A Predictor has no use for {unused[0]}. It takes model, trainer, data.batch_size "
            "and decisions.class_shares."
        )
