"""The worst group's images, scored for their own group and for the group that takes them."""

from typing import Any

import torch
from torch import Tensor

from lightning_clip.analysis.diagnose.finding import Finding
from lightning_clip.analysis.diagnose.subject import Subject
from lightning_clip.methods.base import Pool

TITLE = "The worst group against its rival"


def rivalry(subject: Subject) -> Finding:
    candidates = (group for group in subject.accuracy if group in subject.described)
    own = next((group for group in candidates if len(subject.held_out(group))), None)
    if own is None:
        return Finding.not_drawn("rivalry", TITLE, subject.why_not_described)
    rows = subject.held_out(own)
    images = subject.data.embeddings[rows]
    dat = subject.dat.fit(subject.data.prompts, _pool(subject))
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
    sentence = _sentence(numbers)
    if own != subject.worst:
        worst, source = subject.names[subject.worst], subject.pool.source
        sentence += f" {worst} does worse, but has too few images in {source}."
    return Finding("rivalry", TITLE, sentence, numbers)


def _sentence(numbers: dict[str, Any]) -> str:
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


def _pool(subject: Subject) -> Pool:
    data, rows = subject.data, torch.cat(subject.pool.members).sort().values
    labels, attributes, units = (data.column(c, rows) for c in ("label", "attribute", "unit"))
    is_val = torch.isin(rows, data.rows(["val"]))
    return Pool(data.embeddings[rows], labels, attributes, is_val, units, seed=data.seed)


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
