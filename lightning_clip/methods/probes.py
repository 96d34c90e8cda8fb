"""Logistic regressions on standardised embeddings: the linear probe and DFR."""

from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field, PositiveInt
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn.functional import pad

from lightning_clip.config.task import Task
from lightning_clip.methods.base import (
    UNKNOWN,
    HeldOutScores,
    Method,
    Mix,
    Pool,
    Positive,
    Prompts,
    Queries,
    Splits,
    Stored,
)
from lightning_clip.methods.parts.calibration import even_by_class
from lightning_clip.methods.parts.rows import (
    HELD_OUT,
    SAMPLE,
    blocks,
    by_blocks,
    even_rows,
    random_rows,
    rows_by_group,
    stratified_folds,
    units_with_copies,
)
from lightning_clip.methods.registry import method_name
from lightning_clip.metrics.accuracy import accuracy_by_group
from lightning_clip.utils.errors import UserError

NEVER = -1e4  # the logit of a class that has no labelled image
MAX_STEPS = 1000
MAX_LOGITS = 2**24  # images times classes, of which scikit-learn holds several copies
FOLDS = 3
TRIAL_DRAWS = 5  # enough to tell how sure DFR may be


class Probe(Method):
    centre = Stored[Tensor]("centre")  # [D]
    spread = Stored[Tensor]("spread")  # [D]
    weight = Stored[Tensor]("weight")  # [C, D]
    bias = Stored[Tensor]("bias")  # [C]

    def score(self, queries: Queries) -> Tensor:
        def logits(embeddings: Tensor) -> Tensor:
            return self.standardised(embeddings) @ self.weight.T + self.bias

        return by_blocks(logits, queries.embeddings, width=max(self.weight.shape))

    def held_out_scores(self, prompts: Prompts, pool: Pool) -> HeldOutScores | None:
        """By fitting again without each fold. In a large pool, one fold says enough."""
        pool, mix = pool.labelled(), self.mix(prompts.task)
        judged = torch.ones(len(pool), dtype=torch.bool)
        if pool.is_picked is not None:
            judged &= ~pool.is_picked
        if mix == "groups":
            judged &= pool.attributes != UNKNOWN
        groups = pool.groups().where(judged, -1) + 1 if mix == "groups" else pool.labels
        units = torch.tensor(units_with_copies(pool.units.numpy(), [pool.embeddings]))
        folds = stratified_folds(groups, units, FOLDS, pool.seed)
        if judged.sum() > FOLDS * HELD_OUT:
            judged &= folds == 0
        if not len(eligible := judged.nonzero().flatten()):
            return None
        rows = eligible[even_rows(groups[eligible], HELD_OUT, pool.seed)]
        labels, scores = pool.labels[rows], torch.empty(len(rows), len(self.bias))
        is_learnt = torch.zeros(len(rows), dtype=torch.bool)
        for fold in folds[rows].unique():
            inside, rest = folds[rows] == fold, pool[folds != fold]
            try:
                trial = self.trial().fit(prompts, rest)
            except UserError:  # too little is left
                return None
            scores[inside] = trial.score(Queries(pool.embeddings[rows[inside]]))
            # A penalty weighs more against fewer images, and so shrinks the trial's logits.
            common = rest.embeddings[random_rows(len(rest), HELD_OUT, pool.seed)]
            scores[inside] *= self._size(common, trial) / trial._size(common, trial)
            is_learnt[inside] = trial.bias[labels[inside]] != NEVER
        weights = even_by_class(labels, groups[rows], torch.ones(len(rows)))
        if mix == "pool":
            weights *= pool.labels.bincount()[labels]
        return HeldOutScores(scores[is_learnt], labels[is_learnt], weights[is_learnt], mix)

    def mix(self, task: Task) -> Mix:
        """The one that `fit` weighs the images for."""
        return "pool"

    def trial(self) -> Self:
        """An unfitted twin, with any setting that this one chose."""
        return replace(self)  # type: ignore[type-var]

    def _size(self, embeddings: Tensor, other: "Probe") -> Tensor:
        """How far apart an image's logits lie, among the classes that the `other` has learnt."""
        logits = self.score(Queries(embeddings))[:, other.bias != NEVER]
        return logits.var(1).mean().sqrt().clamp_min(1e-6)

    def classes_to_learn(self, labels: Tensor) -> Tensor:
        """[K], the classes that have an image."""
        seen = labels.unique()
        if len(seen) < 2:
            raise UserError(
                f"{method_name(self)} needs labelled images of at least two classes. "
                "Label more, or use balanced, which falls back on the prompts."
            )
        return seen

    def standardise_on(self, embeddings: Tensor) -> None:
        spread = embeddings.std(0, correction=0)
        self.centre, self.spread = embeddings.mean(0), spread.where(spread > 1e-8, 1)

    def standardised(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self.centre).div_(self.spread)

    def adopt(self, coefficients: Tensor, seen: Tensor, class_count: int) -> None:
        """Take [K, D + 1] weights and intercepts for the classes `seen`."""
        self.weight = torch.zeros(class_count, len(self.centre))
        self.bias = torch.full((class_count,), NEVER)
        self.weight[seen], self.bias[seen] = coefficients[:, :-1], coefficients[:, -1]


