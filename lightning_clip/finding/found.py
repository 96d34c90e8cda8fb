"""The groups that a run finds by itself: their names, and their figures in metrics.json."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from lightning_clip.embedding.encoded import Run
from lightning_clip.finding.naming import UNNAMED, Namer
from lightning_clip.finding.search import Sorting, sort_images
from lightning_clip.methods.base import UNKNOWN
from lightning_clip.methods.parts.rows import SAMPLE, join_names, random_rows
from lightning_clip.metrics.breakdown import Breakdown
from lightning_clip.metrics.intervals import TAIL, Estimate, Sample, joint_margin
from lightning_clip.metrics.schema import Json

EXAMPLES = 12
OTHER_IMAGES = "other images than those that they are measured on"


@dataclass(frozen=True)
class Found:
    """G groups. Each is a part of one class, and a class is split wholly or not at all."""

    names: list[str]
    index: np.ndarray  # [evaluated rows], each row's group; -1 if its class is blank or not split
    labels: list[int]  # each group's class
    examples: list[list[int]]  # each group's most typical images, as rows of `run.data`
    looks: list[tuple[str, str]]  # how each group looks, and how the rest of its class does
    found_on: str  # the images on which the groups were chosen
    share_shown: float = 1.0  # of the ways to split a class that the search came upon


def find_groups(run: Run) -> Found | None:
    """None if the run does not ask for a search, or has no label to measure by."""
    data, rows, wanted = run.data, run.rows, run.config.find_groups
    if wanted == "auto":
        wanted = bool((data.column("attribute", rows) == UNKNOWN).all())
    if not wanted or (data.column("label", rows) == UNKNOWN).all():
        return None

    everything = torch.arange(len(data.table))
    labels, scored = data.column("label", everything), torch.isin(everything, rows)
    # Errors count on the scored split alone: a method has been fitted on the others.
    errors = torch.zeros(len(labels), len(run.scores), dtype=torch.bool)
    for column, predicted in enumerate(run.predictions().values()):
        errors[rows, column] = torch.from_numpy(predicted) != labels[rows]
    units, seed = data.column("unit", everything), run.config.seed
    sorting = sort_images(
        data.embeddings, labels, units, scored, errors, data.prompts.classes, seed
    )

    index = torch.full_like(labels, UNKNOWN)
    classes: list[int] = []
    examples, looks = [], []
    namer = _PartNamer(Namer(data, run.config), sorting)
    for label in sorting.applies.any(1).nonzero().flatten().tolist():
        parts, own = sorting.parts(label), scored & (labels == label)
        present = parts[own].unique().tolist()
        looks += namer.looks(label, present)
        for part in present:
            members = (own & (parts == part)).nonzero().flatten()
            index[members] = len(classes)
            classes.append(label)
            examples.append(_typical(data.embeddings, members, seed))
    pairs = zip(classes, looks, strict=True)
    names = join_names((data.task.classes[label], look) for label, (look, _) in pairs)
    found_on = OTHER_IMAGES if names else f"the {run.config.data.evaluate} images"
    return Found(
        names, index[rows].numpy(), classes, examples, looks, found_on, sorting.share_shown
    )


class _PartNamer:
    """A part is named by its images of every class, so that all classes call it the same."""

    def __init__(self, namer: Namer, sorting: Sorting) -> None:
        self.namer, self.sorting = namer, sorting
        self.named: dict[tuple[bool, ...], dict[int, tuple[str, str]]] = {}  # by the cuts applied
        self.numbers: Counter[str] = Counter()

    def looks(self, label: int, wanted: list[int]) -> list[tuple[str, str]]:
        """Of these parts of the class."""
        cuts = tuple(self.sorting.applies[label].tolist())
        if cuts not in self.named:
            self.named[cuts] = self._of_all_parts(label)
        return [self.named[cuts][part] for part in wanted]

    def _of_all_parts(self, label: int) -> dict[int, tuple[str, str]]:
        parts, searched = self.sorting.parts(label), self.sorting.sides[:, 0] != UNKNOWN
        members = {part: searched & (parts == part) for part in parts[searched].unique().tolist()}
        looks = {part: self._ends(own, searched & ~own) for part, own in members.items()}
        # Namesakes are told apart by what sets them apart from each other, or else by a number.
        for look, namesakes in _namesakes(looks).items():
            together = torch.isin(parts, torch.tensor(namesakes)) & searched
            for part in namesakes:
                finer, against = self._ends(members[part], together & ~members[part])
                if finer not in (look, UNNAMED[0]):
                    looks[part] = (finer if look == UNNAMED[0] else f"{look}, {finer}", against)
        for look, namesakes in _namesakes(looks).items():
            for part in namesakes:
                self.numbers[look] += 1
                looks[part] = (f"{look} {self.numbers[look]}", looks[part][1])
        return looks

    def _ends(self, first: Tensor, second: Tensor) -> tuple[str, str]:
        return self.namer.ends(first.nonzero().flatten(), second.nonzero().flatten())


def _namesakes(looks: dict[int, tuple[str, str]]) -> dict[str, list[int]]:
    parts: dict[str, list[int]] = {}
    for part, (look, _) in looks.items():
        parts.setdefault(look, []).append(part)
    return {look: same for look, same in parts.items() if len(same) > 1}


def _typical(embeddings: Tensor, rows: Tensor, seed: int) -> list[int]:
    rows = rows[random_rows(len(rows), SAMPLE, seed)]
    points = embeddings[rows]
    return rows[(points @ points.mean(0)).argsort(descending=True, stable=True)[:EXAMPLES]].tolist()


def with_found(metrics: Json, run: Run, found: Found | None) -> Json:
    """The content of metrics.json, with the found groups and each method's accuracy on them."""
    if found is None:
        return metrics | {"found_groups": None, "found_on": None}
    labels, units = (run.data.column(name, run.rows).numpy() for name in ("label", "unit"))
    scorer = FoundScorer(found, run.data.task.classes, labels, units, len(run.scores))
    methods, estimates = {}, {}
    for name, predicted in run.predictions().items():
        figures, estimates[name] = scorer.score(predicted == labels)
        methods[name] = metrics["methods"][name] | figures
        methods[name]["versus"] = dict(methods[name]["versus"])
    for a, b in permutations(methods, 2):
        methods[a]["versus"][b] = methods[a]["versus"][b] | {
            "worst_found_group": methods[a]["worst_found_group"] - methods[b]["worst_found_group"],
            "worst_found_group_interval": list(estimates[a].difference_interval(estimates[b])),
        }
    return metrics | {
        "found_groups": scorer.groups(),
        "found_on": found.found_on,
        "methods": methods,
    }


