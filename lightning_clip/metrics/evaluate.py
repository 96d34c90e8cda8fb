"""From a run's scores to the content of metrics.json."""

from itertools import combinations

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_clip import __version__
from lightning_clip.config.section import SPLITS
from lightning_clip.data.dataset import is_parted
from lightning_clip.embedding.encoded import Encoded, Run
from lightning_clip.methods.base import Finer, Method
from lightning_clip.metrics.audit import audit, audited_columns, column_names, gap_columns
from lightning_clip.metrics.breakdown import Groups, Score, Scorer, confusion, detail, margins
from lightning_clip.metrics.gaps import largest_gaps, measure_gaps
from lightning_clip.metrics.schema import SUMMARY, Json, number
from lightning_clip.utils.versions import METRICS_VERSION

TOP = 5
CHUNK = 8192  # images scored at a time


def evaluate(run: Run) -> Json:
    """Plain JSON values. A figure without images behind it is None."""
    data, rows = run.data, run.rows
    table = data.table.iloc[rows.numpy()]
    labels = table["label"].to_numpy()
    groups = Groups(labels, table["attribute"].to_numpy(), data.task, data.train_counts)
    predictions = run.predictions()
    metrics = _outline(run, table, groups, predictions)
    if not len(groups.scored):
        return metrics

    scorer = Scorer(groups, table["unit"].to_numpy())
    correct = {name: predicted == labels for name, predicted in predictions.items()}
    scores = {name: scorer.score(right) for name, right in correct.items()}
    for name, versus in _paired(scores).items():
        tables = _tables(scorer, predictions[name], run.scores[name], name in run.methods)
        metrics["methods"][name] |= scores[name].summary | {"versus": versus} | tables
    scored_rows, classes = rows.numpy()[groups.scored], data.task.classes
    audited = audited_columns(run, scored_rows)
    answers = {name: predicted[groups.scored] for name, predicted in predictions.items()}
    columns = gap_columns(run, audited, scored_rows)
    gaps = measure_gaps(columns, groups.labels, scorer.units, answers, classes)
    for name in predictions:
        metrics["methods"][name] |= largest_gaps(gaps, name, classes)
    probe = PromptProbe(data, rows, scorer)
    scored = {name: right[groups.scored] for name, right in correct.items()}
    return metrics | {
        "groups": scorer.breakdown.sizes(groups.listed),
        "audit": audit(metrics["columns"], audited, scorer, scored),
        "gaps": gaps,
        "prompt_sets": probe.prompt_sets(),
        "fine_grained": probe.fine_grained(),
    }


def _outline(
    run: Run, table: pd.DataFrame, groups: Groups, predictions: dict[str, np.ndarray]
) -> Json:
    """All that can be said without labels."""
    config, task = run.config, run.data.task
    blank = int(groups.cell_counts[:, -1].sum()) if task.attributes else 0
    return {
        "format_version": METRICS_VERSION,
        "release": __version__,
        "split": config.data.evaluate,
        "samples": {
            "read": len(table),
            "skipped": int((run.data.skipped["split"] == config.data.evaluate).sum()),
            "left_out": sum(map(len, run.data.left_out.values())),
            "scored": len(groups.scored),
            "unlabelled": len(table) - len(groups.scored),
            "blank_attribute": blank,
            "units": int(table["unit"].nunique()),
        },
        "left_out": {reason: len(keys) for reason, keys in run.data.left_out.items()},
        "copies": {
            "pictures": len(run.data.copies),
            "images": sum(map(len, run.data.copies)),
            "parted": sum(map(is_parted, run.data.copies)),
        },
        "classes": task.classes,
        "attributes": task.attributes,
        "columns": column_names(run),
        "worst_over": groups.layout.over,
        "baseline": "zero_shot" if "zero_shot" in predictions else next(iter(predictions)),
        "groups": {},
        "methods": {
            name: dict.fromkeys(SUMMARY)
            | _supervision(run, run.methods.get(name))
            | {
                "predicted": np.bincount(predicted + 1, minlength=len(task.classes) + 1)[
                    1:
                ].tolist()
            }
            | {"groups": {}}
            for name, predicted in predictions.items()
        },
        "audit": [],
        "gaps": {},
        "prompt_sets": None,
        "fine_grained": {},
    }


def _supervision(run: Run, method: Method | None) -> Json:
    """What the method was given to fit on. Of a prediction column, that is not known."""
    if method is None:
        counts = dict.fromkeys(("images", "class_labels", "attribute_labels"), 0)
        return {
            "is_column": True,
            "uses": [],
            "subclass_names": False,
            "pool": {"splits": []} | counts,
        }
    pool = run.data.table.iloc[run.data.rows(method.pool).numpy()]
    present = set(pool["split"].unique())

    def given(kind: str, column: str) -> int:
        return int((pool[column] >= 0).sum()) if kind in method.uses else 0

    return {
        "is_column": False,
        "uses": sorted(method.uses),
        "subclass_names": method.reads_subclasses and bool(run.data.task.subclasses),
        "pool": {
            "splits": [split for split in SPLITS if split in present],
            "images": len(pool),
            "class_labels": given("class", "label"),
            "attribute_labels": given("attribute", "attribute"),
        },
    }


def _paired(scores: dict[str, Score]) -> dict[str, dict[str, Json]]:
    """[a][b]: method a minus method b."""
    versus: dict[str, dict[str, Json]] = {name: {} for name in scores}
    for a, b in combinations(scores, 2):
        versus[a][b] = scores[a].minus(scores[b])
        versus[b][a] = {key: _negated(value) for key, value in versus[a][b].items()}
    return versus


def _negated(value: float | list[float]) -> float | list[float]:
    """Of a difference or of its interval."""
    if isinstance(value, list):
        return [-value[1], -value[0]]
    return 0 - value  # and never -0.0