def coefficients_of(model: LogisticRegression) -> Tensor:
    """[K, D + 1]: each class's weights, then its intercept."""
    rows = torch.cat([torch.tensor(model.coef_), torch.tensor(model.intercept_)[:, None]], 1)
    if len(rows) == 1:  # of two classes, scikit-learn keeps only the second's lead over the first
        rows = torch.cat([-rows, rows]) / 2
    return rows.float()


@dataclass
class LinearProbe(Probe):
    uses = frozenset({"class"})

    pool: Splits = ("train",)
    c: Positive = 1.0
    """Inverse strength of the L2 penalty."""

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        self.check_pool(pool.labels)
        pool = pool.labelled()
        seen = self.classes_to_learn(pool.labels)
        self.standardise_on(pool.embeddings)
        if len(seen) > 2 and len(pool) * len(seen) > MAX_LOGITS:
            coefficients = self._fit_in_blocks(pool, seen)
        else:
            model = LogisticRegression(C=self.c, max_iter=MAX_STEPS)
            model.fit(self.standardised(pool.embeddings).numpy(), pool.labels.numpy())
            coefficients = coefficients_of(model)
        self.adopt(coefficients, seen, len(prompts.task.classes))
        return self

    def _fit_in_blocks(self, pool: Pool, seen: Tensor) -> Tensor:
        """[K, D + 1], by scikit-learn's multinomial loss, optimiser and tolerance."""
        labels = torch.searchsorted(seen, pool.labels)[:, None]
        shape = (len(seen), len(self.centre) + 1)

        def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
            coefficients = torch.tensor(flat).view(shape)
            gradient = pad(coefficients[:, :-1], (0, 1)) / self.c  # intercepts are not penalised
            loss = (gradient * coefficients).sum() / 2
            for rows in blocks(len(pool), max(shape)):
                features = pad(self.standardised(pool.embeddings[rows]), (0, 1), value=1)
                logs = (features @ coefficients.float().T).log_softmax(1)
                loss -= logs.gather(1, labels[rows]).double().sum()
                errors = logs.exp_().scatter_add_(1, labels[rows], -torch.ones_like(logs[:, :1]))
                gradient += errors.T @ features
            return float(loss) / len(pool), gradient.flatten().numpy() / len(pool)

        start, options = np.zeros(shape).ravel(), {"maxiter": MAX_STEPS, "gtol": 1e-4}
        found = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
        return torch.tensor(found.x).view(shape).float()


