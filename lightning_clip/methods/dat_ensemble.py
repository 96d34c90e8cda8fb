"""DAT with the density averaged over random reference sets, so that rounding does not steer it."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from lightning_clip.config.methods import DatEnsembleSettings
from lightning_clip.methods.base import Pool
from lightning_clip.methods.dat import Dat
from lightning_clip.methods.parts.sampling import generator


@dataclass
class DatEnsemble(DatEnsembleSettings, Dat):
    fixed: ClassVar[tuple[str, ...]] = ("pool", "sets")

    def choose(self, pool: Pool, rows: Tensor) -> Tensor:
        """Set after set. The draws do not look at the embeddings."""
        source = generator(pool.seed)
        draws = [torch.randperm(len(rows), generator=source)[: self.n] for _ in range(self.sets)]
        return rows[torch.cat(draws)]

    def keep(self, embeddings: Tensor, chosen: Tensor) -> None:
        distinct, self.picks = chosen.unique(return_inverse=True)  # sets overlap
        self.bank = embeddings[distinct]

    def references(self) -> Tensor:
        return self.bank

    def reference_sets(self) -> list[Tensor]:
        groups = [picks for picks in self.picks.split(self.sizes) if len(picks)]
        return [self.bank[picks[: self.n]] for group in groups for picks in group.chunk(self.sets)]

    def by_group(self, scores: Tensor) -> Tensor:
        geometric_means = scores.unflatten(1, (-1, self.sets)).log().mean(2).exp()
        return super().by_group(geometric_means)
