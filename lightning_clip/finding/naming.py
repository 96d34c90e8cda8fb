"""Words for the two ends of a cue.

Within each class, the difference between two sets of images is a direction. The word that points
most nearly along it names one end, and the word that points most nearly against it the other.
"""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.config.run import Config
from lightning_clip.embedding.encoded import Encoded
from lightning_clip.finding.vocabulary import ATTRIBUTES, KINDS_OF_PEOPLE, OWN, Vocabulary
from lightning_clip.methods.parts.rows import random_rows, within

USERS_LEAD = 1.5  # the factor by which a general word must fit better than one of the user's
MAX_ROWS = 4096  # of each set
LIKENESS = "looking like "  # since a name also travels without the page that explains it
UNNAMED = ("an unnamed look", "another look")


class Namer:
    """Embeds its words only when first asked for a name."""

    def __init__(self, data: Encoded, config: Config) -> None:
        self.data, self.config = data, config

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.data, self.config.diagnose)

    def ends(self, first: Tensor, second: Tensor) -> tuple[str, str]:
        """How the rows `first` look beside the rows `second` of their class, and the reverse.

        An end that no word fits is called the other's opposite. If neither has one: `UNNAMED`.
        Two calls may give the same words, so a caller that needs unique names numbers them.
        """
        topics = dict(zip(self.vocabulary.words, self.vocabulary.topics, strict=True))
        one, other = (
            word and LIKENESS * (topics[word] in KINDS_OF_PEOPLE) + word
            for word in self.words(first, second)
        )
        if one and other:
            return one, other
        if one:
            return one, opposite(one)
        return (opposite(other), other) if other else UNNAMED

    def words(self, first: Tensor, second: Tensor) -> tuple[str | None, str | None]:
        """The bare words of `ends`, with None for an end that no word fits."""
        words, topics = self.vocabulary.words, self.vocabulary.topics
        fits = self.vocabulary.directions @ difference(self.data, first, second)
        needed = self.vocabulary.min_fit

        def merit(word: int) -> float:
            return abs(float(fits[word])) * (USERS_LEAD if topics[word] in (OWN, ATTRIBUTES) else 1)

        ends = [(sign * fits > needed).nonzero().flatten().tolist() for sign in (1, -1)]
        # Two words of one topic, such as two places, make the plainer contrast.
        topic = topics[max(ends[0] + ends[1], key=merit)] if any(ends) else None
        one, other = (
            words[max(end, key=lambda word: (topics[word] == topic, merit(word)))] if end else None
            for end in ends
        )
        return one, other


def opposite(word: str) -> str:
    return word.replace("with", "without", 1) if word.startswith("with ") else f"not {word}"


def difference(data: Encoded, first: Tensor, second: Tensor) -> Tensor:
    """[D]: the direction from the rows `second` to the rows `first`, within each class.

    Its length is the share of the difference that is more than the noise of so few images.
    """
    first, second = (rows[random_rows(len(rows), MAX_ROWS, data.seed)] for rows in (first, second))
    rows = torch.cat([first, second])
    images, side = data.embeddings[rows], (torch.arange(len(rows)) < len(first)).float()
    labels = data.column("label", rows)
    if not torch.isin(labels[: len(first)], labels[len(first) :]).any():  # no class has both
        labels = torch.zeros_like(labels)
    classes, strata = labels.unique(return_inverse=True)
    side, images = within(side[:, None], strata)[:, 0], within(images, strata)
    weight, freedom = side @ side, len(rows) - len(classes) - 1
    if weight == 0 or freedom < 1:
        return images.new_zeros(images.shape[1])
    step = side @ images / weight  # least squares, with an intercept for each class
    noise = (images - side[:, None] * step).square().sum() / freedom / weight
    return normalize(step, dim=0) * (1 - noise / (step @ step + 1e-12)).clamp_min(0)
