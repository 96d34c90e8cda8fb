"""A linear rule that compares images with the same attribute, with `label_free` as its prior.

1. Where no image has an attribute, try the usual suspects.
2. Infer the blank attributes of the labelled images, and search for cues that they miss.
3. Fit `label_free` on the whole pool, labelled or not.
4. Fit the rule on the labelled images' embeddings and `label_free` logits.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lightning_clip.config.task import Task
from lightning_clip.methods.base import (
    UNKNOWN,
    HeldOutScores,
    Method,
    Mix,
    Pool,
    Prompts,
    Queries,
    Splits,
    Stored,
)
from lightning_clip.methods.label_free import LabelFree
from lightning_clip.methods.parts.attributes import with_attributes, with_cues
from lightning_clip.methods.parts.calibration import even_by_class
from lightning_clip.methods.parts.cues import MIN_ROWS
from lightning_clip.methods.parts.discriminant import FLAWLESS, GroupDiscriminant, joined
from lightning_clip.methods.parts.picked import fair_weights
from lightning_clip.methods.parts.rows import (
    by_blocks,
    fingerprints,
    group_names,
    means,
    rows_by_group,
)
from lightning_clip.methods.parts.suspects import with_suspect
from lightning_clip.methods.registry import method_name
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import some

SUSPICIOUS = (0.7, 0.95)  # accuracies of prompts that know the classes, but far from as well


class HeldOut(NamedTuple):
    """Labelled rows, and what a fit without each row's fold predicts for it."""

    pool: Pool  # with completed attributes, and any cues found
    folds: Tensor
    scored: HeldOutScores
    is_noisy: bool  # whether a share of the labels proved to be wrong

    @property
    def predictions(self) -> Tensor:
        return self.scored.scores.argmax(1)


