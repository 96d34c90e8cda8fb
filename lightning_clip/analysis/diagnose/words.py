"""Which words tell a class's zero-shot errors from its other images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import ndtri
from torch import Tensor

from lightning_clip.analysis.auroc import auroc
from lightning_clip.analysis.diagnose.finding import Finding, joined, listed
from lightning_clip.config.analysis import DiagnoseConfig
from lightning_clip.encoded import Encoded
from lightning_clip.errors import UserError
from lightning_clip.methods.base import UNKNOWN

BUILT_IN = Path(__file__).with_name("words.txt")
MAX_WORDS = 5000
MIN_SIDE = 3  # errors, and images without one, that a class needs
FALSE_ALARMS = 0.05  # the chance that any word of any class is called clear by luck
CLASSES_NAMED = 3
CHUNK = 256  # words whose cosines are held at a time
TITLE = "Words that go with the errors"


def candidate_words(config: DiagnoseConfig) -> list[str]:
    words = list(config.words)
    if config.words_file or not words:
        words += _read_words(config.words_file or BUILT_IN)
    words = list(dict.fromkeys(words))
    if not 0 < len(words) <= MAX_WORDS:
        raise UserError(
            f"{config.words_file or 'diagnose.words'} gives {len(words):,} words. "
            f"List between 1 and {MAX_WORDS:,}, one a line."
        )
    return words


def error_words(data: Encoded, words: list[str], templates: list[str]) -> Finding:
    """Users act on this ranking, so it leaves the test split alone unless that gives none."""
    texts = data.prompts.merged([[t.replace("{word}", word) for t in templates] for word in words])
    for splits in (["train", "val"], ["train", "val", "test"]):
        rows = data.rows(splits)
        rows = rows[data.column("label", rows) != UNKNOWN]
        numbers = _rank_classes(data, rows, words, texts)
        if numbers["classes"]:
            present = set(data.table["split"].iloc[rows.numpy()])
            numbers["splits"] = [split for split in splits if split in present]
            return Finding("words", TITLE, _sentence(numbers), numbers)
    reason = f"no class has {MIN_SIDE} zero-shot errors and {MIN_SIDE} right answers"
    return Finding.not_drawn("words", TITLE, reason)


def _read_words(path: Path) -> list[str]:
    try:
        lines = map(str.strip, path.read_text(encoding="utf-8-sig").splitlines())
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"Cannot read {path}: {error}. Set diagnose.words_file to a UTF-8 text file."
        ) from error
    return [line for line in lines if line and not line.startswith("#")]


@dataclass(frozen=True)
class _Ranking:
    name: str
    wrong: np.ndarray  # [N]
    gaps: np.ndarray  # [W], the errors' mean cosine to each word, less the other images'
    aucs: np.ndarray  # [W]
    variance: float  # of the AUC of a word that has nothing to do with the errors

    def describe(self, words: list[str], tests: int) -> dict[str, Any]:
        """The AUC tells a word from chance. It cannot order them: a strong cue gives many a 1."""
        threshold = 0.5 + ndtri(1 - FALSE_ALARMS / tests) * np.sqrt(self.variance)  # Bonferroni
        clear = self.aucs > threshold
        rows: list[dict[str, Any]] = [
            {"word": word, "gap": float(gap), "auc": float(auc), "clear": bool(is_clear)}
            for word, gap, auc, is_clear in zip(words, self.gaps, self.aucs, clear, strict=True)
        ]
        return {
            "class": self.name,
            "count": len(self.wrong),
            "errors": int(self.wrong.sum()),
            "clear": bool(clear.any()),
            "words": sorted(rows, key=lambda row: (not row["clear"], -row["gap"])),
        }


def _rank_classes(data: Encoded, rows: Tensor, words: list[str], texts: Tensor) -> dict[str, Any]:
    """Classes with a clear word come first, and among them those with the lowest accuracy."""
    labels = data.column("label", rows)
    tests = len(words) * (len(data.task.classes) + 1)
    rankings, classes = [], []
    for label, name in enumerate(data.task.classes):
        own = rows[labels == label]
        images = data.embeddings[own]
        wrong = ((images @ data.prompts.classes.T).argmax(1) != label).numpy()
        if min(wrong.sum(), (~wrong).sum()) >= MIN_SIDE:
            gaps = (texts @ (images[wrong].mean(0) - images[~wrong].mean(0))).numpy()
            cosines = (row for part in texts.split(CHUNK) for row in (part @ images.T).numpy())
            aucs = np.array([auroc(row, wrong) for row in cosines])
            variance = _null_variance(wrong, data.column("unit", own).numpy())
            rankings.append(_Ranking(name, wrong, gaps, aucs, variance))
            entry = rankings[-1].describe(words, tests)
            first = texts[words.index(entry["words"][0]["word"])]
            classes.append(entry | _cost(images @ first, wrong))
    classes.sort(key=lambda entry: (not entry["clear"], -entry["errors"] / entry["count"]))
    together = _pooled(rankings).describe(words, tests) if len(rankings) > 2 else None
    return {"classes": classes, "together": together}


def _null_variance(wrong: np.ndarray, units: np.ndarray) -> float:
    """Mann and Whitney's, counting a unit once on each side."""
    errors, others = len(np.unique(units[wrong])), len(np.unique(units[~wrong]))
    return (errors + others + 1) / (12 * errors * others)


def _cost(cosines: Tensor, wrong: np.ndarray) -> dict[str, float]:
    """The accuracy on the fifth of the images that is nearest to a word, and on the rest."""
    order = cosines.argsort(descending=True).numpy()
    nearest, rest = np.split(~wrong[order], [len(order) // 5])
    return {"accuracy_nearest_fifth": float(nearest.mean()), "accuracy_rest": float(rest.mean())}


def _pooled(rankings: list[_Ranking]) -> _Ranking:
    """A cue that many small classes share may stand out in none of them alone."""
    weights = np.array([1 / ranking.variance for ranking in rankings])
    gaps, aucs = np.average([(r.gaps, r.aucs) for r in rankings], axis=0, weights=weights)
    wrong = np.concatenate([ranking.wrong for ranking in rankings])
    return _Ranking("all together", wrong, gaps, aucs, 1 / weights.sum())


def _clear_words(entry: dict[str, Any]) -> list[str]:
    return [word["word"] for word in entry["words"][:3] if word["clear"]]


def _sentence(numbers: dict[str, Any]) -> str:
    clear = [entry for entry in numbers["classes"] if entry["clear"]]
    sentences = [
        f"The errors on {entry['class']} go with {listed(_clear_words(entry))}: accuracy is "
        f"{entry['accuracy_nearest_fifth']:.0%} on the fifth of its images nearest to "
        f"{listed(_clear_words(entry)[:1])}, and {entry['accuracy_rest']:.0%} on the rest."
        for entry in clear[:CLASSES_NAMED]
    ]
    if len(clear) > CLASSES_NAMED:
        sentences.append(f"In all, {len(clear):,} classes have such a word.")
    if (together := numbers["together"]) and together["clear"]:
        sentences.append(f"Over all classes, the errors go with {listed(_clear_words(together))}.")
    nothing = "No word separates errors better than chance could: try others, or label more images."
    return f"{' '.join(sentences) or nothing} Measured on {joined(numbers['splits'])}."
