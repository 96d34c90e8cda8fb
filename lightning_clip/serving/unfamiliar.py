"""Which images lie outside the training data: those that are far from their nearest centres.

1. A centre is the mean of five similar pictures. No picture is in two centres.
2. An image is familiar if one of its nearest centres is within that centre's limit. With equal
   limits, that is a threshold on `sphere_knn`'s "knn" density at k = 1.
3. Each training image is measured too, without the centres that its unit is in. The limit lies a
   little beyond nearly all of them.
4. A centre whose pictures lie far apart, and farther still from the ordinary ones, stands for a
   rare and varied kind of image, and gets a wider limit.

No label is used, so a rare group is protected whether or not anybody has named it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.methods.parts.rows import by_blocks, generator
from lightning_clip.serving.parts import Part
from sphere_knn import DensityIndex

MEMBERS = 5  # pictures in a centre
NEIGHBOURS = 4  # centres within whose limits an image may lie
MIN_PICTURES = MEMBERS * (NEIGHBOURS + 1)
SAMPLE = 4096  # images that the centres are made from
# The limit: the distance that this share exceeds, plus so many interquartile ranges.
TAIL, MARGIN = 0.01, 0.5
ORDINARY = 0.9  # the share of the centres, tightest first, that count as ordinary
WIDER = 1.4  # a rare kind's limit, over its pictures' typical distance
# Two images count as one picture within this share of the usual distance between two, and always
# within the second distance, which is several times what bf16 moves an embedding by.
SAME_SHARE, SAME_DISTANCE = 0.25, 0.05


@dataclass(frozen=True)
class Unfamiliar(Part):
    centres: Tensor  # [R, D], float16
    limits: Tensor  # [R], distances between unit vectors
    usual_share: float  # of the held-out training images, that were flagged

    @classmethod
    def fit(cls, embeddings: Tensor, units: Tensor, rows: Tensor, seed: int) -> Self | None:
        """On the `rows` of embeddings [N, D] and units [N]. None if they show too few pictures."""
        if len(rows) < MIN_PICTURES:
            return None
        rows, drawn = _sample(embeddings, rows, seed)
        points, units = embeddings[rows], units[rows].unique(return_inverse=True)[1]
        if units.max() + 1 < 2 * MEMBERS:  # such as cameras: too few to fill centres and hold out
            units = torch.arange(len(rows))
        cosines = points @ points.T
        same = max(SAME_SHARE * float(_distance(cosines.mean())), SAME_DISTANCE)
        originals = _originals(cosines.numpy(), 1 - same**2 / 2)
        members = _gather(cosines, originals, units.numpy())
        centres = normalize(points[members].sum(1), dim=1)

        distances = _distance(points @ centres.T)  # [n, R]
        is_safe = distances.amin(0) > same / 2  # a mean may fall on an image, as along a video
        if len(centres):
            # The most redundant goes too. Else the pool's mean, which some methods keep, less all
            # the centres could leave just the one picture that is in none.
            is_safe[(centres @ centres.T).fill_diagonal_(-1).amax(1).argmax()] = False
        centres, members, distances = centres[is_safe], members[is_safe], distances[:, is_safe]
        if len(centres) < NEIGHBOURS:
            return None
        is_in = torch.zeros(len(rows), len(centres), dtype=torch.bool)  # [unit, R]
        is_in[units[members], torch.arange(len(centres))[:, None]] = True
        distances.masked_fill_(is_in[units], torch.inf)
        near, nearest = distances.topk(NEIGHBOURS, largest=False)
        counted = torch.from_numpy(originals[:drawn])
        counted = counted[near[counted, 0].isfinite()]  # a large unit may be in every centre
        if len(counted) < 2 * MEMBERS:
            return None

        limits = _widened(_limit(near[counted, 0]), points[members], distances[members])
        is_flagged = (near > limits[nearest]).all(1)
        return cls(centres.half(), limits, float(is_flagged[counted].double().mean()))

    def __call__(self, embeddings: Tensor) -> Tensor:
        """Unit rows [N, D] -> [N], True for an unfamiliar image."""
        if torch.compiler.is_exporting():  # the kernel is no ONNX operator
            cosines, nearest = (embeddings @ normalize(self.centres.float()).T).topk(NEIGHBOURS)
            near = _distance(cosines)
        else:  # Triton would compile, and so write files
            near, nearest = (x[:, 0] for x in self._index.neighbors(embeddings, backend="torch"))
        return (near > self.limits[nearest]).all(1)

    @cached_property
    def _index(self) -> DensityIndex:
        return DensityIndex([self.centres], k=NEIGHBOURS, metric="chord")


def _distance(cosines: Tensor) -> Tensor:
    return (2 - 2 * cosines).clamp_min(0).sqrt()


def _sample(embeddings: Tensor, rows: Tensor, seed: int) -> tuple[Tensor, int]:
    """Up to SAMPLE rows, and how many of the first were drawn at random.

    Chance would miss a rare group of a large pool, so the last are those least like the others.
    """
    rows = rows[torch.randperm(len(rows), generator=generator(seed))]
    if len(rows) <= SAMPLE:
        return rows, len(rows)
    drawn, others = rows[: 3 * SAMPLE // 4], rows[3 * SAMPLE // 4 :]
    landmarks = embeddings[drawn[: SAMPLE // 16]]
    likeness = by_blocks(
        lambda some: (embeddings[some] @ landmarks.T).amax(1), others, width=max(landmarks.shape)
    )
    unlike = others[likeness.topk(SAMPLE - len(drawn), largest=False).indices]
    return torch.cat([drawn, unlike]), len(drawn)


def _originals(cosines: np.ndarray, limit: float) -> np.ndarray:
    """[n]: the first row that shows the same picture as each."""
    originals = np.full(len(cosines), -1)
    for row in range(len(cosines)):
        if originals[row] < 0:
            originals[(cosines[row] > limit) & (originals < 0)] = row
    return originals


def _gather(cosines: Tensor, originals: np.ndarray, units: np.ndarray) -> Tensor:
    """[R, MEMBERS] rows: an image and the nearest that are still free, each of another unit.

    The most crowded go first, so that no stray image breaks up a small group.
    """
    is_free = originals == np.arange(len(originals))
    crowding = cosines.topk(MEMBERS).values[:, -1]
    found = []
    for first in crowding.argsort(descending=True, stable=True).tolist():
        if not is_free[first]:
            continue
        likeness = np.where(is_free, cosines[first].numpy(), -np.inf)
        members: list[np.intp] = []
        while len(members) < MEMBERS and likeness[nearest := likeness.argmax()] > -np.inf:
            members.append(nearest)
            likeness[units == units[nearest]] = -np.inf
        if len(members) < MEMBERS:
            break
        is_free[members] = False
        found.append(members)
    return torch.tensor(np.reshape(found, (-1, MEMBERS)), dtype=torch.int64)


def _limit(distances: Tensor) -> Tensor:
    """It never rests on the one farthest image, which may be a stray."""
    far = distances.topk(max(round(TAIL * len(distances)), 2)).values[-1]
    return far + MARGIN * (distances.quantile(0.75) - distances.quantile(0.25))


def _widened(limit: Tensor, members: Tensor, held_out: Tensor) -> Tensor:
    """[R] limits, from the centres' pictures [R, MEMBERS, D] and their distances [R, MEMBERS, R].

    A few strays also make a loose centre, but lie hardly farther from the ordinary ones than from
    each other. So no limit is widened beyond that distance.
    """
    fellows = normalize(members.sum(1, keepdim=True) - members, dim=2)
    spreads = _distance((members * fellows).sum(2)).minimum(held_out.amin(2))  # [R, MEMBERS]
    is_loose = spreads.amax(1) > spreads.amax(1).quantile(ORDINARY)
    apart = held_out.masked_fill(is_loose, torch.inf).amin(2).median(1).values
    return apart.minimum(WIDER * spreads.median(1).values).clamp_min(limit)