@dataclass
class Balanced(Method):
    uses = frozenset({"class", "attribute"})
    reads_subclasses = True

    pool: Splits = ("train", "val")
    suspects: bool = True
    """Whether to try the usual suspects where no image has an attribute."""

    prior = Stored[LabelFree]("prior")
    seen = Stored[Tensor]("seen")  # [K], the classes that have a labelled image
    weight = Stored[Tensor]("weight")  # [D + K, K]
    bias = Stored[Tensor]("bias")  # [K]

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self.cross_fit(prompts, pool)
        return self

    def cross_fit(self, prompts: Prompts, pool: Pool) -> HeldOut:
        """Fit, and return the held-out predictions that come with it."""
        self.check_pool(pool.labels)
        size, kept = len(pool), _distinct_rows(pool)
        pool = pool if len(kept) == size else pool[kept]
        told_of = prompts.task.attributes
        prompts = with_suspect(prompts, pool) if self.suspects else prompts
        is_suspect = prompts.task.attributes != told_of
        has_label = pool.labels != UNKNOWN
        named = with_attributes(prompts, pool.labelled())
        self._name_unseen_groups(prompts.task, named, is_suspect)
        labelled = with_cues(prompts, named, is_suspect)

        told = named if len(prompts.task.attributes) > 1 else labelled  # or the cues found
        attributes = pool.attributes.masked_scatter(has_label, told.attributes)
        self.seen, labels = labelled.labels.unique(return_inverse=True)
        # In a pool that is known to lack a class, the prior would take other images for it.
        lacks_class = bool(has_label.all()) and len(self.seen) < len(prompts.task.classes)
        self.prior = LabelFree()
        prior = self.prior.cross_fit(prompts, replace(pool, attributes=attributes), not lacks_class)

        in_pool = has_label.nonzero().flatten()
        model = GroupDiscriminant(
            replace(labelled, labels=labels),
            lambda rows: prior(in_pool[rows])[:, self.seen],
            fair_weights(prompts, pool, labelled.groups(), prior),
        )
        rule = model.solve()
        self.weight, self.bias = rule.weight, rule.bias
        self._doubts = torch.zeros(size).index_copy(0, kept[in_pool], 1 - model.trust.sqrt())
        rows = model.held_rows
        held_pool, counts = labelled[rows], (model.trust * model.fair)[rows]
        self._held_out = HeldOutScores(
            self._combined(rule.logits[: len(rows)], prior(in_pool[rows]).log_softmax(1)),
            held_pool.labels,
            even_by_class(held_pool.labels, model.groups[rows], counts),
            _mix(pool.attributes[has_label], labelled.attributes),
        )
        held = HeldOut(held_pool, model.folds[rows], self._held_out, bool(model.trust.min() < 1))
        is_named = model.width > 1 and len(prompts.task.attributes) > 1
        if model.may_hide_cue and not is_named and len(rows) >= MIN_ROWS:
            self._warn_of_hidden_cue(held, prompts)
        return held

    def score(self, queries: Queries) -> Tensor:
        """Log probabilities. A class with no labelled image keeps the prior's."""
        width = queries.embeddings.shape[1] + self.prior.class_count
        return by_blocks(self._log_probabilities, queries.embeddings, width=width)

    def doubts(self) -> Tensor | None:
        return getattr(self, "_doubts", None)  # a saved classifier does not keep them

    def held_out_scores(self, prompts: Prompts, pool: Pool) -> HeldOutScores:
        return self._held_out

    def _name_unseen_groups(self, task: Task, labelled: Pool, is_suspect: bool) -> None:
        if len(task.attributes) < 2:  # a lone name makes no groups
            task = task.model_copy(update={"attributes": []})
        members = rows_by_group(task, labelled.labels, labelled.attributes)
        names = zip(group_names(task), members, strict=True)
        if unseen := [name for name, rows in names if not len(rows)]:
            kind = "that looks like" if is_suspect else "of"
            if_wrong = " If the classes rightly differ in that, turn the setting suspects off."
            log.warning(
                f"{method_name(self)} has seen no labelled image {kind} {some(unseen)}, and goes "
                "by the prompts and the other groups there. Label a few to be sure."
                + if_wrong
                * is_suspect
            )

    def _warn_of_hidden_cue(self, held: HeldOut, prompts: Prompts) -> None:
        """A cue with no exception makes the labels much easier to learn than the prompts say."""
        # Not the prior, which has adapted to the pool and so taken up some of the cue itself.
        alone = LabelFree(suspects=False).fit(prompts, held.pool[torch.arange(0)])
        by_prompts, labels = alone.score(Queries(held.pool.embeddings)).argmax(1), held.pool.labels
        learnt, prompted = (
            float(means((predictions == labels).float(), labels).nanmean())
            for predictions in (held.predictions, by_prompts)
        )
        if learnt > 1 - FLAWLESS and SUSPICIOUS[0] < prompted < SUSPICIOUS[1]:
            log.warning(
                f"{method_name(self)} gets {learnt:.0%} of the labelled images right, and the "
                f"prompts only {prompted:.0%}. If the classes also differ in something else, such "
                "as the camera, it may have learnt that. If so, name it in task.attributes."
            )

    def _log_probabilities(self, embeddings: Tensor) -> Tensor:
        prior = self.prior.score(Queries(embeddings)).log_softmax(1)
        logits = joined(embeddings, prior[:, self.seen]) @ self.weight + self.bias
        return self._combined(logits, prior)

    def _combined(self, logits: Tensor, prior: Tensor) -> Tensor:
        """The rule's logits [N, K] and the prior's log probabilities [N, C] -> [N, C]"""
        among_seen = logits.log_softmax(1) + prior[:, self.seen].logsumexp(1, keepdim=True)
        return prior.index_copy(1, self.seen, among_seen)


def _mix(given: Tensor, completed: Tensor) -> Mix:
    """By the labelled rows' attributes [N]."""
    if len(completed.unique()) < 2:
        return "classes"
    return "groups" if torch.equal(given, completed) else "guessed groups"


def _distinct_rows(pool: Pool) -> Tensor:
    """One of each set of equal rows. A copy in another fold would not be held out at all."""
    table = torch.stack([fingerprints(pool.embeddings), pool.labels, pool.attributes], 1)
    firsts = np.unique(table.numpy(), axis=0, return_index=True)[1]
    return torch.from_numpy(np.sort(firsts))


@dataclass
class BalancedStar(Balanced):
    uses = frozenset({"class"})
