"""A method's mistakes: the words that go with them, and the worst group's rival."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtri
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.config.section import SPLITS
from lightning_clip.embedding.encoded import BATCH_SIZE, Encoded, Run
from lightning_clip.finding.vocabulary import OWN, Vocabulary
from lightning_clip.methods.base import UNKNOWN
from lightning_clip.methods.running import score_method
from lightning_clip.metrics.breakdown import auroc, margins
from lightning_clip.metrics.schema import Json
from lightning_clip.studies.diagnose.subject import Finding, Subject

ERRORS, HARDEST = "errors", "hardest images"  # what is compared with the rest of its class
NEARLY_ALL, MOST = 0.98, 0.9  # of the answers, and of the labels

NO_COST = {"accuracy_nearest_fifth": None, "accuracy_rest": None}
MIN_SIDE = 3  # errors, and images without one, that a class needs
FALSE_ALARMS = 0.05  # the chance that any word of any class is called clear by luck
CLASSES_NAMED = 3
CHUNK = 256  # words whose cosines are held at a time


def one_answer(metrics: Json, method: str) -> str | None:
    """What to say of a method that answers one class nearly throughout, where the labels do not."""
    result = metrics["methods"][method]
    counts = np.array(result["confusion"])
    answers, label = counts.sum(0) / counts.sum(), int(counts.sum(0).argmax())
    if answers[label] < NEARLY_ALL or counts[label].sum() / counts.sum() > MOST:
        return None
    share = "all" if answers[label] == 1 else f"{answers[label]:.1%}"
    cause = (
        "That class's prompt lies nearer to all of them, whatever they show. Reword "
        "task.class_prompts, or learn from labels."
        if method == "zero_shot"
        else "Mend that first, since no cue explains it."
    )
    return f"{method} answers “{metrics['classes'][label]}” for {share} of the images. {cause}"


def error_words(run: Run, method: str, vocabulary: Vocabulary) -> Finding:
    """Users act on this ranking, so it leaves the test split alone unless that gives none."""
    data, fitted = run.data, run.methods.get(method)
    # On the images that it learnt from, a model's errors are too few, and not typical.
    seen = ("train",) if fitted is None else fitted.pool if "class" in fitted.uses else ()
    unseen = [split for split in SPLITS if split not in seen or split == run.config.data.evaluate]
    choices = [splits for splits in ([s for s in unseen if s != "test"], unseen) if splits]
    judges = {ERRORS: _errors} | ({HARDEST: _hardest} if fitted else {})
    for (compared, judge), splits in product(judges.items(), choices if vocabulary.words else []):
        rows = data.rows(splits)
        rows, wrong = judge(run, method, rows[data.column("label", rows) != UNKNOWN])
        numbers = _rank_classes(data, rows, wrong, vocabulary)
        if numbers["classes"]:
            present = set(data.table["split"].iloc[rows.numpy()])
            numbers["splits"] = [split for split in splits if split in present]
            numbers["compared"] = compared
            if compared == HARDEST:  # they are no errors, so their share is no accuracy
                numbers["classes"] = [entry | NO_COST for entry in numbers["classes"]]
            title = f"Words that go with the {compared}"
            return Finding("words", title, _words_sentence(numbers), numbers)
    reason = f"no class has {MIN_SIDE} errors and {MIN_SIDE} right answers"
    reason = reason if vocabulary.words else "each of your words names a class"
    return Finding.not_drawn("words", f"Words that go with the {ERRORS}", reason)


def _errors(run: Run, method: str, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows that have a prediction, and whether it is wrong."""
    predicted = run.predict(method, rows)
    known = predicted != UNKNOWN
    return rows[known], (predicted != run.data.column("label", rows))[known]