class FoundScorer:
    """Scores answers on the found groups, and on the classes that were not split.

    `labels` and `units` are those of the evaluated rows. `methods` is how many will be scored.
    """

    def __init__(
        self, found: Found, classes: list[str], labels: np.ndarray, units: np.ndarray, methods: int
    ) -> None:
        self.found, self.classes, self.scored = found, classes, labels != UNKNOWN
        count, names = len(found.names), [*found.names, *classes]
        index = np.where(found.index != UNKNOWN, found.index, count + labels)[self.scored]
        labels, units = labels[self.scored], units[self.scored]
        self.breakdown = Breakdown(index, units, names, np.ones(len(names), dtype=bool))
        self.with_rest = [  # the rows of each group's class, and those as the group and the rest
            (own, Sample((index[own] != group).astype(int), units[own]))
            for group, own in enumerate(np.flatnonzero(labels == label) for label in found.labels)
        ]
        # Groups that were picked for their errors get wider intervals (Benjamini and Yekutieli
        # 2005), as if they had fewer images. The verdicts of a whole run share one tail.
        tail = TAIL * found.share_shown
        is_found = self.breakdown.all.groups < count
        self.discount = np.where(is_found, (ndtri(TAIL) / ndtri(tail)) ** 2, 1)
        self.verdict_tail = tail / max(count * methods, 1)

    def groups(self) -> dict[str, Json]:
        found, sizes = self.found, self.breakdown.sizes(range(len(self.found.names)))
        return {
            name: {"class": self.classes[label], "looks": looks, "against": against}
            | {key: sizes[name][key] for key in ("count", "units", "small")}
            for name, label, (looks, against) in zip(
                found.names, found.labels, found.looks, strict=True
            )
        }

    def score(self, correct: np.ndarray) -> tuple[Json, Estimate]:
        """From whether each evaluated row was right. The estimate pairs a method with another."""
        correct = correct[self.scored]
        plain = self.breakdown.all.estimate(correct)
        estimate = replace(plain, effective=plain.effective * self.discount)
        lower, upper = estimate.lower(), estimate.upper()
        groups = {
            name: {
                "accuracy": float(estimate.accuracy[group]),
                "count": int(estimate.sample.counts[group]),
                "interval": [float(lower[group]), float(upper[group])],
                "clearly_worse": self._is_clearly_worse(group, correct),
            }
            for group, name in enumerate(self.found.names)
        }
        worst = self.breakdown.worst(estimate)
        renamed = {key.replace("worst_", "worst_found_"): value for key, value in worst.items()}
        return {"found_groups": groups} | renamed, estimate

    def _is_clearly_worse(self, group: int, correct: np.ndarray) -> bool:
        """Than the rest of its class. As if no unit were in both, which is the safe side."""
        rows, sample = self.with_rest[group]
        pair, tail = sample.estimate(correct[rows]), self.verdict_tail
        above, below = pair.upper(tail) - pair.accuracy, pair.accuracy - pair.lower(tail)
        return bool(pair.accuracy[1] - pair.accuracy[0] > joint_margin(above[0], below[1], 0))
