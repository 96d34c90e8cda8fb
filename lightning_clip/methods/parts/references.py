"""DAT's references: the sets of images that stand for each group, and how they are chosen."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.methods.base import Pool
from lightning_clip.methods.parts.effects import additive_fit
from lightning_clip.methods.parts.rows import block_rows, by_blocks, generator
from sphere_knn import Estimator, Metric, SubsetDensity

MIN_REFERENCES = 2  # a lone reference has no neighbour to take a density from
MIN_LOANS = 8  # sets of a group that borrows
REFERENCES_PER_START = 16  # herdings from a single random image often merge
HALF_TRUST_SIZE = 8  # the mean of a group this small counts as much as what the others suggest
CLASS_RIDGE = 1  # where class and attribute always go together, the attribute gets the credit
MAX_GRAM_ROWS = 4096  # up to which all herdings read one table of the rows' products
MIN_SQUARE = 1e-6  # of a distance, as in `sphere_knn`


@dataclass(frozen=True)
class References:
    """Sets overlap, so each image is kept once, and a set lists rows of `bank`."""

    bank: Tensor  # [R, D]
    owners: Tensor  # [R], the group of each
    centres: Tensor  # [G, D]; a borrowed image moves from its owner's to the borrower's
    picks: Tensor  # group after group, set after set
    sizes: list[int]  # [G], references in each set; 0 for a group that is left out
    sets: list[int]  # [G]

    @classmethod
    def single(cls, pool: Pool, members: list[Tensor], n: int) -> Self:
        """The paper's: one herding of each group's rows."""
        chosen = [
            rows[herd(pool.embeddings[rows], n)] if len(rows) >= MIN_REFERENCES else rows[:0]
            for rows in members
        ]
        centres = torch.zeros(len(members), 0)  # nothing is borrowed
        return cls._of(pool, members, [rows[None] for rows in chosen], centres, torch.float32)

    @classmethod
    def steady(cls, pool: Pool, members: list[Tensor], n: int, herdings: int, classes: int) -> Self:
        """Many herdings of each large group. A small one borrows from others, up to n."""
        lottery = _Lottery(len(pool), pool.seed)
        width = len(members) // classes
        # Borrowed images are drawn at random. Rounding cannot steer that, so fewer sets will do.
        draw = partial(lottery.draw, draws=max(herdings // 4, MIN_LOANS))
        offers = [_offer(members, a, width, draw, 2 * n) for a in range(width)]
        chosen = []
        for group, rows in enumerate(members):
            if len(rows) > n:
                starts = lottery.draw(rows, herdings, 1 + n // REFERENCES_PER_START)
                chosen.append(rows[herd_from(pool.embeddings[rows], n, starts)])
            else:
                chosen.append(_topped_up(rows, offers[group % width], n))
        for attribute in range(width):
            # Nothing tells an empty group from its attribute's largest, so it takes the same sets,
            # and the prompts decide between the two.
            alike = range(attribute, len(members), width)
            largest = max(alike, key=lambda group: len(members[group]))
            for empty in (group for group in alike if not len(members[group])):
                chosen[empty] = chosen[largest]
        centres = _centres(pool.embeddings, members, classes)
        return cls._of(pool, members, chosen, centres, torch.float16)

    @classmethod
    def _of(
        cls,
        pool: Pool,
        members: list[Tensor],
        chosen: list[Tensor],  # [G][sets, size] rows of the pool
        centres: Tensor,
        dtype: torch.dtype,
    ) -> Self:
        owners, used = torch.empty(len(pool), dtype=torch.int32), torch.zeros(len(pool)).bool()
        for group, rows in enumerate(members):
            owners[rows], used[chosen[group]] = group, True
        places = used.cumsum(0, dtype=torch.int32) - 1
        picks = torch.cat([places[rows].flatten() for rows in chosen])
        bank = by_blocks(
            lambda rows: pool.embeddings[rows].to(dtype),
            used.nonzero().flatten(),
            width=pool.embeddings.shape[1],
        )
        sizes, sets = [rows.shape[1] for rows in chosen], [len(rows) for rows in chosen]
        return cls(bank, owners[used], centres, picks, sizes, sets)

    def of_group(self, group: int) -> tuple[Tensor, Tensor]:
        """The group's distinct references [U, D], and its sets [sets, size] as rows of those."""
        rows, sets = self._picks[group].unique(return_inverse=True)
        points, owners = self.bank.index_select(0, rows).float(), self.owners[rows]
        if (owners != group).any():
            moves = self.centres[group] - self.centres.index_select(0, owners)
            points = normalize(points.add_(moves), dim=1)
        return points, sets.view(self.sets[group], self.sizes[group])

    @cached_property
    def _picks(self) -> tuple[Tensor, ...]:
        return self.picks.split([a * b for a, b in zip(self.sets, self.sizes, strict=True)])


