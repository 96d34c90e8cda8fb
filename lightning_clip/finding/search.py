"""Sorting images into the groups on which methods fail, by rules learnt from other images.

A group is a cluster of the embeddings, and never merely "the images that were wrong".

1. Deal the scored images into folds. For each fold, list the clear splits of all the other images.
2. A split that every fold's list holds is a *cut*. Each image gets its side from its own fold's
   rule, which never saw it. Search again on each side.
3. Apply a cut to a class if, without any one fold, some method's errors differ between the sides.
"""

import math
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.methods.base import UNKNOWN
from lightning_clip.methods.parts.cues import MIN_ROWS, clusters, components
from lightning_clip.methods.parts.rows import (
    by_blocks,
    even_rows,
    random_rows,
    stratified_folds,
    within,
)

# The search
FOLDS = 3
DIMENSIONS = 128  # principal components that it works in
TAUGHT = 3000  # rows that one rule is learnt from, at most
ENOUGH = 1000  # with fewer scored rows, those of other splits make up the number
CLASS_ROWS = 300  # what a class needs of TAUGHT; the classes that do not fit are not searched
ERROR_STARTS = 4
MAX_CUTS = 5

# The tests. Gaps are in standard deviations, and evidence is in nats.
CLEAR_GAP = 5.0
FAINT_GAP = 4.3  # enough for a first cut across which errors differ
MIN_AGREEMENT = 0.75  # the correlation at which two folds have found the same split
FIRST_EVIDENCE = 2.0
LATER_EVIDENCE = 4.0
MIN_EFFECT = 0.005  # for each image of the smaller side; about 90% against 85%
MIN_SIDE = 5  # scored images of a class on each side
MIN_PLAIN_SIDE = 20  # the same, for a first cut that is shown although errors do not differ

# What can be read
FEW_CLASSES = 4  # up to here, such a cut is shown
MAX_GROUPS = 16


@dataclass(frozen=True)
class Sorting:
    """J cuts, and the classes that each applies to."""

    sides: Tensor  # [N, J]: 0 or 1; UNKNOWN for an image that the cut does not reach
    applies: Tensor  # [C, J]

    def parts(self, label: int) -> Tensor:
        """[N]: for the images of every class, the part that this class's cuts would put them in."""
        digits = self.sides[:, self.applies[label]] + 1
        return (digits * 3 ** torch.arange(digits.shape[1])).sum(1)

    @property
    def share_shown(self) -> float:
        """Of the pairs of a class and a cut, among which the errors chose."""
        return float(self.applies.float().mean()) if self.applies.any() else 1.0


@dataclass(frozen=True)
class _Images:
    rows: Tensor  # [n], of all N
    points: Tensor  # [n, d]
    labels: Tensor  # [n]
    folds: Tensor  # [n], UNKNOWN for those of other splits
    errors: Tensor  # [n, M], 0 or 1
    weights: Tensor  # [n]: a unit's images share a weight of 1; 0 for those of other splits

    def __getitem__(self, kept: Tensor) -> Self:
        return type(self)(*(getattr(self, field.name)[kept] for field in fields(self)))


@dataclass(frozen=True)
class _Cut:
    sides: Tensor  # [n]
    gap: float
    evidence: Tensor  # [C], that errors differ between the sides, beyond what is needed

    @property
    def merit(self) -> float:
        """Mostly its clearness: the errors alone would favour images near the class boundary."""
        return self.gap + math.log1p(max(float(self.evidence.max()), 0))


