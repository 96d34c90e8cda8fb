"""What zero-shot CLIP makes of other prompts: alternative wordings, finer names, the attribute."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_clip.analysis.breakdown import Scorer
from lightning_clip.analysis.groups import Groups
from lightning_clip.analysis.schema import Json
from lightning_clip.encoded import Encoded
from lightning_clip.methods.prompts import Finer

TOP = 5
CHUNK = 8192  # images scored at a time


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
        if len(task.attributes) > 1 and self.scorer.groups.layout.over != "classes":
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
