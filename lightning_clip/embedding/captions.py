"""From rows to captions: choose the preambles, fill the cache, trim and embed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, takewhile

from torch import Tensor

from lightning_clip.config.run import Config, Precision
from lightning_clip.config.task import Task
from lightning_clip.embedding import hardware
from lightning_clip.embedding.encoded import Captions, Encoded
from lightning_clip.embedding.preambles import candidates, draw_sample, merit
from lightning_clip.embedding.ranks import Ranks
from lightning_clip.models.backbone import Backbone
from lightning_clip.models.blip import BlipCompleter, BlipFiles, too_long
from lightning_clip.utils.cache import Cache
from lightning_clip.utils.console import log
from lightning_clip.utils.versions import CAPTIONS_VERSION, DECODING_VERSION

LINKS = frozenset(
    """
    about above across against along among around at behind below beneath beside between by from
    in inside into near next on onto outside over through to under
    which while who that
    """.split()  # noqa: SIM905
)
"""Words that lead from the subject to its surroundings."""

FILLERS = frozenset({"a", "an", "the", "is", "are", "and", "of", "with"})

POSES = frozenset(
    """
    floating flying hanging laying looking lying perched perching posing resting sitting
    standing swimming walking
    """.split()  # noqa: SIM905
)
"""They tell more of the place than of the subject."""

WORD = re.compile(r"\w+(?:[-']\w+)*")


def check(config: Config, backbone: Backbone) -> None:
    """Raise `UserError` for what would otherwise fail after the images are encoded."""
    blip = config.blip
    preambles = candidates(config.task) if blip.preambles == "auto" else blip.preambles
    BlipFiles(blip.model).check(blip, preambles)
    for preamble in preambles:
        if len(backbone.tokenize(preamble + " a" * blip.max_new_tokens)) > backbone.max_tokens:
            raise too_long(preamble, blip, reader=config.model.name)


def caption(config: Config, data: Encoded, rows: Tensor, ranks: Ranks) -> Captions:
    """Captions of `rows` of the table. Every rank must call it."""
    captioner = _Captioner(config, BlipFiles(config.blip.model), data, ranks)
    preambles = config.blip.preambles
    if preambles == "auto":
        preambles = [_best_preamble(captioner, rows)]

    texts: list[list[str] | None] = [None] * len(data.table)
    vectors = data.embeddings.new_zeros(len(texts), len(preambles), data.embeddings.shape[1])
    whole: list[str] = []
    if len(rows):
        found, vectors[rows] = captioner(rows, preambles, "Captioning")
        for row, captions in zip(rows.tolist(), found, strict=True):
            texts[row] = captions
        whole = captioner.completions(rows, preambles[0])
    return Captions(list(preambles), texts, vectors, whole)


@dataclass
class _Captioner:
    config: Config
    files: BlipFiles
    data: Encoded
    ranks: Ranks

    @property
    def precision(self) -> Precision:
        """bf16 is on request only, since its effect on predictions has not been measured."""
        asked = self.config.trainer.precision
        if asked == "auto" or self.config.blip.precision == "32-true":
            return "32-true"
        return hardware.of_floats(asked)

    def __call__(
        self, rows: Tensor, preambles: Sequence[str], description: str
    ) -> tuple[list[list[str]], Tensor]:
        """[N][P] captions, and their embeddings [N, P, D]."""
        images = self.data.table.iloc[rows.numpy()]
        caches = [self._cache(preamble) for preamble in preambles]
        fast_path = self.config.trainer.fast_path
        load = partial(BlipCompleter, self.files, self.config.blip, preambles, fast_path)
        self.ranks.fill(caches, images, load, description, self.precision)
        trim = Trimmer(self.data.task, self.config.blip.max_words)
        columns = [
            [(preamble + trim(text)).strip() for text in self.completions(rows, preamble)]
            for preamble in preambles
        ]
        texts = [list(captions) for captions in zip(*columns, strict=True)]
        vectors = self.data.prompts.embed([text for captions in texts for text in captions])
        return texts, vectors.unflatten(0, (len(texts), -1))

    def completions(self, rows: Tensor, preamble: str) -> list[str]:
        """What BLIP wrote after the preamble, untrimmed. The cache must hold it by now."""
        return self._cache(preamble).read_texts(list(self.data.table["_digest"].iloc[rows.numpy()]))

    def _cache(self, preamble: str) -> Cache:
        """It holds whole completions, so that another task or `max_words` captions nothing."""
        blip = self.config.blip
        identity = {
            "model": self.files.digest(self.config.cache_dir),
            "preamble": self.files.tokens(preamble),
            "resolution": blip.resolution or self.files.resolution,
            "max_new_tokens": blip.max_new_tokens,
            "beams": blip.beams,
            "precision": self.precision,
            "version": CAPTIONS_VERSION,
            "decoding": DECODING_VERSION,
        }
        if not self.config.trainer.fast_path:
            identity["fast_path"] = False
        return Cache(self.config.cache_dir, "captions", identity)


def _best_preamble(captioner: _Captioner, rows: Tensor) -> str:
    config, data = captioner.config, captioner.data
    offered = candidates(data.task)
    sample = draw_sample(config, data.table, rows, data.embeddings, data.prompts)
    _, vectors = captioner(sample.rows, offered, "Trying preambles")
    merits = [merit(data.prompts, sample, captions) for captions in vectors.unbind(1)]
    ranking = sorted(zip(offered, merits, strict=True), key=lambda pair: -pair[1])
    if captioner.ranks.is_first:
        listed = ", ".join(f"{preamble!r} {merit:.0%}" for preamble, merit in ranking)
        log.info("Preambles on %d images, the first being used: %s.", len(sample.rows), listed)
    return ranking[0][0]


class Trimmer:
    def __init__(self, task: Task, max_words: int | None) -> None:
        self.max_words = max_words
        subclasses, subattributes, wordings = task.finer_names()
        scenes = _words(*map(task.phrase, task.attributes), *subattributes, *wordings)
        classes = {task.phrase(name).lower() for name in task.classes}
        subjects = _words(*classes, *subclasses)
        # The "tree" of "tree swallow" stays, and so does a class named "inside".
        self.links = LINKS - classes
        self.banned = (FILLERS - classes) | ((POSES | scenes) - subjects)

    def __call__(self, completion: str) -> str:
        """A completion starts with a space unless it continues the preamble's last word."""
        completion = completion.replace(" - ", "-")
        if self.max_words is None:
            return completion
        ending = re.findall(r"^\w*", completion)[0]  # of the preamble's last word
        words = WORD.findall(completion[len(ending) :])
        subject = takewhile(lambda word: word not in self.links, words)
        without_repeats = [word for word, _ in groupby(subject)]  # BLIP stutters
        kept = [word for word in without_repeats if word not in self.banned]
        return " ".join([ending, *kept[: self.max_words]])


def _words(*texts: str) -> set[str]:
    return set(WORD.findall(" ".join(texts).lower().replace("_", " ")))
