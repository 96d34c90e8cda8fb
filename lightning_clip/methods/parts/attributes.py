"""Reading the spurious attribute off images that are not labelled with it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from lightning_clip.methods.base import UNKNOWN, Pool, Prompts
from lightning_clip.methods.parts.cues import MIN_ROWS, evidence, find_cues, overlap
from lightning_clip.methods.parts.effects import SoftModel, linear_discriminant, span_of_differences
from lightning_clip.methods.parts.rows import SAMPLE, blocks, means, random_rows
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import some

ROUNDS = 3
SHRINKAGE = 8
MIXTURE_STEPS = 15
ENOUGH_KNOWN = 4  # rows of each attribute from which they are a better start than the prompts
CLEAR_WORDS = 2.5  # standard deviations between two values, from which their words are believed
STRAY = 0.33  # of the way back to the class's usual value, beyond which an exception is none
RARE = 15  # rows, plus 1% of the class, below which a group's rows are also judged one by one
KNOWN_CUE = 0.5  # an attribute that gives this share of a cue's information is that cue


def attribute_embeddings(prompts: Prompts) -> Tensor:
    """[M, D]: the mean of each attribute's further wordings, or without any, its prompt."""
    if not prompts.task.attribute_wordings:
        return prompts.attributes
    wordings = prompts.wordings
    total = torch.zeros(len(prompts.task.attributes), wordings.embeddings.shape[1])
    return normalize(total.index_add(0, wordings.parents, wordings.embeddings), dim=1)


def attribute_span(prompts: Prompts) -> Tensor:
    """[K, D] orthonormal directions in which the attributes' wordings differ."""
    if not _is_worded(prompts):
        return prompts.classes[:0]
    if len(prompts.task.attributes) == 1:
        return _lone_direction(prompts)[None]
    texts = prompts.wordings.embeddings if prompts.task.attribute_wordings else prompts.attributes
    return span_of_differences(texts)


def with_cues(prompts: Prompts, pool: Pool, is_suspect: bool = False) -> Pool:
    """A pool with no blank, whose groups are split further by the cues that its attribute misses.

    With M named values, an attribute becomes M * the cue's value + its own. A lone name has no
    values to tell apart, and steers the search instead. A suspect yields to a finer split.
    """
    count = len(prompts.task.attributes)
    hint = _lone_direction(prompts) if count == 1 else None
    cues = find_cues(pool.embeddings, pool.labels, prompts.classes, hint, pool.seed)
    if not cues.found:
        if count < 2:
            _report_none(len(pool), was_named=count == 1)
        return pool
    known = evidence(pool.attributes, cues.values) > KNOWN_CUE * evidence(cues.values, cues.values)
    if known and not (is_suspect and cues.values.max() >= count):
        return pool
    _describe(prompts.task.classes, overlap(pool.labels, cues.values))
    if known:
        return replace(pool, attributes=cues.values)
    return replace(pool, attributes=max(count, 1) * cues.values + pool.attributes)


def without_cues(prompts: Prompts, pool: Pool) -> Pool:
    """Undoes `with_cues`."""
    return replace(pool, attributes=pool.attributes % max(len(prompts.task.attributes), 1))


def _report_none(images: int, was_named: bool) -> None:
    advice = "If you suspect one, list its values in task.attributes."
    if images < MIN_ROWS:
        log.info(f"A search for cues needs {MIN_ROWS} labelled images. {advice}")
    elif was_named:
        log.warning("Found no cue that fits task.attributes. Reword it, or add its opposite.")
    else:
        log.info(
            "Found no clear cue to balance on in the labelled pool, where one that has no "
            f"exceptions would not show. {advice}"
        )


def _describe(classes: list[str], sizes: Tensor) -> None:
    """Log how many images [C, values] each class has with each value of a found cue."""
    rows = {name: row for name, row in zip(classes, sizes.tolist(), strict=False) if any(row)}
    counts = [f"{name}: {' + '.join(map('{:,}'.format, row))}" for name, row in rows.items()]
    log.info(f"Balancing on a cue found in the labelled images, which splits {some(counts)}.")
    if unseen := [name for name, row in rows.items() if not all(row)]:
        log.warning(
            f"No labelled image shows {some(unseen)} with every value of that cue, so the prompts "
            "and the other classes stand in there."
        )


def with_attributes(prompts: Prompts, pool: Pool) -> Pool:
    """A pool whose classes are all known, with its blank attributes inferred.

    In turn, a guess gives the direction in which the attribute moves images of one class, and that
    direction gives a better guess.
    """
    if (pool.attributes != UNKNOWN).all():
        return pool
    directions = _first_directions(prompts, pool)
    if directions is None:
        return replace(pool, attributes=torch.zeros_like(pool.attributes))
    sample = pool[random_rows(len(pool), SAMPLE, pool.seed)]
    model = SoftModel(sample.embeddings)
    for step in range(ROUNDS):
        # The first guess is rough, and would be swamped by each class's own attribute shares.
        strata = sample.labels if step else torch.zeros_like(sample.labels)
        guess = mixture(sample.embeddings @ directions, strata, sample.attributes)
        directions = _directions(model, sample.labels, guess(slice(None)).float())
    guess = mixture(pool.embeddings @ directions, pool.labels, pool.attributes)
    parts = blocks(len(pool), 8 * directions.shape[1])
    values = torch.cat([guess(rows).argmax(1) for rows in parts])
    if len(prompts.task.attributes) > 1 and _is_worded(prompts):
        checked = _without_strays(pool, values, attribute_embeddings(prompts))
        values = checked.where(pool.attributes == UNKNOWN, values)
    return replace(pool, attributes=values)