@dataclass
class Dfr(Probe):
    """Deep feature reweighting: the mean of sparse fits on samples with equal groups."""

    uses = frozenset({"class", "attribute"})

    cs: Annotated[tuple[Positive, ...], Field(min_length=1)] = (1, 0.7, 0.3, 0.1, 0.07, 0.03, 0.01)
    """Inverse strengths of the L1 penalty to choose from."""
    draws: PositiveInt = 20
    """Balanced samples whose fits are averaged."""
    pool: Splits = ("train", "val")

    chosen_c = Stored[float]("chosen_c")

    def fit(self, prompts: Prompts, pool: Pool) -> Self:
        """Train gives the standardisation and val the fit; where one is missing, the other does."""
        self.check_pool(pool.labels)
        is_mixed = pool.is_val.any() and not pool.is_val.all()
        self.standardise_on(pool.embeddings[~pool.is_val] if is_mixed else pool.embeddings)
        members = _members(prompts.task, pool)
        groups = torch.repeat_interleave(torch.tensor([len(rows) for rows in members]))
        rows = torch.cat(members)
        seen = self.classes_to_learn(pool.labels[rows])
        self.chosen_c = self._choose_c(pool, rows, groups)
        draws = [self._draw(pool, rows, groups, self.chosen_c, draw) for draw in range(self.draws)]
        self.adopt(torch.stack(draws).mean(0), seen, len(prompts.task.classes))
        return self

    def mix(self, task: Task) -> Mix:
        return "groups" if task.attributes else "classes"

    def trial(self) -> Self:
        return replace(self, cs=(self.chosen_c,), draws=min(self.draws, TRIAL_DRAWS))

    def _choose_c(self, pool: Pool, rows: Tensor, groups: Tensor) -> float:
        """Fit on one half, and take the best worst group on the other."""
        first = stratified_folds(groups, pool.units[rows], 2, pool.seed) == 0
        fitted, held = rows[first], rows[~first]
        seen = pool.labels[fitted].unique()
        if len(self.cs) < 2 or len(seen) < 2 or not len(held):
            return self.cs[0]

        def worst_group(c: float) -> float:
            coefficients = self._draw(pool, fitted, groups[first], c, draw=0)
            weight, bias = coefficients[:, :-1], coefficients[:, -1]

            def is_right(part: Tensor) -> Tensor:
                logits = self.standardised(pool.embeddings[part]) @ weight.T + bias
                return seen[logits.argmax(1)] == pool.labels[part]

            correct = by_blocks(is_right, held, width=max(weight.shape))
            return float(accuracy_by_group(correct, groups[~first]).accuracy.min())

        return max(self.cs, key=worst_group)

    def _draw(self, pool: Pool, rows: Tensor, groups: Tensor, c: float, draw: int) -> Tensor:
        """[K, D + 1], from as many rows of each group as the smallest has."""
        sizes = groups.unique(return_counts=True)[1]
        # liblinear's copies of a row take eight times its size.
        each = min(int(sizes.min()), max(SAMPLE // len(sizes), 1))
        rows = rows[even_rows(groups, each * len(sizes), pool.seed + draw)]
        features, labels = self.standardised(pool.embeddings[rows]).numpy(), pool.labels[rows]
        model = LogisticRegression(C=c, l1_ratio=1, solver="liblinear", random_state=0)
        seen = labels.unique()
        if len(seen) == 2:
            return coefficients_of(model.fit(features, labels.numpy()))
        # liblinear takes two classes at a time: each against the rest.
        pairs = [coefficients_of(model.fit(features, (labels == y).numpy())) for y in seen]
        return torch.stack([own - rest for rest, own in pairs])


def _members(task: Task, pool: Pool) -> list[Tensor]:
    """The rows of each group that has any: those in val, or if val has none, all."""
    members = rows_by_group(task, pool.labels, pool.attributes)
    in_val = [rows[pool.is_val[rows]] for rows in members]
    for groups in (in_val, members):
        if filled := [rows for rows in groups if len(rows)]:
            return filled
    raise UserError(
        "dfr needs images with both a class and an attribute label, and found none. "
        "Fill in the attributes, or use balanced, which infers them."
    )
