"""Zero-shot's mistakes: the words that go with them, and the worst group's rival."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from lightning_clip.embedding.encoded import Encoded
from lightning_clip.finding.vocabulary import Vocabulary
from lightning_clip.methods.base import UNKNOWN
from lightning_clip.metrics.breakdown import auroc
from lightning_clip.studies.diagnose.subject import Finding, Subject

WORDS_TITLE = "Words that go with the errors"
RIVALRY_TITLE = "The worst group against its rival"

MIN_SIDE = 3  # errors, and images without one, that a class needs
FALSE_ALARMS = 0.05  # the chance that any word of any class is called clear by luck
CLASSES_NAMED = 3
CHUNK = 256  # words whose cosines are held at a time


def error_words(data: Encoded, vocabulary: Vocabulary) -> Finding:
    """Users act on this ranking, so it leaves the test split alone unless that gives none."""
    words, texts = vocabulary.words, vocabulary.embeddings
    for splits in (["train", "val"], ["train", "val", "test"]):
        rows = data.rows(splits)
        rows = rows[data.column("label", rows) != UNKNOWN]
        numbers = _rank_classes(data, rows, words, texts)
        if numbers["classes"]:
            present = set(data.table["split"].iloc[rows.numpy()])
            numbers["splits"] = [split for split in splits if split in present]
            return Finding("words", WORDS_TITLE, _words_sentence(numbers), numbers)
    reason = f"no class has {MIN_SIDE} zero-shot errors and {MIN_SIDE} right answers"
    return Finding.not_drawn("words", WORDS_TITLE, reason)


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


def _words_sentence(numbers: dict[str, Any]) -> str:
    clear = [entry for entry in numbers["classes"] if entry["clear"]]
    sentences = [
        f"The errors on {entry['class']} go with {_quoted(_clear_words(entry))}: accuracy is "
        f"{entry['accuracy_nearest_fifth']:.0%} on the fifth of its images nearest to "
        f"{_quoted(_clear_words(entry)[:1])}, and {entry['accuracy_rest']:.0%} on the rest."
        for entry in clear[:CLASSES_NAMED]
    ]
    if len(clear) > CLASSES_NAMED:
        sentences.append(f"In all, {len(clear):,} classes have such a word.")
    if (together := numbers["together"]) and together["clear"]:
        sentences.append(f"Over all classes, the errors go with {_quoted(_clear_words(together))}.")
    nothing = "No word separates errors better than chance could: try others, or label more images."
    return f"{' '.join(sentences) or nothing} Measured on {_joined(numbers['splits'])}."


def _joined(words: list[str]) -> str:
    """As in a sentence."""
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def _quoted(words: list[str]) -> str:
    return _joined([f"“{word}”" for word in words])


def rivalry(subject: Subject) -> Finding:
    candidates = (group for group in subject.accuracy if group in subject.described)
    own = next((group for group in candidates if len(subject.held_out(group))), None)
    if own is None:
        return Finding.not_drawn("rivalry", RIVALRY_TITLE, subject.why_not_described)
    rows = subject.held_out(own)
    images = subject.data.embeddings[rows]
    pool = subject.data.pool_of(subject.dat, torch.cat(subject.pool.members).sort().values)
    dat = subject.dat.fit(subject.data.prompts, pool)
    nearness = dat.cosines(images.mean(0, keepdim=True)).flatten()
    rival = _rival(subject, own, subject.predictions[rows], nearness.tolist())
    both = torch.tensor([own, rival])
    cosines = images @ dat.groups.flatten(0, 1)[both].T
    density = dat.density_in(images, both.expand(len(images), -1))
    measures = {"cosine": cosines, "density": density, "dat": dat.group_scores(cosines, density)}
    pairs = {name: values.unbind(1) for name, values in measures.items()}
    wins = {
        name: float((ours < theirs if name == "density" else ours > theirs).double().mean())
        for name, (ours, theirs) in pairs.items()
    }
    numbers = {
        "own": subject.names[own],
        "rival": subject.names[rival],
        "count": len(rows),
        "estimator": dat.estimator,
        "own_wins": wins,
        "values": {
            name: {"own": _finite(ours), "rival": _finite(theirs)}
            for name, (ours, theirs) in pairs.items()
        },
    }
    sentence = _rivalry_sentence(numbers)
    if own != subject.worst:
        worst, source = subject.names[subject.worst], subject.pool.source
        sentence += f" {worst} does worse, but has too few images in {source}."
    return Finding("rivalry", RIVALRY_TITLE, sentence, numbers)


def _rivalry_sentence(numbers: dict[str, Any]) -> str:
    wins = numbers["own_wins"]
    change = 100 * (wins["dat"] - wins["cosine"])
    effect = "helps" if change >= 1 else "hurts" if change <= -1 else "makes no difference to"
    return (
        f"Of {numbers['count']:,} images of {numbers['own']}, {wins['cosine']:.0%} are nearer to "
        f"their own prompt than to that of {numbers['rival']}, {wins['density']:.0%} are denser "
        f"among their own group's references (lower {numbers['estimator'].upper()}), and "
        f"{wins['dat']:.0%} get the higher DAT score from their own group: weighing by density "
        f"{effect} this group."
    )


def _rival(subject: Subject, own: int, predictions: Tensor, nearness: list[float]) -> int:
    """Of the class that zero-shot most often answers wrongly, the group with the same attribute."""
    votes = predictions.bincount(minlength=len(subject.task.classes)).tolist()
    others = (g for g in subject.described if subject.label_of(g) != subject.label_of(own))

    def threat(group: int) -> tuple[int, bool, float]:
        is_alike = subject.attribute_of(group) == subject.attribute_of(own)
        return votes[subject.label_of(group)], is_alike, nearness[group]

    return max(others, key=threat)


def _finite(values: Tensor) -> list[float]:
    """A large lambda overflows even float64, and JSON has no infinity."""
    return values.nan_to_num().tolist()
