"""Finding spurious cues from embeddings and class labels alone.

A cue, such as the background, splits the classes into two clusters along one shared direction, in
shares that differ between the classes. An *exception* is an image on the side that is rare in its
class, such as a waterbird on land. The exceptions show whether a split can be trusted.

1. From each of several rough directions, sort the images into two sides, learn what tells the sides
   apart within a class, and sort again.
2. Keep the split that says most about the class, among those that pass the tests.
3. Search again on each side, which finds further values and further cues.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.methods.base import UNKNOWN
from lightning_clip.methods.parts.rows import SAMPLE, even_rows, means, within

# The search
MAX_VALUES = 8
MIN_ROWS = 30
DIMENSIONS = 256  # principal components that the search works in
CLASS_STARTS = 6  # principal components of the class means
SPREAD_STARTS = 10  # and of the images around their class's mean
MIXED_STARTS = 4  # of those, the leading ones, which `clusters` also tries in pairs
ROUNDS = 12
SORTING_STEPS = 3
RIDGE = 1 / 128  # of the total variance
TRIALS = 6  # splits that are put to the slower tests

# The tests. Gaps are in standard deviations.
MIN_EVIDENCE = 8  # nats that the sides give about the classes, beyond one for each class
FAINT_GAP = 3.5  # clusters that are no further apart are not cues
CLEAR_GAP = 10  # a wider one earns no more
MIN_WORTH = 0.65  # nats per image, times the square of the gap's margin over a faint one
MIN_EXCEPTION_GAP = 4.1  # a cut through the tail of one cluster gives about 3.5
MIN_LONE_GAP = 4.5  # the same, for a cue that splits only one class
MIN_DRAWN_GAP = 5  # and for one that the class prompts draw about as sharply as the search
MIN_SHARED_GAP = 3  # along a direction that was learnt from other classes
MIN_EXCEPTIONS = 3  # outside the class that has the most
MIN_RECOGNITION = 3  # standard errors by which exceptions look like their own class
STRICT_RECOGNITION = 4.5  # in doubt, and after the first trial, since each is a chance to err
FAINT_LEAD = 2  # enough where a split is only reported, and nothing is fitted to it
PROMPTS_GAP = 4  # from which the class prompts are said to draw a split
CLEAR_LEAD = 5  # one class adds no more to that
JUDGED_CLASSES = 20  # for that test: those with the most exceptions
COUNTED_EXCEPTIONS = 150  # of each, at most, or a large pool would pass on a tiny lead
MIN_HINT_GAP = 1.4  # between the sides of a split, along a hint that agrees with it


@dataclass(frozen=True)
class Cue:
    """One split of some of the images into two sides."""

    sides: Tensor  # [N], 0 or 1, and UNKNOWN for the images that an earlier split set apart
    direction: Tensor  # [D], unit: how an image changes from side 0 to side 1 within a class
    strength: float  # the gap between the sides, in standard deviations


@dataclass(frozen=True)
class Cues:
    values: Tensor  # [N], from 0 up: images with one value are on the same side of every cue
    found: list[Cue]  # in the order found; empty if none can be trusted


def find_cues(
    embeddings: Tensor, labels: Tensor, prompts: Tensor, hint: Tensor | None = None, seed: int = 0
) -> Cues:
    """The cues in embeddings [N, D] with the classes `labels` [N], none of them blank.

    The classes' `prompts` [C, D] help to tell a cue from wrong labels, and need not be good.
    A `hint` [D] points roughly along a cue that the user suspects.
    """
    values = torch.zeros_like(labels)
    found: list[Cue] = []
    if len(labels) < MIN_ROWS:
        return Cues(values, found)
    basis = components(embeddings[even_rows(labels, SAMPLE, seed)], DIMENSIONS)  # [D, d]
    waiting = [(0, None if hint is None else hint @ basis)]
    while waiting and (new := len(found) + 1) < MAX_VALUES:
        value, hint = waiting.pop(0)
        rows = (values == value).nonzero().flatten()
        sample = rows[even_rows(labels[rows], SAMPLE, seed)]
        present, classes = labels[sample].unique(return_inverse=True)
        if len(sample) < MIN_ROWS or len(present) < 2:
            continue
        reader = _Reader(embeddings[sample] @ basis, classes)
        split = _best_split(reader, prompts[present] @ basis, hint, len(rows) / len(labels))
        if split is None:
            continue
        if hint is not None and _agreement(reader.points, split, hint) > MIN_HINT_GAP:
            hint = None  # this is the cue that was meant
        scores = (embeddings @ (basis @ split.weight))[rows]  # all rows, not only the sample
        sides = _sides(split, reader, scores, _numbered(labels[rows]))
        if sides.any() and not sides.all():
            values[rows[sides == 1]] = new
            waiting += [(value, hint), (new, hint)]
            on_side = torch.full_like(labels, UNKNOWN).index_copy(0, rows, sides)
            found.append(Cue(on_side, basis @ _direction(reader, split.sides), split.gap))
    return Cues(values, found)


def clusters(
    points: Tensor, labels: Tensor, taught: Tensor, prompts: Tensor, hints: Tensor, min_gap: float
) -> list[tuple[Tensor, float]]:
    """All clear splits of points [N, d], whether or not they go with the class: sides [N], and gap.

    They are learnt from the rows `taught`. The search also starts from the `hints` [d, K].
    """
    present, classes = labels[taught].unique(return_inverse=True)
    reader, strata = _Reader(points[taught], classes), _numbered(labels)
    # Two cues of like size share two components, and then neither component leads to one.
    leading = components(reader.residuals, MIXED_STARTS)
    one, other = torch.triu_indices(leading.shape[1], leading.shape[1], 1)
    mixed = [leading[:, one] + leading[:, other], leading[:, one] - leading[:, other]]
    found = []
    for split in _candidates(reader, torch.cat([_starts(reader), *mixed, hints], 1)):
        gap = min(split.gap, split.exception_gap)
        if gap > min_gap and split.exceptions.any():
            may_be_class = split.usual.min() < split.usual.max()
            if (
                not may_be_class
                or _recognition(reader.points, prompts[present], split) > FAINT_LEAD
            ):
                found.append((_sides(split, reader, points @ split.weight, strata), gap))
    return found


def overlap(first: Tensor, second: Tensor) -> Tensor:
    """[N], [N] -> [A, B]: how many rows have each pair of values."""
    height, width = int(first.max()) + 1, int(second.max()) + 1
    return (first * width + second).bincount(minlength=height * width).view(height, width)


def evidence(values: Tensor, labels: Tensor) -> float:
    """What the values [N] say about the labels [N]: N times their mutual information, in nats."""
    counts = overlap(labels, values)
    expected = counts.sum(1, keepdim=True) * (counts.sum(0) / len(labels))
    return float(torch.xlogy(counts, counts / expected.clamp_min(1e-9)).sum())


class _Reader:
    """Ridge regression on points [N, d], from how they differ within their `strata` [N]."""

    def __init__(self, points: Tensor, strata: Tensor) -> None:
        self.points, self.strata = points, strata
        self.residuals = within(points, strata)
        scatter = self.residuals.T @ self.residuals
        scatter.diagonal().add_(RIDGE * scatter.trace() + 1e-9)
        self.solver = torch.linalg.solve(scatter, self.residuals.T)  # [d, N]
        self.leverage = (self.residuals * self.solver.T).sum(1, keepdim=True)  # [N, 1]

    def weight(self, targets: Tensor) -> Tensor:
        """[N] or [N, K] -> [d] or [d, K]"""
        return self.solver @ targets

    def held_out(self, targets: Tensor) -> Tensor:
        """[N, K]: each point's score from a fit without it, so that no guess confirms itself."""
        weight = self.weight(targets)
        errors = within(targets, self.strata) - self.residuals @ weight
        return self.points @ weight - errors * self.leverage / (1 - self.leverage)


