"""Words for the two ends of a cue."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.config.run import Config
from lightning_clip.embedding.encoded import Encoded
from lightning_clip.finding.vocabulary import candidate_words


class Namer:
    """Embeds its words only when first asked for a name."""

    def __init__(self, data: Encoded, config: Config) -> None:
        self.data, self.config = data, config

    def ends(self, first: Tensor, second: Tensor) -> tuple[str, str]:
        """How the rows `first` look beside the rows `second` of their class, and the reverse.

        Two calls may give the same words, so a caller that needs unique names numbers them.
        """
        words, texts = self._vocabulary
        scores = texts @ self._direction(first, second)
        return words[int(scores.argmax())], words[int(scores.argmin())]

    @cached_property
    def _vocabulary(self) -> tuple[list[str], Tensor]:
        words = candidate_words(self.config.diagnose)
        texts = self.data.prompts.embed(words)
        return words, normalize(texts - texts.mean(0), dim=1)

    def _direction(self, first: Tensor, second: Tensor) -> Tensor:
        images = self.data.embeddings
        labels = [self.data.column("label", rows) for rows in (first, second)]
        gaps = [
            images[first[labels[0] == label]].mean(0) - images[second[labels[1] == label]].mean(0)
            for label in set(labels[0].tolist()) & set(labels[1].tolist())
        ]
        return torch.stack(gaps).mean(0) if gaps else images[first].mean(0) - images[second].mean(0)