def sort_images(
    embeddings: Tensor,  # [N, D]
    labels: Tensor,  # [N]; images with a blank are passed over
    units: Tensor,  # [N]
    scored: Tensor,  # [N], whether an image is of the scored split
    errors: Tensor,  # [N, M], whether each method was wrong; read for scored images alone
    prompts: Tensor,  # [C, D], which help to tell a cluster from wrong labels
    seed: int = 0,
) -> Sorting:
    scored = scored & (labels != UNKNOWN)
    if scored.sum() < MIN_ROWS:
        return Sorting(labels.new_zeros(len(labels), 0), scored.new_zeros(len(prompts), 0))
    rows = _searched_rows(labels, units, scored, errors, seed)
    basis = components(embeddings[rows[random_rows(len(rows), TAUGHT, seed)]], DIMENSIONS)
    points = by_blocks(lambda block: embeddings[block] @ basis, rows, width=embeddings.shape[1])
    own = rows[scored[rows]]
    folds, weights = torch.full_like(labels, UNKNOWN), torch.zeros(len(labels))
    folds[own] = stratified_folds(labels[own], units[own], FOLDS, seed)
    _, unit, sizes = units[own].unique(return_inverse=True, return_counts=True)
    weights[own] = 1 / sizes[unit]

    waiting = [
        _Images(rows, points, labels[rows], folds[rows], errors[rows].float(), weights[rows])
    ]
    sides = torch.full((len(labels), MAX_CUTS), UNKNOWN)
    evidence = torch.empty(len(prompts), MAX_CUTS)
    count = 0
    while waiting and count < MAX_CUTS:
        images = waiting.pop(0)
        if cut := _best_cut(images, prompts @ basis, count == 0, seed):
            sides[images.rows, count], evidence[:, count] = cut.sides, cut.evidence
            waiting += [images[cut.sides == side] for side in (0, 1)]
            count += 1
    return _pruned(sides[:, :count], evidence[:, :count], labels, scored)


def _searched_rows(
    labels: Tensor, units: Tensor, scored: Tensor, errors: Tensor, seed: int
) -> Tensor:
    """Of many large classes, those whose images are most evenly right and wrong."""
    classes, strata, sizes = labels[scored].unique(return_inverse=True, return_counts=True)
    spread = within(errors[scored].float(), strata).square().sum(1)
    order = (strata.bincount(spread) / sizes).argsort(descending=True, stable=True)
    searched = torch.isin(
        labels, classes[order][sizes[order].clamp_max(CLASS_ROWS).cumsum(0) <= TAUGHT]
    )
    own = (searched & scored).nonzero().flatten()
    others = (searched & ~torch.isin(units, units[scored])).nonzero().flatten()
    if len(others) and len(own) < ENOUGH:
        return torch.cat([own, others[even_rows(labels[others], ENOUGH - len(own), seed)]])
    return own


def _best_cut(images: _Images, prompts: Tensor, is_first: bool, seed: int) -> _Cut | None:
    """The best of the splits that are found without each of the folds in turn."""
    if (images.folds != UNKNOWN).sum() < MIN_ROWS:
        return None
    cuts = _proposals(images, 0, prompts, is_first, seed)
    for fold in range(1, FOLDS):
        again = _proposals(images, fold, prompts, is_first, seed) if cuts else []
        cuts = [both for cut in cuts if (both := _confirmed(cut, again, images, fold))]
    return max(cuts, key=lambda cut: cut.merit, default=None)


def _proposals(
    images: _Images, fold: int, prompts: Tensor, is_first: bool, seed: int
) -> list[_Cut]:
    """What the images outside this fold suggest."""
    outside = (images.folds != fold).nonzero().flatten()
    if len(outside) < MIN_ROWS:
        return []
    taught = outside[even_rows(images.labels[outside], TAUGHT, seed)]
    hints = _towards_errors(images[taught[images.weights[taught] > 0]])
    min_gap = FAINT_GAP if is_first else CLEAR_GAP
    # Each class and each method is one more chance for errors to differ by luck.
    chances = len(prompts) * images.errors.shape[1]
    needed = (FIRST_EVIDENCE if is_first else LATER_EVIDENCE) + math.log(chances)
    cuts = []
    for sides, gap in clusters(images.points, images.labels, taught, prompts, hints, min_gap):
        sizes = _smaller_sides(sides, images.labels, images.folds != UNKNOWN, len(prompts))
        evidence = _evidence(images, sides, images.folds != fold, len(prompts))
        evidence -= (MIN_EFFECT * sizes).clamp_min(needed)
        evidence[sizes < MIN_SIDE] = -torch.inf
        if evidence.max() > 0 or (gap > CLEAR_GAP and sizes.max() >= MIN_PLAIN_SIDE):
            cuts.append(_Cut(sides, gap, evidence))
    return cuts


