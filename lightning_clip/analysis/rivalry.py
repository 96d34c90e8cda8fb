"""The worst group's images, scored for their own group and for the group that takes them."""

import torch
from torch import Tensor

from lightning_clip.analysis.finding import Finding
from lightning_clip.analysis.subject import Subject
from lightning_clip.methods.base import Pool
from lightning_clip.methods.dat import MIN_REFERENCES

TITLE = "The worst group against its rival"


def rivalry(subject: Subject) -> Finding:
    source, members = subject.pool
    usable = [group for group, rows in enumerate(members) if len(rows) >= MIN_REFERENCES]
    own = next((g for g in subject.accuracy if g in usable and len(subject.held_out(g))), None)
    if own is None or len({group // subject.width for group in usable}) < 2:
        sentence = f"Not drawn: it needs two images in {source} from groups of two classes."
        return Finding("rivalry", TITLE, sentence, {})
    rows = subject.held_out(own)
    images = subject.data.embeddings[rows]
    dat = subject.dat.fit(subject.data.prompts, _pool(subject, torch.cat(members).sort().values))
    density = dat.density(images)
    measures = {  # each [N, G]
        "cosine": dat.cosines(images).flatten(1),
        "density": density.flatten(1),
        "dat": dat.group_scores(images, density).flatten(1),
    }
    rival = _rival(subject, own, usable, subject.predictions[rows], measures["cosine"])
    pairs = {name: (values[:, own], values[:, rival]) for name, values in measures.items()}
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
    change = 100 * (wins["dat"] - wins["cosine"])
    effect = "helps" if change >= 1 else "hurts" if change <= -1 else "makes no difference to"
    sentence = (
        f"Of {len(rows):,} images of {numbers['own']}, {wins['cosine']:.0%} are nearer to their "
        f"own prompt than to that of {numbers['rival']}, {wins['density']:.0%} are denser among "
        f"their own group's references (lower {dat.estimator.upper()}), and {wins['dat']:.0%} get "
        f"the higher DAT score from their own group: weighing by density {effect} this group."
    )
    if own != subject.worst:
        sentence += (
            f" {subject.names[subject.worst]} does worse, but has too few images in {source}."
        )
    return Finding("rivalry", TITLE, sentence, numbers)


def _pool(subject: Subject, rows: Tensor) -> Pool:
    data = subject.data
    labels, attributes, units = (data.column(c, rows) for c in ("label", "attribute", "unit"))
    is_val = torch.isin(rows, data.rows(["val"]))
    return Pool(data.embeddings[rows], labels, attributes, is_val, units, seed=data.seed)


def _rival(
    subject: Subject, own: int, usable: list[int], predictions: Tensor, cosines: Tensor
) -> int:
    """Of the class that zero-shot most often answers wrongly, the group with the same attribute."""
    votes = predictions.bincount(minlength=len(subject.task.classes)).tolist()
    nearness = cosines.mean(0).tolist()
    others = (group for group in usable if group // subject.width != own // subject.width)

    def threat(group: int) -> tuple[int, bool, float]:
        label, attribute = divmod(group, subject.width)
        return votes[label], attribute == own % subject.width, nearness[group]

    return max(others, key=threat)


def _finite(values: Tensor) -> list[float]:
    """A large lambda overflows even float64, and JSON has no infinity."""
    return values.nan_to_num().tolist()