class _Split:
    """Images on two `sides` [N], by their `scores` [N] along `weight` [d]."""

    def __init__(self, weight: Tensor, scores: Tensor, sides: Tensor, labels: Tensor) -> None:
        self.weight, self.sides, self.labels = weight, sides, labels
        low, high = means(scores, sides)
        self.distances = ((scores - low) / (high - low) - sides).abs()  # from the centre, in gaps
        self.gap = float(self.distances.square().mean().rsqrt())

        self.evidence = evidence(sides, labels)
        self.merit = self.evidence * min(self.gap, CLEAR_GAP) ** 2
        self.usual = overlap(labels, sides).argmax(1)  # [C], the side of most of each class
        self.exceptions = sides != self.usual[labels]

        # One imagined exception near the boundary, so that a few cannot pass by luck.
        squares = torch.cat([self.distances[self.exceptions].square(), torch.tensor([1 / 9])])
        self.exception_gap = float(squares.mean().rsqrt())

    def splits_several(self, counted: Tensor | bool = True) -> bool:
        """Whether more than one class has exceptions, among the `counted` rows [N]."""
        counts = self.labels[self.exceptions & counted].bincount(minlength=1)
        return bool(counts.sum() - counts.max() >= max(MIN_EXCEPTIONS, 0.02 * int(counts.sum())))