class _Lottery:
    """Seeded draws in which a row's luck is its own, whichever other rows take part.

    An image that `dat_star` puts in another group therefore leaves the other draws as they are.
    """

    def __init__(self, count: int, seed: int) -> None:
        self.tickets = torch.rand(count, generator=generator(seed), dtype=torch.float64)

    def draw(self, rows: Tensor, draws: int, size: int) -> Tensor:
        """[draws, up to size] places in `rows`."""
        factors = 2**20 * torch.rand(draws, 1, generator=generator(0), dtype=torch.float64)
        return (factors * self.tickets[rows]).frac_().topk(min(size, len(rows))).indices


def _offer(
    members: list[Tensor], attribute: int, width: int, draw: Callable[..., Tensor], size: int
) -> Tensor:
    """[sets, up to size]: random draws of an attribute's images, and if they run out, others."""

    def drawn(rows: Tensor, count: int) -> Tensor:
        return rows[draw(rows, size=count)]

    alike = drawn(torch.cat(members[attribute::width]), size)
    if alike.shape[1] == size or width == 1:
        return alike
    others = torch.cat([rows for group, rows in enumerate(members) if group % width != attribute])
    return torch.cat([alike, drawn(others, size - alike.shape[1])], 1)


def _topped_up(rows: Tensor, offer: Tensor, n: int) -> Tensor:
    """[sets, up to n]: all of a group's own `rows`, then others from each draw of the `offer`."""
    if len(rows) == n:
        return rows[None]
    return torch.stack([torch.cat([rows, draw[~torch.isin(draw, rows)]])[:n] for draw in offer])


def _centres(embeddings: Tensor, members: list[Tensor], classes: int) -> Tensor:
    """[G, D]: each group's mean; a small one's leans on its class's plus its attribute's effect."""
    sizes = torch.tensor([len(rows) for rows in members])[:, None]
    totals = torch.stack([embeddings[rows].sum(0) for rows in members])
    overall = totals.sum(0) / sizes.sum()
    trust = (sizes / (sizes + HALF_TRUST_SIZE)).view(classes, -1)  # [C, M]
    weighted = ((totals - sizes * overall) / (sizes + HALF_TRUST_SIZE)).unflatten(0, trust.shape)
    sums = torch.cat([weighted.sum(1), weighted.sum(0)])
    of_classes, of_attributes = additive_fit(trust, sums, CLASS_RIDGE, attribute_ridge=1e-4)
    expected = of_classes[:, None] + of_attributes
    return (overall + weighted + (1 - trust[..., None]) * expected).flatten(0, 1)


