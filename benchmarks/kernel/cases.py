"""The shapes that are measured, and the data that fills them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sphere_knn import Estimator, Mode, reference


@dataclass(frozen=True)
class Shape:
    count: int
    groups: int
    size: int
    dim: int
    k: int
    estimator: Estimator = "slof"  # "knn" for large groups, whose reference fit would take hours

    def __str__(self) -> str:
        return f"{self.count:,} x {self.groups} x {self.size:,}, d={self.dim}, k={self.k}"


# Throughput shapes first, then latency, then odd ones that nothing was tuned on.
SHAPES = {
    "cpu": [
        Shape(20_000, 4, 128, 512, 10),
        Shape(2_000, 310, 50, 512, 30),
        Shape(1_000, 1, 30_000, 512, 10, "knn"),
        Shape(1, 4, 128, 512, 10),
        Shape(256, 4, 128, 512, 10),
        Shape(7_001, 13, 77, 384, 7),
        Shape(3_333, 3, 700, 1_000, 25),
        Shape(600, 2, 9_001, 768, 5, "knn"),
        Shape(500, 1, 2_000, 512, 10),
        Shape(1, 1, 30_000, 512, 10, "knn"),
    ],
    "cuda": [
        Shape(1_000_000, 4, 128, 768, 10),
        Shape(100_000, 310, 50, 768, 30),
        Shape(100_000, 1, 100_000, 768, 10, "knn"),
        Shape(1, 4, 128, 768, 10),
        Shape(256, 4, 128, 768, 10),
        Shape(70_001, 13, 77, 384, 7),
        Shape(33_333, 3, 700, 1_000, 25),
    ],
    "rehearsal": [
        Shape(70, 1, 128, 64, 4),
        Shape(70, 2, 50, 64, 5),
        Shape(70, 1, 200, 64, 3, "knn"),
        Shape(1, 1, 130, 40, 17),
    ],
}


@dataclass(frozen=True)
class Case:
    shape: Shape
    queries: Tensor  # [N, d]
    references: list[Tensor]

    @classmethod
    def draw(cls, shape: Shape, device: torch.device, spread: float = 0.7) -> "Case":
        """Seeded clusters around one direction, as image embeddings lie."""
        generator = torch.Generator(device).manual_seed(0)

        def around(centre: Tensor | float, rows: int, width: float) -> Tensor:
            noise = torch.randn(rows, shape.dim, generator=generator, device=device)
            return normalize(noise.mul_(width / shape.dim**0.5).add_(centre), dim=1)

        centre = around(0.0, 1, 1.0)
        groups = [
            around(mean, shape.size, spread) for mean in around(centre, shape.groups, spread / 2)
        ]
        return cls(shape, around(centre, shape.count, spread), groups)

    def check(self, name: str, scores: Tensor, mode: Mode) -> None:
        """Stop unless a sample of `scores` [N, G] agrees with the float64 reference."""
        shape = self.shape
        rows = torch.linspace(0, shape.count - 1, min(shape.count, 24)).long()
        groups = sorted({0, shape.groups // 2, shape.groups - 1})
        agrees = reference.admits(
            scores.to(self.queries.device)[rows][:, groups],
            self.queries[rows],
            [self.references[group] for group in groups],
            shape.k,
            "tangent",
            shape.estimator,
            reference.SQUARED_ERROR[mode],
        )
        if not (agrees.all() and scores.isfinite().all()):
            raise SystemExit(f"{name} ({mode}) disagrees with the float64 reference on {shape}.")