def _best_split(
    reader: _Reader, prompts: Tensor, hint: Tensor | None, share: float
) -> _Split | None:
    """Of the reader's points, which stand for this `share` of all images."""
    labels = reader.strata

    def matters(split: _Split) -> bool:
        """Balancing has a price, so the less a split says of the class, the clearer it must be."""
        information = split.evidence / len(labels) * share  # nats per image
        margin = max(min(split.gap, CLEAR_GAP) - FAINT_GAP, 0)
        is_significant = split.evidence > MIN_EVIDENCE + int(labels.max())
        return is_significant and information * margin**2 > MIN_WORTH

    starts = _starts(reader) if hint is None else torch.cat([_starts(reader), hint[:, None]], 1)
    splits = list(filter(matters, _candidates(reader, starts)))
    chosen = _first_trusted(splits, reader.points, prompts, is_first=share == 1)
    if hint is None:
        return chosen
    # The user's word stands in for the other tests.
    scores = reader.points @ hint
    hinted = [s for s in splits if _agreement(reader.points, s, hint) > MIN_HINT_GAP]
    if hinted := [split for split in hinted if _places_exceptions(scores, split)]:
        trusted = [chosen] if chosen and chosen.splits_several() else []
        return max([*trusted, *hinted], key=lambda split: split.merit)
    if chosen and chosen.splits_several():
        return chosen
    # A cue with no exceptions makes no cluster within a class, but sets whole classes apart.
    centres = means(scores, labels)
    sides = (centres > (centres.min() + centres.max()) / 2).long()[labels]
    if share == 1 and sides.any():
        by_class = _Split(hint, scores, sides, labels)
        return by_class if by_class.gap > MIN_HINT_GAP else chosen
    return chosen


def _first_trusted(
    splits: list[_Split], points: Tensor, prompts: Tensor, is_first: bool
) -> _Split | None:
    """Most clusters that lie in one class are only kinds of it, so only a first cue may be one."""
    splits = [
        split
        for split in splits
        if split.exception_gap > (MIN_EXCEPTION_GAP if split.splits_several() else MIN_LONE_GAP)
    ]
    splits.sort(key=lambda split: (split.splits_several(), split.merit), reverse=True)
    believed = torch.ones(len(points), dtype=torch.bool)
    for split in splits[:TRIALS]:
        if split.splits_several(believed):
            if _shared_gap(points, split, believed) < MIN_SHARED_GAP:
                continue
        elif not is_first:
            continue
        # A split that the class prompts draw by themselves is probably the class, mislabelled.
        leaning = means(split.sides.float(), split.labels)
        drawn = _agreement(points, split, (leaning - leaning.mean()) @ prompts)
        needed = MIN_RECOGNITION if is_first and drawn <= PROMPTS_GAP else STRICT_RECOGNITION
        # Its hardest images do look somewhat like their class, but they stay near the border.
        is_tail = drawn > 0.9 * split.gap and split.exception_gap < MIN_DRAWN_GAP
        if not is_tail and _recognition(points, prompts, split) > needed:
            return split
        believed &= ~split.exceptions  # they are mislabelled, and prove no other split
        is_first = False
    return None


def _agreement(points: Tensor, split: _Split, direction: Tensor) -> float:
    """The gap between the split's sides along another direction [d]."""
    return _Split(direction, points @ direction, split.sides, split.labels).gap


def _places_exceptions(scores: Tensor, split: _Split) -> bool:
    """Whether the `scores` [N] put the split's exceptions, if any, on the same side as it does.

    Where there are no real exceptions, an odd kind of one class is taken for some. The rest of the
    split then agrees with a hint all the same.
    """
    low, high = means(scores, split.sides)
    positions = (scores - low) / (high - low) - 0.5
    return bool((positions * (split.sides - 0.5))[split.exceptions].sum() >= 0)


def _starts(reader: _Reader) -> Tensor:
    """[d, K] rough directions: those in which the classes differ, and those within a class."""
    class_means = means(reader.points, reader.strata)
    of_classes = components(class_means, min(CLASS_STARTS, len(class_means) - 1))
    return torch.cat([of_classes, components(reader.residuals, SPREAD_STARTS)], 1)


def _candidates(reader: _Reader, starts: Tensor) -> list[_Split]:
    """The different splits that the directions `starts` [d, K] lead to."""
    labels, scores = reader.strata, reader.points @ starts
    guess = _sorted(scores, (scores > means(scores, labels).mean(0)).float(), labels)
    for _ in range(ROUNDS):
        weights, scores = reader.weight(guess), reader.held_out(guess)
        guess = _sorted(scores, guess, labels)
    splits: list[_Split] = []
    for weight, own, sides in zip(weights.T, scores.T, (guess > 0.5).long().T, strict=True):
        earlier = [torch.zeros_like(sides), *(split.sides for split in splits)]
        if all(0 < (sides != other).sum() < len(sides) for other in earlier):
            splits.append(_Split(weight, own, sides, labels))
    return splits


