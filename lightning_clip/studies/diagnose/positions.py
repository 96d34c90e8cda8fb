"""Where images and prompts lie: principal components, the modality gap, and distances."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.studies.diagnose.subject import Finding, Subject
from sphere_knn.geometry import log_map

POINTS = 4000  # in one scatter plot, shared equally among the groups
QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
MEDIAN = QUANTILES.index(0.5)
SEPARATES = 0.25  # of the variance in the plane: two equal clouds 1.15 deviations apart
SHRINKAGE = 0.1  # the share of a group's mean variance that is added in every direction
MIN_RIDGE = 1e-12  # a group of identical images has no spread at all
BLOCK = 8192  # rows held in float64 at a time


def pca(subject: Subject) -> Finding:
    rows, data = torch.cat(subject.members), subject.data
    images = data.embeddings[rows]
    axes, shares = principal_axes(images)
    plane = data.embeddings @ axes.T - images.mean(0) @ axes.T
    explained = {"class": explained_by(plane[rows], data.column("label", rows))}
    if subject.noun == "group":
        explained["attribute"] = explained_by(plane[rows], data.column("attribute", rows))
    elif subject.noun == "found group":  # these have no values in common, and lie within classes
        sizes = torch.tensor(list(map(len, subject.members)))
        of_groups = explained_by(plane[rows], torch.repeat_interleave(sizes))
        explained["split into found groups"] = max(of_groups - explained["class"], 0)
    strongest = max(explained, key=explained.__getitem__)
    if explained[strongest] < SEPARATES:
        reading = f"the {subject.nouns} overlap here: the images differ most in something else"
    elif strongest == "class":
        reading = "the class is what stands out to the model"
    else:
        reading = f"the {strongest} stands out to the model more than the class does"
    parts = " and ".join(f"the {name} accounts for {v:.0%}" for name, v in explained.items())
    return Finding(
        "pca",
        "The images on their first two principal components",
        f"This plane holds {shares.sum():.0%} of the variance of the {len(rows):,} {subject.split} "
        f"embeddings. Within it {parts}, so {reading}.",
        subject.legend
        | {
            "variance": shares.tolist(),
            "explained_by": explained,
            "groups": _clouds(subject, plane),
        },
    )


def modality_gap(subject: Subject) -> Finding:
    embeddings = subject.data.embeddings
    images = embeddings[torch.cat(subject.members)]
    prompts, texts = _prompts(subject)
    centre = images.mean(0)
    gap = texts.mean(0) - centre
    along = normalize(gap, dim=0)
    across = principal_axes(images - (images @ along)[:, None] * along, 1)[0][0]
    axes = torch.stack([along, across], dim=1)
    cosines = {
        "image_image": mean_cosine_within(images),
        "prompt_prompt": mean_cosine_within(texts),
        "image_prompt": float(centre @ texts.mean(0)),
    }
    apart = cosines["image_prompt"] < min(cosines["image_image"], cosines["prompt_prompt"])
    reading = (
        "so prompts lie outside the cloud of images, and small differences in cosine decide"
        if apart
        else "so prompts lie among the images"
    )
    return Finding(
        "modality_gap",
        "The gap between images and prompts",
        f"The mean image and the mean prompt are {gap.norm():.2f} apart on a sphere of radius 1. "
        f"The mean cosine is {cosines['image_image']:.2f} between two images and "
        f"{cosines['image_prompt']:.2f} between an image and a prompt, {reading}.",
        subject.legend
        | {
            "gap": float(gap.norm()),
            "mean_cosine": cosines,
            "groups": _clouds(subject, embeddings @ axes - centre @ axes),
            "prompts": [
                prompt | {"point": point}
                for prompt, point in zip(prompts, ((texts - centre) @ axes).tolist(), strict=True)
            ],
        },
    )


def distance_from_mean(subject: Subject) -> Finding:
    source, members = subject.pool
    embeddings = subject.data.embeddings
    degrees = degrees_from(embeddings, embeddings[torch.cat(members)].mean(0))
    groups = [
        subject.summary(group)
        | {"degrees": degrees[subject.members[group]].quantile(torch.tensor(QUANTILES)).tolist()}
        for group in subject.accuracy
    ]
    ranking = sorted(groups, key=lambda group: -group["degrees"][MEDIAN])
    far, near, worst = (
        f"{group['group']} ({group['degrees'][MEDIAN]:.1f}°)"
        for group in (ranking[0], ranking[-1], groups[0])
    )
    place, noun = ranking.index(groups[0]) + 1, subject.noun_of(subject.worst)
    reading = (
        f"the {noun} that {subject.method} gets most wrong is also the least typical"
        if place == 1
        else f"the worst {noun}, {worst}, is number {place} of {len(groups)} from the far end, "
        "so distance alone does not explain its errors"
    )
    return Finding(
        "distance_from_mean",
        f"The distance of the {subject.nouns} from the mean image",
        f"By its median angle to the mean image of {source}, {far} lies furthest out and {near} "
        f"nearest; {reading}.",
        subject.legend | {"mean_of": source, "quantiles": list(QUANTILES), "groups": groups},
    )


def mahalanobis(subject: Subject) -> Finding:
    source, members = subject.pool
    title = f"Tangent-space Mahalanobis distance from {subject.nouns} to prompts"
    if not subject.described:
        return Finding.not_drawn("mahalanobis", title, subject.why_not_described)
    prompts, texts = _prompts(subject)
    worst_first = dict.fromkeys([*subject.accuracy, *subject.described])
    distances = {
        group: mahalanobis_distances(subject.data.embeddings[members[group]], texts)
        for group in worst_first
        if group in subject.described
    }
    groups = [
        subject.summary(group)
        | {"pool": len(members[group]), "distances": row.tolist()}
        | {"prompts": _own_prompts(subject, group)}
        for group, row in distances.items()
    ]
    return Finding(
        "mahalanobis",
        title,
        f"Each row measures the prompts in units of its own images' spread in {source}. "
        + _intruder(subject, distances),
        subject.legend | {"pool": source, "prompts": prompts, "groups": groups},
    )


def _intruder(subject: Subject, distances: dict[int, Tensor]) -> str:
    """Whether another class's group is nearer to the worst group's class prompt than it is."""
    worst = next(iter(distances))
    label = subject.label_of(worst)
    other = min(
        (group for group in distances if subject.label_of(group) != label),
        key=lambda group: float(distances[group][label]),
    )
    own, theirs = distances[worst][label], distances[other][label]
    names, prompt = subject.names, f"The {subject.task.classes[label]} prompt"
    anything = "any other class" if subject.noun == "class" else "any part of another class"
    foreign = "another class" if subject.noun_of(other) == "class" else "a part of another class"
    if theirs >= own:
        return (
            f"{prompt} is nearer to {names[worst]} ({own:.1f}) than to {anything} "
            f"({names[other]}: {theirs:.1f}), so its position does not explain those errors."
        )
    sizes = [len(subject.pool.members[group]) for group in (worst, other)]
    caveat = (
        f" Few images also lengthen distances, and the two have {sizes[1]:,} and {sizes[0]:,}."
        if 2 * sizes[0] < sizes[1]
        else ""
    )
    return (
        f"{prompt} is nearer to {names[other]} ({theirs:.1f}), {foreign}, than to "
        f"{names[worst]} ({own:.1f}), which it should describe.{caveat}"
    )


def _prompts(subject: Subject) -> tuple[list[dict[str, str]], Tensor]:
    """The prompts of the classes, then of the attributes, then of the groups; and [T, D]."""
    prompts, task = subject.data.prompts, subject.task
    kinds = [("class", task.classes, prompts.classes)]
    if task.has_attribute_words:
        kinds.append(("attribute", task.attributes, prompts.attributes))
        kinds.append(("group", subject.names, prompts.groups.flatten(0, 1)))
    described = [{"kind": kind, "name": name} for kind, names, _ in kinds for name in names]
    return described, torch.cat([embeddings for *_, embeddings in kinds])


def _own_prompts(subject: Subject, group: int) -> list[int]:
    """Where `_prompts` lists those that are true of a group."""
    label, attribute = subject.label_of(group), subject.attribute_of(group)
    classes, attributes = len(subject.task.classes), len(subject.task.attributes)
    if not subject.task.has_attribute_words:
        return [label]
    return [label, classes + attribute, classes + attributes + group]


def _clouds(subject: Subject, plane: Tensor) -> list[dict[str, Any]]:
    """A seeded sample of each group's rows of `plane` [all rows, 2]."""
    generator = torch.Generator().manual_seed(subject.data.seed)
    limit = max(POINTS // len(subject.accuracy), 1)
    clouds = []
    for group in subject.accuracy:
        rows = subject.members[group]
        shown = rows[torch.randperm(len(rows), generator=generator)[:limit]]
        points = plane[shown].double().round(decimals=5).tolist()
        clouds.append(subject.summary(group) | {"points": points})
    return clouds


def principal_axes(points: Tensor, count: int = 2) -> tuple[Tensor, Tensor]:
    """Axes [count, D] of the centred points, and the share of the variance along each."""
    mean = points.mean(0)
    scatter = sum(_scatter(block - mean) for block in points.split(BLOCK))
    variances, vectors = torch.linalg.eigh(scatter)
    axes = vectors[:, -count:].T.flip(0)
    signs = axes.gather(1, axes.abs().argmax(1, keepdim=True)).sign()  # eigh leaves them open
    shares = (variances[-count:].flip(0) / variances.sum()).nan_to_num()
    return (axes * signs).to(points), shares


def explained_by(values: Tensor, labels: Tensor) -> float:
    """The share of the variance of `values` [N, K] that lies between the labels' means.

    Less the share that as many random labels would get, which is large for many small classes.
    """
    centred = values.double() - values.double().mean(0)
    _, index, counts = labels.unique(return_inverse=True, return_counts=True)
    sums = centred.new_zeros(len(counts), centred.shape[1]).index_add_(0, index, centred)
    between = (sums.square().sum(1) / counts).sum() / centred.square().sum()
    spare = len(labels) - len(counts)
    adjusted = 1 - (1 - between) * (len(labels) - 1) / spare
    return float(adjusted.nan_to_num().clamp_min(0)) if spare else 0.0


def degrees_from(points: Tensor, centre: Tensor) -> Tensor:
    """[N]: the angle between each unit row and the direction of `centre`."""
    return (points @ normalize(centre, dim=0)).clamp(-1, 1).acos().rad2deg()


def mean_cosine_within(points: Tensor) -> float:
    """Over all pairs of different rows, without forming the pairs."""
    pairs = max(len(points) * (len(points) - 1), 1)
    return float((points.sum(0).double().square().sum() - len(points)) / pairs)


def mahalanobis_distances(points: Tensor, targets: Tensor) -> Tensor:
    """[T]: the distance from a group to each target, in the tangent space at the group's mean."""
    count, dim = points.shape
    mean = normalize(points.mean(0).double(), dim=0)
    tangents = (log_map(block.double(), mean)[0] for block in points.split(BLOCK))
    covariance = torch.as_tensor(sum(map(_scatter, tangents))) / count
    covariance.diagonal().add_((SHRINKAGE * covariance.trace() / dim).clamp_min(MIN_RIDGE))
    root = torch.linalg.cholesky(covariance)
    offsets = log_map(targets.double(), mean)[0]
    return torch.linalg.solve_triangular(root, offsets.T, upper=False).norm(dim=0)


def _scatter(rows: Tensor) -> Tensor:
    rows = rows.double()
    return rows.T @ rows