def _hardest(run: Run, method: str, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Where each class is all right or all wrong, the fifth that it scores lowest stands in."""
    data, fitted = run.data, run.methods[method]
    rows = rows[data.can_score(fitted, rows)]
    labels, leads = data.column("label", rows), [torch.empty(0)]
    for part in filter(len, rows.split(BATCH_SIZE)):
        scores = score_method(fitted, data.queries_of(fitted, part), len(data.task.classes), 0)
        leads.append(margins(scores).gather(0, data.column("label", part)[None])[0])
    ranks = pd.Series(torch.cat(leads).numpy()).groupby(labels.numpy()).rank(pct=True)
    return rows, torch.tensor(ranks.to_numpy() <= 1 / 5)


@dataclass(frozen=True)
class _Ranking:
    name: str
    wrong: np.ndarray  # [N]
    step: np.ndarray  # [D], the errors' mean image less that of the others
    aucs: np.ndarray  # [W]
    variance: float  # of the AUC of a word that has nothing to do with the errors

    def describe(self, vocabulary: Vocabulary, tests: int) -> dict[str, Any]:
        """The AUC tells a word from chance. It cannot order them: a strong cue gives many a 1."""
        threshold = 0.5 + ndtri(1 - FALSE_ALARMS / tests) * np.sqrt(self.variance)  # Bonferroni
        clear = self.aucs > threshold
        step = torch.from_numpy(self.step).float()
        fits = (vocabulary.directions @ normalize(step, dim=0)).numpy() > vocabulary.min_fit
        columns = {
            "word": vocabulary.words,
            "gap": (vocabulary.embeddings @ step).tolist(),
            "auc": self.aucs.tolist(),
            "clear": clear.tolist(),
            "fits": (fits | np.isin(vocabulary.topics, OWN)).tolist(),
        }
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return {
            "class": self.name,
            "count": len(self.wrong),
            "errors": int(self.wrong.sum()),
            "clear": bool(clear.any()),
            "words": sorted(rows, key=lambda row: (-row["clear"] * (1 + row["fits"]), -row["gap"])),
        }


def _rank_classes(
    data: Encoded, rows: Tensor, is_wrong: Tensor, vocabulary: Vocabulary
) -> dict[str, Any]:
    """Classes with a clear word come first, and among them those with the lowest accuracy."""
    labels, words, texts = data.column("label", rows), vocabulary.words, vocabulary.embeddings
    tests = len(words) * (len(data.task.classes) + 1)
    rankings, classes = [], []
    for label, name in enumerate(data.task.classes):
        own = rows[labels == label]
        images = data.embeddings[own]
        wrong = is_wrong[labels == label].numpy()
        if min(wrong.sum(), (~wrong).sum()) >= MIN_SIDE:
            step = (images[wrong].mean(0) - images[~wrong].mean(0)).numpy()
            cosines = (row for part in texts.split(CHUNK) for row in (part @ images.T).numpy())
            aucs = np.array([auroc(row, wrong) for row in cosines])
            variance = _null_variance(wrong, data.column("unit", own).numpy())
            rankings.append(_Ranking(name, wrong, step, aucs, variance))
            entry = rankings[-1].describe(vocabulary, tests)
            first = texts[words.index(entry["words"][0]["word"])]
            classes.append(entry | _cost(images @ first, wrong))
    classes.sort(key=lambda entry: (not entry["clear"], -entry["errors"] / entry["count"]))
    together = _pooled(rankings).describe(vocabulary, tests) if len(rankings) > 2 else None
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
    step = np.average([ranking.step for ranking in rankings], axis=0, weights=weights)
    aucs = np.average([ranking.aucs for ranking in rankings], axis=0, weights=weights)
    wrong = np.concatenate([ranking.wrong for ranking in rankings])
    return _Ranking("all together", wrong, step, aucs, 1 / weights.sum())


def _clear_words(entry: dict[str, Any]) -> list[str]:
    first = [word for word in entry["words"][:3] if word["clear"] and word["fits"]]
    return [word["word"].removeprefix("with ") for word in first]


def _words_sentence(numbers: dict[str, Any]) -> str:
    clear = list(filter(_clear_words, numbers["classes"]))
    compared = numbers["compared"]
    sentences = [
        f"The errors on {entry['class']} go with {_quoted(_clear_words(entry))}: accuracy is "
        f"{entry['accuracy_nearest_fifth']:.0%} on the fifth of its images nearest to "
        f"{_quoted(_clear_words(entry)[:1])}, and {entry['accuracy_rest']:.0%} on the rest."
        if compared == ERRORS
        else f"Those of {entry['class']} go with {_quoted(_clear_words(entry))}."
        for entry in clear[:CLASSES_NAMED]
    ]
    if len(clear) > CLASSES_NAMED:
        sentences.append(f"In all, {len(clear):,} classes have such a word.")
    if (together := numbers["together"]) and _clear_words(together):
        words = _quoted(_clear_words(together))
        sentences.append(f"Over all classes, the {compared} go with {words}.")
    if not sentences and any(e["clear"] for e in filter(None, [*numbers["classes"], together])):
        sentences.append(
            f"The {compared} differ from the other images, but no word describes how. Look at "
            "them, and try words of your own in diagnose.words."
        )
    elif not sentences:
        errors = sum(entry["errors"] for entry in numbers["classes"])
        sentences.append(
            f"No word stands out from chance among these {errors:,} {compared}. They may be too "
            "few, or need other words."
        )
    if compared == HARDEST:
        sentences.insert(
            0,
            "No class has both errors and right answers to compare, so these are the hardest "
            "images: the fifth of each class that scores lowest for it.",
        )
    return f"{' '.join(sentences)} Measured on {_joined(numbers['splits'])}."


def _joined(words: list[str]) -> str:
    """As in a sentence."""
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def _quoted(words: list[str]) -> str:
    return _joined([f"“{word}”" for word in words])


def rivalry(subject: Subject) -> Finding:
    candidates = (group for group in subject.accuracy if group in subject.described)
    own = next((group for group in candidates if len(subject.held_out(group))), None)
    noun = subject.noun_of(subject.worst if own is None else own)
    title = f"The worst {noun} against its rival"
    if own is None:
        return Finding.not_drawn("rivalry", title, subject.why_not_described)
    rows = subject.held_out(own)
    images = subject.data.embeddings[rows]
    pooled = torch.cat(subject.pool.members).sort().values
    members = [torch.searchsorted(pooled, group) for group in subject.pool.members]
    pool = subject.data.pool_of(subject.dat, pooled)
    dat = subject.dat.fit_groups(subject.data.prompts, pool, members)
    rival = _rival(subject, own, subject.predictions[rows], images.mean(0))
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
        "noun": noun,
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
    return Finding("rivalry", title, sentence, numbers)


def _rivalry_sentence(numbers: dict[str, Any]) -> str:
    wins, noun = numbers["own_wins"], numbers["noun"]
    change = 100 * (wins["dat"] - wins["cosine"])
    effect = "helps" if change >= 1 else "hurts" if change <= -1 else "makes no difference to"
    return (
        f"Of {numbers['count']:,} images of {numbers['own']}, {wins['cosine']:.0%} are nearer to "
        f"their own prompt than to that of {numbers['rival']}, {wins['density']:.0%} are denser "
        f"among their own {noun}'s references (lower {numbers['estimator'].upper()}), and "
        f"{wins['dat']:.0%} get the higher DAT score from their own {noun}: weighing by density "
        f"{effect} this {noun}."
    )


def _rival(subject: Subject, own: int, predictions: Tensor, centre: Tensor) -> int:
    """Of the commonest wrong answer, the group with the same attribute, or the nearest."""
    votes = predictions.bincount(minlength=len(subject.task.classes)).tolist()
    others = (g for g in subject.described if subject.label_of(g) != subject.label_of(own))

    def threat(group: int) -> tuple[int, bool, float]:
        is_alike = subject.attribute_of(group) == subject.attribute_of(own)
        nearness = subject.data.embeddings[subject.pool.members[group]].mean(0) @ centre
        return votes[subject.label_of(group)], is_alike and subject.noun == "group", float(nearness)

    return max(others, key=threat)


def _finite(values: Tensor) -> list[float]:
    """A large lambda overflows even float64, and JSON has no infinity."""
    return values.nan_to_num().tolist()