def _sides(split: _Split, reader: _Reader, scores: Tensor, labels: Tensor) -> Tensor:
    """[N]: the sides of any rows, from their `scores` [N] along the split's weight."""
    if not split.exceptions.any():
        return split.usual[labels]
    guess = scores > means(reader.points @ split.weight, split.sides).mean()
    return (_sorted(scores[:, None], guess[:, None].float(), labels)[:, 0] > 0.5).long()


def _sorted(scores: Tensor, guess: Tensor, labels: Tensor) -> Tensor:
    """A better `guess` [N, K] of the probability of side 1, for each column of `scores` [N, K].

    Expectation-maximisation of two Gaussians of one width, whose shares differ between classes.
    """
    sizes = labels.bincount()[:, None]
    for _ in range(SORTING_STEPS):
        low, high = ((w * scores).sum(0) / (w.sum(0) + 1e-6) for w in (1 - guess, guess))
        variance = torch.lerp((scores - low).square(), (scores - high).square(), guess).mean(0)
        shares = (means(guess, labels) * sizes + 0.5) / (sizes + 1)
        logits = (high - low) / (variance + 1e-12) * (scores - (low + high) / 2)
        guess = (logits + shares.logit()[labels]).clamp(-20, 20).sigmoid()
    return guess


def _shared_gap(points: Tensor, split: _Split, believed: Tensor) -> float:
    """The gap in one class along the direction learnt from the others, and the other way round.

    A cue looks the same in every class, and kinds of one class do not.
    """
    in_main = split.labels == split.labels[split.exceptions & believed].bincount().argmax()
    parts = [
        (points[rows], split.sides[rows].float(), _numbered(split.labels[rows]))
        for rows in (in_main & believed, ~in_main & believed)
    ]
    gaps = []
    for (taught, given, strata), (tested, sides, labels) in (parts, parts[::-1]):
        scores = within(tested @ _Reader(taught, strata).weight(given), labels)
        sides = within(sides, labels)
        step = scores @ sides / (sides @ sides)
        gaps.append(step / (scores - step * sides).std())
    return float(torch.stack(gaps).clamp_min(0).prod().sqrt().nan_to_num())


def _recognition(points: Tensor, prompts: Tensor, split: _Split) -> float:
    """The standard errors by which exceptions look more like their class than their side does.

    Mislabelled images make a clean split too, but they look just like the class they sit among.
    The worse half of the classes decides, so that a few real clusters cannot carry the rest.
    """
    labels, sides = split.labels, split.sides
    clear = split.exceptions & (split.distances < 0.25)
    counts, judged = labels[clear].bincount(minlength=1).sort(descending=True, stable=True)
    judged = judged[counts > 0][:JUDGED_CLASSES]
    if not len(judged):
        return 0.0
    members = labels[:, None] == judged  # [N, K]
    learnt = _Reader(points, sides).held_out(members.float())
    prompted = points @ (prompts[judged] - prompts.mean(0)).T
    leads = torch.full((len(judged), 2), torch.inf)  # stays where no other class is on that side
    for index, (member, usual) in enumerate(zip(members.T, split.usual[judged], strict=True)):
        scores = torch.stack([learnt[:, index], prompted[:, index]], 1)
        own, others = scores[member & clear], scores[~member & (sides != usual)]
        if len(others) > 1:
            root = min(len(own), COUNTED_EXCEPTIONS) ** 0.5
            leads[index] = root * (own.mean(0) - others.mean(0)) / (others.std(0) + 1e-9)
    both = torch.stack([leads[:, 0], leads.sum(1) / 2**0.5])  # without the prompts, and with
    worse = both.clamp_max(CLEAR_LEAD).sort().values[:, : max((len(judged) + 1) // 2, 2)]
    return float(worse.sum(1).max()) / worse.shape[1] ** 0.5


def _direction(reader: _Reader, sides: Tensor) -> Tensor:
    """[d], unit. The sides' plain difference counts as one exception, in case there is none."""
    low, high = means(reader.points, sides)
    return normalize(sides.float() @ reader.residuals + high - low, dim=0)


def components(points: Tensor, count: int) -> Tensor:
    """[D, up to count]: the directions in which points [N, D] vary most."""
    centred = points - points.mean(0)
    return torch.linalg.eigh((centred.T @ centred).double())[1][:, -count:].float()


def _numbered(labels: Tensor) -> Tensor:
    return labels.unique(return_inverse=True)[1]
