"""The words that may name a cue: the built-in list, the user's own, and phrases from captions."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.config.studies import DiagnoseConfig
from lightning_clip.embedding.captions import LINKS, WORD
from lightning_clip.embedding.encoded import Encoded
from lightning_clip.methods.base import Prompts
from lightning_clip.methods.parts.rows import within
from lightning_clip.utils.errors import UserError

BUILT_IN = Path(__file__).with_name("words.txt")
MAX_WORDS = 5000
OWN, ATTRIBUTES, CAPTIONS = "diagnose.words", "task.attributes", "captions"  # further topics
KINDS_OF_PEOPLE = ("How people look", "How old they look")  # topics of the built-in list

MIN_FIT = 0.2
"""The cosine with a difference between images that a word needs to describe it.

Below it come mere associations, and for people stereotypes.
"""

# Cosines between a word and a class's prompt, both seen from the mean word.
SYNONYM = 0.45
KIN = 0.3  # for the other words of a synonym's topic: "a teenager" where the class is "young"

CAPTION_PHRASES = 40
MIN_CAPTIONS = 3  # that have a phrase
PHRASE_STARTS = (LINKS - {"which", "while", "who", "that"}) | {"with"}
PHRASE = re.compile(
    rf"\b(?:{'|'.join(sorted(PHRASE_STARTS))})(?: (?!(?:{'|'.join(sorted(LINKS))}|with|and)\b)\w+)+"
)
MAX_PHRASE_WORDS = 5
PEOPLE = re.compile(r"\b((wo)?m[ae]n|person|people|boys?|girls?|guys?|lad(y|ies)|child(ren)?)\b")
"""BLIP may say anything of a person, so a phrase that mentions one is not used."""


@dataclass(frozen=True)
class Vocabulary:
    words: list[str]
    topics: list[str]  # of each word: its heading in the built-in list, or where else it came from
    embeddings: Tensor  # [W, D], unit
    centre: Tensor  # [D], the mean built-in word, which is what any two texts share

    @classmethod
    def of(cls, data: Encoded, config: DiagnoseConfig) -> Self:
        """All words for this data, less those that stand for a class or a subclass."""
        prompts, task = data.prompts, data.task
        general = dict.fromkeys(caption_phrases(data), CAPTIONS) | built_in()
        # "with" makes a name read well, and tells the model nothing.
        embeddings = prompts.embed([word.removeprefix("with ") for word in general])
        centre = embeddings[[topic != CAPTIONS for topic in general.values()]].mean(0)
        is_class = _like_a_class(prompts, embeddings - centre, list(general.values()), centre)
        found = {
            word: (topic, embedding)
            for (word, topic), embedding, barred in zip(
                general.items(), embeddings, is_class, strict=True
            )
            if not barred
        }
        if task.has_attribute_words:
            named = zip(map(task.phrase, task.attributes), prompts.attributes, strict=True)
            found |= {word: (ATTRIBUTES, embedding) for word, embedding in named}
        if own := own_words(config):
            texts = [[t.replace("{word}", word) for t in config.word_prompts] for word in own]
            found |= {w: (OWN, e) for w, e in zip(own, prompts.merged(texts), strict=True)}

        classes = {_stems(task.phrase(name)) for name in [*task.classes, *task.finer_names()[0]]}
        words = [word for word in found if classes.isdisjoint(_runs(_stems(word)))]
        rows = [found[word][1] for word in words]
        kept = torch.stack(rows) if rows else embeddings[:0]
        return cls(words, [found[word][0] for word in words], kept, centre)

    @cached_property
    def directions(self) -> Tensor:
        """[W, D], unit: what sets each word apart. Two attributes are set apart from each other."""
        centred = self.embeddings - self.centre
        named = [index for index, topic in enumerate(self.topics) if topic == ATTRIBUTES]
        if len(named) == 2:  # of more, each would also point away from the others, and name those
            centred[named] -= centred[named].mean(0)
        return normalize(centred, dim=1)

    @property
    def min_fit(self) -> float:
        return max(MIN_FIT, _chance_cosine(self.embeddings))

    def only(self, *topics: str) -> "Vocabulary":
        kept = [index for index, topic in enumerate(self.topics) if topic in topics]
        words, of_words = [self.words[i] for i in kept], [self.topics[i] for i in kept]
        return Vocabulary(words, of_words, self.embeddings[kept], self.centre)


def built_in() -> dict[str, str]:
    """Each word, and the heading under which it stands."""
    sections = (part.splitlines() for part in BUILT_IN.read_text(encoding="utf-8").split("\n\n"))
    return {word: heading.removeprefix("# ") for heading, *words in sections for word in words}


def own_words(config: DiagnoseConfig) -> list[str]:
    """Those of `words` and `words_file`."""
    listed = _read_words(config.words_file) if config.words_file else []
    words = list(dict.fromkeys([*config.words, *listed]))
    if len(words) > MAX_WORDS or (config.words_file and not words):
        raise UserError(
            f"{config.words_file or OWN} gives {len(words):,} words. "
            f"List between 1 and {MAX_WORDS:,}, one a line."
        )
    return words


def caption_phrases(data: Encoded) -> list[str]:
    """BLIP's commonest words for the surroundings. What it calls the subject is the class."""
    completions = data.captions.completions if data.captions else []
    counts = Counter(
        phrase
        for text in completions
        for phrase in dict.fromkeys(PHRASE.findall(text.lower()))
        if len(phrase.split()) <= MAX_PHRASE_WORDS and not PEOPLE.search(phrase)
    )
    return [phrase for phrase, n in counts.most_common(CAPTION_PHRASES) if n >= MIN_CAPTIONS]