def _tables(scorer: Scorer, predictions: np.ndarray, scores: Tensor, has_scores: bool) -> Json:
    groups, names = scorer.groups, scorer.breakdown.names
    predictions = predictions[groups.scored]
    by_class, by_group = detail(groups, predictions, margins(scores[groups.scored]).numpy())
    if not has_scores:  # classes alone put the images in no order
        by_class["auroc"][:] = by_group["auroc"][:] = np.nan
    filled = scorer.breakdown.groups(predictions == groups.labels)
    empty = {"accuracy": None, "count": 0, "interval": None}
    return {
        "groups": {names[g]: filled.get(names[g], empty) | _at(by_group, g) for g in groups.listed},
        "classes": {name: _at(by_class, y) for y, name in enumerate(groups.task.classes)},
        "confusion": confusion(groups.labels, predictions, groups.shape[0]).tolist(),
    }


def _at(columns: dict[str, np.ndarray], index: int) -> Json:
    return {name: number(values[index]) for name, values in columns.items()}


class PromptProbe:
    """Scores prompts on the evaluated images. Worst groups are always the task's own."""

    def __init__(self, data: Encoded, rows: Tensor, scorer: Scorer) -> None:
        self.data, self.rows, self.scorer = data, rows, scorer
        self.table = data.table.iloc[rows.numpy()]
        self.labels = self.table["label"].to_numpy()
        self.attributes = self.table["attribute"].to_numpy()

    def prompt_sets(self) -> Json | None:
        """Each set beside the task's own class_prompts, and the spread between them all."""
        task = self.data.task
        if not task.prompt_sets:
            return None
        wordings = dict(task.prompt_sets)
        if task.class_prompts not in wordings.values():
            wordings = {"class_prompts": task.class_prompts} | wordings
        texts = {name: task.replace(class_prompts=w).class_texts() for name, w in wordings.items()}
        scores = {
            name: self.scorer.score(self._top(self.data.prompts.merged(text))[:, 0] == self.labels)
            for name, text in texts.items()
        }
        order = sorted(scores, key=lambda name: scores[name].summary["worst_group"])
        return {
            "sets": {name: score.summary for name, score in scores.items()},
            "lowest": order[0],
            "highest": order[-1],
            "spread": scores[order[-1]].minus(scores[order[0]]),
        }

    def fine_grained(self) -> dict[str, Json]:
        """The analyses for which the task has prompts and the table has the truth."""
        task, prompts = self.data.task, self.data.prompts
        found: dict[str, Json | None] = {}
        if task.subclasses:
            found |= self._finer("subclass", prompts.subclasses, self.labels, task.classes)
        can_guess = len(task.attributes) > 1 and task.has_attribute_words
        if can_guess and self.scorer.groups.layout.over != "classes":
            if task.words_its_attributes:
                guess = self._top(prompts.attributes)[:, 0]
                found["attribute"] = self._score(guess == self.attributes, self.attributes >= 0)
            if task.subattributes:
                finer = prompts.subattributes
                found |= self._finer("subattribute", finer, self.attributes, task.attributes)
        return {name: result for name, result in found.items() if result}

    def _finer(
        self, column: str, finer: Finer, parents: np.ndarray, parent_names: list[str]
    ) -> dict[str, Json | None]:
        """`parents` [N] is each image's class or attribute, and `column` has its finer name."""
        top = self._top(finer.embeddings)
        found = {}
        if column in self.table:
            names = _plain(finer.names)
            truth = _plain(self.table[column])
            # A parent without finer names stands for itself. A blank, -1, takes the last entry.
            parent = _plain([*parent_names, ""])[parents]
            truth = np.where((truth == "") & pd.Series(parent).isin(names), parent, truth)
            found = self._top_k(column, top, names, truth)
        guess = finer.parents.numpy()[top[:, 0]]
        return found | {f"{column}_binarized": self._score(guess == parents, parents >= 0)}

    def _top_k(
        self, column: str, top: np.ndarray, names: np.ndarray, truth: np.ndarray
    ) -> dict[str, Json | None]:
        """`top` [N, k] indexes `names`. `truth` [N] is a name, or "" where it is not known."""
        known = truth != ""
        matches = names[top] == truth[:, None]
        unlisted = known & ~pd.Series(truth).isin(names) & (self.labels >= 0)
        found = {}
        for k in (1, TOP) if len(names) > TOP else (1,):
            result = self._score(matches[:, :k].any(1), known)
            found[f"{column}_top{k}"] = result and result | {"unlisted": int(unlisted.sum())}
        return found

    def _top(self, prompts: Tensor) -> np.ndarray:
        """[N, up to TOP]: the nearest prompts; a tie for first place goes to the lowest index."""
        parts = []
        for rows in self.rows.split(CHUNK):
            scores = self.data.embeddings[rows] @ prompts.T
            first = scores.argmax(1, keepdim=True)
            parts.append(scores.scatter_(1, first, torch.inf).topk(min(TOP, len(prompts))).indices)
        return torch.cat(parts).numpy()

    def _score(self, correct: np.ndarray, known: np.ndarray) -> Json | None:
        """On the labelled images whose right answer is known."""
        labels = np.where(known, self.labels, -1)
        groups = Groups(labels, self.attributes, self.data.task, self.data.train_counts)
        if not len(groups.scored):
            return None
        scorer = Scorer(groups, self.table["unit"].to_numpy())
        return scorer.score(correct).summary | {"count": len(groups.scored)}


def _plain(names: list[str] | pd.Series) -> np.ndarray:
    """Without regard to case, and with underscores as spaces."""
    texts = pd.Series(names).astype("string").fillna("")
    return texts.str.replace("_", " ").str.strip().str.lower().to_numpy()