def herd(embeddings: Tensor, n: int) -> Tensor:
    """Indices of min(n, N) rows, in the order chosen; a smaller n gives a prefix.

    Step t takes the unused z that minimises |t * mean - (sum of those chosen) - z|. Each choice
    steers all later ones, so this runs in float64, where rounding does not decide it.
    """
    points = embeddings.to(torch.float64, copy=True)
    points -= points.mean(0)
    # |z + sum of those chosen|^2, less a constant
    cost = by_blocks(lambda rows: rows.square().sum(1), points, width=points.shape[1])
    chosen = torch.empty(min(n, len(points)), dtype=torch.int64)
    for step in range(len(chosen)):
        chosen[step] = best = cost.argmin()
        cost.addmv_(points, points[best], alpha=2)
        cost[best] = torch.inf
    return chosen


def herd_from(embeddings: Tensor, n: int, starts: Tensor) -> Tensor:
    """[H, n]: a herding of more than n rows from each list of first rows in `starts` [H, S].

    They are averaged, so no single choice matters, and float32 will do.
    """
    points = embeddings - embeddings.mean(0)
    gram = points @ points.T if len(points) <= min(len(starts) * n, MAX_GRAM_ROWS) else None
    costs = points.norm(dim=1).square_().repeat(len(starts), 1)  # [H, N]
    chosen = list(starts.unbind(1))
    for step in range(1, n):
        last = chosen[step - 1]
        costs.add_(points[last] @ points.T if gram is None else gram.index_select(0, last), alpha=2)
        costs.scatter_(1, last[:, None], torch.inf)
        if step == len(chosen):
            chosen.append(torch.from_numpy(costs.numpy().argmin(1)))  # far quicker than torch's
    return torch.stack(chosen, 1)


class PartialDensity:
    """Unlike a `DensityIndex` of all sets, it holds no copy of their references."""

    def __init__(
        self, references: References, k: int, metric: Metric, estimator: Estimator
    ) -> None:
        self.references = references
        self.k, self.metric, self.estimator = k, metric, estimator
        self._fitted: dict[int, SubsetDensity] = {}

    def rough(self, embeddings: Tensor) -> Tensor:
        """[N, G], with the typical distance to all references in place of that to the k-th.

        The mean squared distance from z to unit references of mean m is 2 - 2 <z, m>.
        """
        squares = (1 - embeddings @ self._means.T).clamp_min_(MIN_SQUARE)
        if self.estimator != "knn":
            squares /= (1 - self._means.norm(dim=1).square()).clamp_min(MIN_SQUARE)
        return squares.sqrt_()

    def measure(self, embeddings: Tensor, groups: Tensor) -> Tensor:
        """[N, T]: each image's density in its own `groups` [N, T]."""
        found = embeddings.new_empty(groups.numel())
        ordered, places = groups.flatten().sort(stable=True)
        listed, counts = ordered.unique_consecutive(return_counts=True)
        for group, asked in zip(listed.tolist(), places.split(counts.tolist()), strict=True):
            points, sets = self.references.of_group(group)
            if group not in self._fitted:
                options = (self.k, self.metric, self.estimator)
                self._fitted[group] = SubsetDensity(points, sets, *options)
            for some in asked.split(block_rows(max(len(sets), points.shape[1]))):
                each = self._fitted[group].score(embeddings[some // groups.shape[1]], points)
                found[some] = geometric_mean(each)
        return found.view(groups.shape)

    def completed(self, embeddings: Tensor, groups: Tensor, measured: Tensor) -> Tensor:
        """[N, G]: what was `measured` in `groups`, and for the rest `rough`, scaled to match."""
        rough = self.rough(embeddings)
        rough *= geometric_mean(measured / rough.gather(1, groups))[:, None]
        return rough.scatter_(1, groups, measured)

    @cached_property
    def _means(self) -> Tensor:
        """[G, D], over all of each group's sets."""
        groups = map(self.references.of_group, range(len(self.references.sizes)))
        return torch.stack(
            [sets.flatten().bincount().float() @ points / sets.numel() for points, sets in groups]
        )


def geometric_mean(values: Tensor) -> Tensor:
    return values.log().mean(-1).exp()
