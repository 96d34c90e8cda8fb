"""Scoring a grid of settings: chosen on val, and only reported on test."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from logging import LogRecord
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_clip.config.studies import SweepConfig
from lightning_clip.embedding.encoded import Encoded
from lightning_clip.methods.base import UNKNOWN, Method, Pool, Prompts, Queries
from lightning_clip.methods.dat import VARIANT_SETTINGS, Dat, DatStar
from lightning_clip.methods.parts.rows import stratified_folds
from lightning_clip.methods.registry import checked_settings
from lightning_clip.methods.running import fit_method, score_method
from lightning_clip.metrics.breakdown import Groups
from lightning_clip.report.wording import noun_for
from lightning_clip.utils.console import log, progress
from lightning_clip.utils.errors import UserError

MAX_POINTS = 20_000

Family = dict[int, Any]
"""Unfitted methods that one fit can serve, by their place in the grid."""


@dataclass(frozen=True)
class Sweep:
    method: str
    swept: list[str]  # the names of the settings in the grid
    settings: list[dict[str, Any]]  # all settings of each combination
    results: pd.DataFrame  # a row for each: held_out, then <split>_<summary> for each split
    groups: dict[str, pd.DataFrame]  # for each split, a row for each: the accuracy of each group
    sizes: dict[str, int]  # labelled images in each split, the one that chooses first
    folds: int
    nouns: dict[str, str]  # for each split, what its `worst_group` is the worst of

    @property
    def chosen_on(self) -> str:
        return next(iter(self.sizes))

    @property
    def ranking(self) -> list[int]:
        """By worst group; ties go to the better mean of groups, then to the earlier in the grid."""
        columns = [f"{self.chosen_on}_{name}" for name in ("mean_of_groups", "worst_group")]
        return np.lexsort(-self.results[columns].to_numpy().T).tolist()


def grid_points(options: SweepConfig, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The method's checked settings at each combination, the last name varying fastest."""
    if not options.grid:
        raise UserError(
            "sweep.grid is empty. List values for a setting, as in --sweep.grid.k '[5, 10]', "
            "or start from --config ablation_all.yaml."
        )
    if (size := prod(map(len, options.grid.values()))) > MAX_POINTS:
        raise UserError(
            f"sweep.grid has {size:,} combinations; the limit is {MAX_POINTS:,}. List fewer values."
        )
    fixed = checked_settings(options.method, settings)
    try:
        axes = [_axis(options, name, settings) for name in options.grid]
    except UserError as error:
        raise UserError(f"In sweep.grid: {error}") from error
    points = [fixed | dict(zip(options.grid, values, strict=True)) for values in product(*axes)]
    if any("test" in point.get("pool", ()) for point in points):
        raise UserError("A sweep only reports test, so pool cannot hold it. Use train or val.")
    return points


def _axis(options: SweepConfig, name: str, settings: Mapping[str, Any]) -> list[Any]:
    """A setting's distinct values, in their declared type."""
    given = [[v] if name == "pool" and isinstance(v, str) else v for v in options.grid[name]]
    values = (checked_settings(options.method, {**settings, name: v})[name] for v in given)
    return list({repr(value): value for value in values}.values())


def sweep(
    data: Encoded, name: str, methods: list[Method], swept: list[str], folds: int, test: bool
) -> Sweep:
    labelled = data.table.loc[data.table["label"] != UNKNOWN, "split"].value_counts()
    choice = next((split for split in ("val", "train") if split in labelled), None)
    if choice is None:
        raise UserError(
            "A sweep chooses on val, or else on folds of the method's pool, and no image there has "
            "a label. Move some labelled images to val."
        )
    splits = [choice, "test"] if test and "test" in labelled else [choice]
    correct = _correct(data, methods, splits, folds)
    held_out = [choice in method.pool for method in methods]
    tables = {split: _accuracies(data, split, correct[split]) for split in splits}
    summaries = [summary.add_prefix(f"{split}_") for split, (summary, *_) in tables.items()]
    return Sweep(
        method=name,
        swept=swept,
        settings=[method.settings() for method in methods],
        results=pd.concat([pd.DataFrame({"held_out": held_out}), *summaries], axis=1),
        groups={split: groups for split, (_, groups, _) in tables.items()},
        sizes={split: int(labelled[split]) for split in splits},
        folds=folds,
        nouns={split: noun for split, (*_, noun) in tables.items()},
    )


def _correct(
    data: Encoded, methods: list[Method], splits: list[str], folds: int
) -> dict[str, np.ndarray]:
    """For each split, [methods, images]: whether the method gets the image right."""
    correct = {split: np.zeros((len(methods), len(data.rows([split]))), bool) for split in splits}
    passes = sum(folds if split in method.pool else 1 for method in methods for split in splits)
    with progress("Sweeping", passes, "pass", delay=2) as bar, _each_note_once():
        for family in _grouped(dict(enumerate(methods)), _fit_key):
            for split, part, pool, queries in _passes(data, _any_of(family), splits, folds):
                labels = data.column("label", data.rows([split]))[part]
                for index, scores in _family_scores(family, data.prompts, pool, queries):
                    correct[split][index, part.numpy()] = (scores.argmax(1) == labels).numpy()
                    bar.update()
    return correct