def _without_strays(pool: Pool, values: Tensor, words: Tensor) -> Tensor:
    """`values` [N], less the exceptions that the attributes' `words` [M, D] speak against.

    Where a class has no real exception, the odd images at the edge of its cluster are taken for
    some. They would suggest that the attribute changes little, and hand its effect to the class.
    """
    usual = overlap(pool.labels, values).argmax(1)[pool.labels]
    scores = pool.embeddings @ words.T
    centres = means(scores, values).nan_to_num()  # [values, M]

    def lead(scores: Tensor) -> Tensor:  # [N, M] -> [N], of each row's value over its usual one
        return (scores.gather(1, values[:, None]) - scores.gather(1, usual[:, None]))[:, 0]

    step = lead(centres[values] - centres[usual])
    way_back = lead(centres[values] - scores) / step.clamp_min(1e-9)  # 1 at the usual centre
    noise = (scores - centres[values]).T @ (scores - centres[values]) / len(scores)
    variance = noise[values, values] + noise[usual, usual] - 2 * noise[values, usual]
    is_clear = step > CLEAR_WORDS * variance.clamp_min(0).sqrt()
    groups = pool.labels * len(words) + values
    is_rare = groups.bincount()[groups] < RARE + pool.labels.bincount()[pool.labels] / 100
    is_stray = (means(way_back, groups)[groups] > STRAY) | (is_rare & (way_back > STRAY))
    return usual.where(is_stray & is_clear, values)


def _lone_direction(prompts: Prompts) -> Tensor:
    """[D], unit: what a task's only attribute name adds to the classes' prompts."""
    return normalize((prompts.groups[:, 0] - prompts.classes).mean(0), dim=0)


def _is_worded(prompts: Prompts) -> bool:
    return prompts.task.has_attribute_words or bool(prompts.task.attribute_wordings)


def _first_directions(prompts: Prompts, pool: Pool) -> Tensor | None:
    """[D, M], from the known attributes if there are enough, or else from the prompts.

    Where the task names no two values, the known ones are those of a found cue.
    """
    names = len(prompts.task.attributes)
    known = (pool.attributes != UNKNOWN).nonzero().flatten()
    sizes = pool.attributes[known].bincount(minlength=names)
    if names > 1 and sizes.min() < ENOUGH_KNOWN and _is_worded(prompts):
        return attribute_embeddings(prompts).T
    if len(sizes) < 2 or not len(known):
        return None
    examples = pool[known[random_rows(len(known), SAMPLE, pool.seed)]]
    given = one_hot(examples.attributes, len(sizes)).float()
    return _directions(SoftModel(examples.embeddings), examples.labels, given)


def _directions(model: SoftModel, labels: Tensor, attributes: Tensor) -> Tensor:
    """[D, M] that tell the attributes apart within a class, from their probabilities [N, M]."""
    classes = torch.arange(int(labels.max()) + 1)
    effects = model.effects(lambda rows: (labels[rows, None] == classes).float(), attributes)
    floor = SHRINKAGE * model.doubt * effects.spread
    return linear_discriminant(effects.attributes, effects.noise, floor)[0]


def mixture(scores: Tensor, strata: Tensor, given: Tensor) -> Callable[[slice], Tensor]:
    """The probabilities [rows, M] of any rows, from badly calibrated scores [N, M].

    Expectation-maximisation of one Gaussian per attribute, with a shared covariance and shares
    that differ between `strata` [N]. Rows whose attribute is `given` [N] keep it.
    """
    count, centre = scores.shape[1], scores.mean(0)
    parts = blocks(len(scores), 8 * count)  # several tensors, in float64

    def centred(rows: slice) -> Tensor:
        return scores[rows].double() - centre

    def points(rows: slice) -> Tensor:  # only differences between attributes matter
        return centred(rows)[:, 1:] - centred(rows)[:, :1]

    def unless_given(guess: Tensor, rows: slice) -> Tensor:
        fixed = one_hot(given[rows].clamp_min(0), count).double()
        return guess.where((given[rows] == UNKNOWN)[:, None], fixed)

    def first_guess(rows: slice) -> Tensor:
        return unless_given(one_hot(centred(rows).argmax(1), count).double(), rows)

    def next_guess(weight: Tensor, biases: Tensor, rows: slice) -> Tensor:
        return unless_given((points(rows) @ weight + biases[strata[rows]]).softmax(1), rows)

    scatter = torch.as_tensor(sum(part.T @ part for part in map(points, parts)))
    floor = 1e-3 * (scatter.diagonal().mean() / len(scores)).clamp_min(1e-24)
    guess: Callable[[slice], Tensor] = first_guess
    for _ in range(MIXTURE_STEPS):
        totals = scatter.new_zeros(count, count - 1)
        sizes = scatter.new_zeros(int(strata.max()) + 1, count)
        for rows in parts:
            probabilities = guess(rows)
            totals += probabilities.T @ points(rows)
            sizes.index_add_(0, strata[rows], probabilities)
        means = totals / sizes.sum(0).clamp_min(1e-6)[:, None]
        weight, bias = linear_discriminant(means, (scatter - totals.T @ means) / len(scores), floor)
        guess = partial(next_guess, weight, bias + sizes.log1p())
    return guess
