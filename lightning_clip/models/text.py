"""Text embeddings, always in float32, through the cache."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.cache import Cache
from lightning_clip.console import progress
from lightning_clip.digests import digest
from lightning_clip.errors import UserError
from lightning_clip.models.backbones.base import Backbone

BATCH_SIZE = 64
CHUNK_SIZE = 64 * BATCH_SIZE  # texts per cache file


class TextEmbedder:
    """T texts -> unit rows [T, D] on the CPU."""

    def __init__(
        self, backbone: Backbone, cache_dir: Path, device: torch.device | str = "cpu"
    ) -> None:
        self.backbone = backbone
        self.cache = Cache(cache_dir, "texts", backbone.identity)
        self.device = torch.device(device)

    def __call__(self, texts: Sequence[str]) -> Tensor:
        keys = [_key(text) for text in texts]
        absent = {text for text, gone in zip(texts, self.cache.missing(keys), strict=True) if gone}
        new = sorted(absent, key=lambda text: (len(text), text))
        check_lengths(new, self.backbone)
        with progress("Embedding texts", len(new), "text", delay=5) as bar:
            for start in range(0, len(new), CHUNK_SIZE):
                chunk = new[start : start + CHUNK_SIZE]
                self.cache.append([_key(text) for text in chunk], self._encode(chunk).numpy())
                bar.update(len(chunk))
        return torch.from_numpy(self.cache.read_vectors(keys))

    @torch.no_grad()
    def _encode(self, texts: list[str]) -> Tensor:
        batches = [texts[start : start + BATCH_SIZE] for start in range(0, len(texts), BATCH_SIZE)]
        features = torch.cat([self.backbone.encode_texts(batch, self.device) for batch in batches])
        return normalize(features, dim=1).cpu()


def check_lengths(texts: Iterable[str], backbone: Backbone) -> None:
    """Tokenizers cut a long text in silence, which can make two prompts the same."""
    for text in texts:
        if not backbone.fits(text):
            raise UserError(f"This prompt is too long for the model. Shorten it: {text!r:.200}")


def _key(text: str) -> str:
    return digest(text.encode(errors="backslashreplace"))