def _chance_cosine(words: Tensor) -> float:
    """About the largest cosine that words [W, D] have with a random direction."""
    count, width = words.shape
    return math.sqrt(2 * math.log(max(count, 2)) / width)


def _like_a_class(prompts: Prompts, words: Tensor, topics: list[str], centre: Tensor) -> list[bool]:
    """For words [W, D], less their `centre` [D]: whether each means a class or a subclass."""
    names = prompts.classes
    if prompts.task.subclasses:
        names = torch.cat([names, prompts.subclasses.embeddings])
    names = names - centre
    template = normalize(prompts.embed(["a photo"]) - centre, dim=1)  # most prompts say so
    alike = _cosines(words, names - names @ template.T @ template)
    # Or it differs from the rest of its topic as a class does from the others: "a man" and "male".
    headings = torch.from_numpy(np.unique(topics, return_inverse=True)[1])
    apart = _cosines(within(words, headings), prompts.classes - prompts.classes.mean(0))
    likeness = torch.cat([alike, apart], 1).amax(1).tolist()
    synonym, kin = (max(limit, _chance_cosine(words)) for limit in (SYNONYM, KIN))
    pairs = list(zip(topics, likeness, strict=True))
    of_classes = {topic for topic, cosine in pairs if cosine > synonym} - {CAPTIONS}
    return [cosine > (kin if topic in of_classes else synonym) for topic, cosine in pairs]


def _cosines(first: Tensor, second: Tensor) -> Tensor:
    return normalize(first, dim=1) @ normalize(second, dim=1).T


def _stems(text: str) -> tuple[str, ...]:
    words = WORD.findall(text.casefold().replace("_", " "))
    return tuple(word.removesuffix("s") or word for word in words if word not in ("a", "an", "the"))


def _runs(words: tuple[str, ...]) -> set[tuple[str, ...]]:
    """Every stretch of consecutive words."""
    return {words[start:end] for end in range(len(words) + 1) for start in range(end)}


def _read_words(path: Path) -> list[str]:
    try:
        lines = map(str.strip, path.read_text(encoding="utf-8-sig").splitlines())
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"Cannot read {path}: {error}. Set diagnose.words_file to a UTF-8 text file."
        ) from error
    return [line for line in lines if line and not line.startswith("#")]