def _confirmed(cut: _Cut, again: list[_Cut], images: _Images, fold: int) -> _Cut | None:
    """The cut, with this fold's images sorted by the split among `again` that is the same one."""
    if not again:
        return None
    sides = torch.stack([cut.sides, *(other.sides for other in again)], 1).float()
    centred = normalize(within(sides, images.labels.unique(return_inverse=True)[1]), dim=0)
    agreement = centred[:, 0] @ centred[:, 1:]
    best = int(agreement.abs().argmax())
    if agreement[best].abs() < MIN_AGREEMENT:
        return None
    same = again[best]
    own = same.sides if agreement[best] > 0 else 1 - same.sides
    return _Cut(
        torch.where(images.folds == fold, own, cut.sides),
        (cut.gap * fold + same.gap) / (fold + 1),
        cut.evidence.minimum(same.evidence),
    )


def _towards_errors(images: _Images) -> Tensor:
    """[d, K]: from a class's hits to its errors, for the classes where they lie furthest apart."""
    classes, strata = images.labels.unique(return_inverse=True)
    errors = within(images.errors.mean(1), strata)
    pulls = images.points.new_zeros(len(classes), images.points.shape[1])
    pulls.index_add_(0, strata, errors[:, None] * images.points)
    return pulls[pulls.norm(dim=1).argsort(descending=True, stable=True)[:ERROR_STARTS]].T


def _evidence(images: _Images, sides: Tensor, counted: Tensor, classes: int) -> Tensor:
    """[C]: the log likelihood that any one method gains from an error rate for each side."""
    outcomes = torch.stack([images.errors, 1 - images.errors], 2)  # [n, M, 2]
    counts = outcomes.new_zeros(classes * 2, *outcomes.shape[1:])
    counts.index_add_(
        0, images.labels * 2 + sides, outcomes * (images.weights * counted)[:, None, None]
    )
    counts = counts.unflatten(0, (classes, 2)).double()  # [C, side, M, outcome]

    def likelihood(counts: Tensor) -> Tensor:
        return torch.xlogy(counts, normalize(counts, p=1, dim=-1)).sum(-1)

    return (likelihood(counts).sum(1) - likelihood(counts.sum(1))).amax(1).float()


def _smaller_sides(sides: Tensor, labels: Tensor, counted: Tensor, classes: int) -> Tensor:
    """[C]: how many of each class's `counted` images are on its rarer side."""
    cells = (labels * 2 + sides)[counted & (sides != UNKNOWN)]
    return cells.bincount(minlength=classes * 2).view(classes, 2).amin(1)


def _pruned(sides: Tensor, evidence: Tensor, labels: Tensor, scored: Tensor) -> Sorting:
    """Apply the cuts with the most evidence [C, J] first, while the groups are few enough."""
    classes, cuts = evidence.shape
    wanted = evidence > 0
    if cuts and len(labels[scored].unique()) <= FEW_CLASSES:
        wanted[:, 0] |= _smaller_sides(sides[:, 0], labels, scored, classes) >= MIN_PLAIN_SIDE
    sorting = Sorting(sides, torch.zeros_like(wanted))
    groups: dict[int, int] = {}
    for label, cut in wanted.nonzero()[
        evidence[wanted].argsort(descending=True, stable=True)
    ].tolist():
        sorting.applies[label, cut] = True
        sizes = sorting.parts(label)[scored & (labels == label)].unique(return_counts=True)[1]
        if sizes.min() >= MIN_SIDE and sum((groups | {label: len(sizes)}).values()) <= MAX_GROUPS:
            groups[label] = len(sizes)
        else:
            sorting.applies[label, cut] = False
    return sorting