@contextmanager
def _each_note_once() -> Iterator[None]:
    """Every fit would repeat a method's warnings, thousands of times in a large grid."""
    counts: Counter[object] = Counter()

    def is_new(record: LogRecord) -> bool:
        counts[record.msg] += 1
        return counts[record.msg] == 1

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


def _passes(
    data: Encoded, method: Method, splits: list[str], folds: int
) -> Iterator[tuple[str, Tensor, Pool, Queries]]:
    """A split, some of its rows, a pool that is apart from them, and their queries."""
    pool_rows = data.rows_to_fit(method.pool)
    for split in splits:
        rows = data.rows([split])
        fold = _folds(data, rows, folds) if split in method.pool else torch.zeros_like(rows)
        for number in fold.unique():
            part = (fold == number).nonzero().flatten()
            apart = _apart(data.table, pool_rows, rows[part])
            if len(pool_rows) and not apart.any():
                raise UserError(
                    f"Without the {split} images that it is judged on, and their data.unit, pool "
                    f"{' and '.join(method.pool)} is empty. Add images or units, or another split."
                )
            pool = data.pool_of(method, pool_rows[apart])
            yield split, part, pool, data.queries_of(method, rows[part])


def _folds(data: Encoded, rows: Tensor, count: int) -> Tensor:
    labels, attributes, units = (data.column(name, rows) for name in ("label", "attribute", "unit"))
    # Less UNKNOWN, a blank is 0: it is a stratum like any other.
    cells = (labels - UNKNOWN) * (len(data.task.attributes) + 1) + attributes - UNKNOWN
    return stratified_folds(cells, units, count, data.seed)


def _apart(table: pd.DataFrame, rows: Tensor, scored: Tensor) -> Tensor:
    """Which of `rows` share no unit with the scored rows, and are no copy of one of them."""
    identities = table.filter(["unit", "_digest"])
    taken = identities.iloc[scored.numpy()].to_dict("list")
    return torch.tensor(~identities.iloc[rows.numpy()].isin(taken).any(axis=1).to_numpy())


def _accuracies(
    data: Encoded, split: str, correct: np.ndarray
) -> tuple[pd.DataFrame, pd.DataFrame, str]:
    """For each row of `correct`, the summaries and each group's accuracy; and what groups are."""
    rows = data.rows([split])
    labels, attributes = data.column("label", rows), data.column("attribute", rows)
    groups = Groups(labels.numpy(), attributes.numpy(), data.task, data.train_counts)
    correct = correct[:, groups.scored]
    summaries, accuracies = map(groups.summary, correct), map(groups.accuracies, correct)
    return pd.DataFrame(summaries), pd.DataFrame(accuracies), noun_for(groups.layout.over)


def _family_scores(
    family: Family, prompts: Prompts, pool: Pool, queries: Queries
) -> Iterator[tuple[int, Tensor]]:
    """Each method's place in the grid, and its scores [N, C]."""
    if _shares_work(_any_of(family)):
        yield from _dat_scores(family, prompts, pool, queries.embeddings)
    else:
        for index, method in family.items():
            fitted = fit_method(method, prompts, pool)
            yield index, score_method(fitted, queries, len(prompts.task.classes), pool.seed)


def _any_of(family: Family) -> Any:
    return next(iter(family.values()))


def _shares_work(method: Method) -> bool:
    return type(method) in (Dat, DatStar)  # a subclass may choose or score in its own way


def _fit_key(method: Method) -> Hashable:
    ignored = VARIANT_SETTINGS if _shares_work(method) else ()
    return repr({name: value for name, value in method.settings().items() if name not in ignored})


def _grouped(family: Family, key: Callable[[Any], Hashable]) -> Iterable[Family]:
    groups: dict[Hashable, Family] = defaultdict(dict)
    for index, method in family.items():
        groups[key(method)][index] = method
    return groups.values()


def _dat_scores(
    family: Family, prompts: Prompts, pool: Pool, images: Tensor
) -> Iterator[tuple[int, Tensor]]:
    """Each step is taken once for all the settings that do not change it."""
    fitted = replace(_any_of(family)).fit(prompts, pool)
    for same_search in _grouped(family, lambda dat: (dat.metric, dat.shortlist)):
        widest = _variant(fitted, max(same_search.values(), key=lambda dat: dat.k))
        by_density = list(_grouped(same_search, lambda dat: (dat.k, dat.estimator)))
        if widest.uses_shortlist:  # which depends on lambda, so only the fit is shared
            for same_density in by_density:
                first = _variant(fitted, _any_of(same_density))
                for index, dat in same_density.items():
                    yield index, _variant(first, dat).score(Queries(images))
            continue
        cosines, class_cosines = fitted.cosines(images), images @ fitted.classes.T
        kinds = [(dat.k, dat.estimator) for dat in map(_any_of, by_density)]
        densities = widest.densities(images, kinds).unbind(1)
        for same_density, density in zip(by_density, densities, strict=True):
            for same_lambda in _grouped(same_density, lambda dat: dat.lambda_):
                group_scores = _variant(widest, _any_of(same_lambda)).group_scores(cosines, density)
                for index, dat in same_lambda.items():
                    yield index, _variant(widest, dat).class_scores(class_cosines, group_scores)


def _variant(fitted: Dat, unfitted: Dat) -> Dat:
    return fitted.variant(**unfitted.settings())
