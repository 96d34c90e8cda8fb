"""What to tell apart: classes, attributes and the prompts that word them."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, FiniteFloat, model_validator

from lightning_clip.config.section import Section
from lightning_clip.utils.errors import some, suggest

Texts = Annotated[list[str], Field(min_length=1)]
Wording = Texts | dict[str, Texts]
"""Templates that serve every name, or each name's own list."""

FinerName = tuple[int, str, list[str]]
"""The index of the class or attribute, one of its finer names, and that name's prompts."""

PLACEHOLDER = re.compile(r"\{(class|c|attribute)\}")

# For turning a name such as 001.Blue_Grosbeak into words.
LETTER = r"[^\W\d_]"
NUMBERING = re.compile(rf"(n\d{{8}}|\d+)(\. ?|[-_ ]+)(?={LETTER})")  # n01440764 is WordNet's id
HYPHEN = re.compile(rf"(?<={LETTER}{{2}})(?<!\b[Nn]on)-(?!{LETTER}{{2}}$)(?={LETTER})")
SHORT_WORDS = {"at", "in", "no", "of", "on", "to", "up"}


def fill(template: str, class_name: str = "", attribute: str = "") -> str:
    """Put the names into a template in one pass, so that braces in a name stay text."""
    return PLACEHOLDER.sub(lambda m: attribute if m[1] == "attribute" else class_name, template)


class Task(Section):
    """Classes, attributes and prompts. Several prompts for one name are averaged."""

    classes: list[str] = Field(default_factory=list)
    """Class names. By default, those found in the data."""
    attributes: list[str] = Field(default_factory=list)
    """Values of the spurious attribute. By default, those found in the data."""
    bins: dict[str, list[FiniteFloat]] = Field(default_factory=dict)
    """Where to cut an attribute or audited column, as in {age: [30, 60]}. [] keeps each value."""
    phrases: dict[str, str] = Field(default_factory=dict)
    """The words that stand for a class or attribute in prompts, where its name will not do."""
    class_prompts: Wording = Field(default=["a photo of a {class}."])
    """Templates with {class}, or a list of prompts for each class."""
    attribute_prompts: Wording = Field(default=["a photo taken {attribute}."])
    """Templates with {attribute}, or a list of prompts for each attribute."""
    group_prompts: Texts = Field(default=["a photo of a {class}, {attribute}."])
    """Templates with {class} and {attribute}."""
    subclasses: dict[str, Texts] = Field(default_factory=dict)
    """Finer names for each class, such as species."""
    subclass_prompts: Texts = Field(default=["a photo of a {class}."])
    """Templates for the finer names, with {class}."""
    subattributes: dict[str, Texts] = Field(default_factory=dict)
    """Finer names for each attribute, such as locations, for the fine-grained analysis."""
    attribute_wordings: dict[str, Texts] = Field(default_factory=dict)
    """Further words for each attribute, such as scenes, for the methods that infer it."""
    wording_prompts: Texts = Field(default=["a photo of a {attribute}."])
    """Templates for subattributes and attribute_wordings, with {attribute}."""
    prompt_sets: dict[str, Wording] = Field(default_factory=dict)
    """Named alternatives to class_prompts, each scored zero-shot in the same run."""
    worst_over: Literal["groups", "attributes"] = "groups"
    """Take the worst accuracy over (class, attribute) groups, or over attributes alone."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for option in ("classes", "attributes"):
            repeated = [name for name, n in Counter(getattr(self, option)).items() if n > 1]
            if repeated:
                raise ValueError(f"{option} lists {some(repeated)} twice")
        if len(self.classes) == 1:
            raise ValueError("classes needs at least two names")
        for column, edges in self.bins.items():
            if edges != sorted(set(edges)):
                raise ValueError(f"bins: the edges of {column!r} must rise, as in [30, 60]")
        class_wordings = {f"prompt_sets.{name}": w for name, w in self.prompt_sets.items()}
        class_wordings |= {"class_prompts": self.class_prompts}
        for option, wording in class_wordings.items():
            _check_wording(option, wording, self.classes, {"class"})
        _check_wording("attribute_prompts", self.attribute_prompts, self.attributes, {"attribute"})
        _check_wording("group_prompts", self.group_prompts, [], {"class", "attribute"})
        _check_wording("subclass_prompts", self.subclass_prompts, [], {"class"})
        _check_wording("wording_prompts", self.wording_prompts, [], {"attribute"})
        _check_names("subclasses", self.subclasses, self.classes)
        _check_names("subattributes", self.subattributes, self.attributes)
        _check_names("attribute_wordings", self.attribute_wordings, self.attributes)
        return self

    def replace(self, **changes: object) -> "Task":
        """A checked copy with other values."""
        return Task.model_validate(self.model_dump(exclude_unset=True) | changes)

    def worded(self) -> "Task":
        """A copy with a phrase for each name that is not spelt as words, such as blue_grosbeak."""
        phrases = {
            name: words
            for names in (*self.finer_names(), [] if self.bins else self.attributes, self.classes)
            for name, words in zip(names, as_words(names), strict=True)
            if words != name
        }
        return self.replace(phrases=phrases | self.phrases) if phrases else self

    def finer_names(self) -> list[list[str]]:
        """All subclasses, all subattributes, and all attribute_wordings."""
        mappings = (self.subclasses, self.subattributes, self.attribute_wordings)
        return [[name for names in mapping.values() for name in names] for mapping in mappings]

    @property
    def has_attribute_words(self) -> bool:
        """Bins and codes, such as "age under 30" and "Male=1", need words from the user."""
        is_worded = isinstance(self.attribute_prompts, dict) or all(
            name in self.phrases for name in self.attributes
        )
        return bool(self.attributes) and (is_worded or not self.bins)

    @property
    def words_its_attributes(self) -> bool:
        """Whether the user chose words for them. The default gives "a photo taken site 3."."""
        spelt = zip(self.attributes, as_words(self.attributes), strict=True)
        is_phrased = all(self.phrases.get(name, words) != words for name, words in spelt)
        return is_phrased or self.attribute_prompts != Task().attribute_prompts

    def phrase(self, name: str) -> str:
        return self.phrases.get(name, name)

    def class_texts(self) -> list[list[str]]:
        """[C][prompts]"""
        return [self._texts(self.class_prompts, name) for name in self.classes]

    def attribute_texts(self) -> list[list[str]]:
        """[M][prompts]"""
        return [self._texts(self.attribute_prompts, name) for name in self.attributes]

    def group_texts(self) -> list[list[str]]:
        """[C * M][prompts], the attribute varying fastest. Without words for it, the class's."""
        if not self.has_attribute_words:
            return [texts for texts in self.class_texts() for _ in self.attributes]
        return [
            [fill(template, self.phrase(y), self.phrase(a)) for template in self.group_prompts]
            for y in self.classes
            for a in self.attributes
        ]

    def subclass_texts(self) -> list[FinerName]:
        """A class without subclasses stands for itself."""
        return self._finer(self.classes, self.subclasses, self.subclass_prompts)

    def subattribute_texts(self) -> list[FinerName]:
        return self._finer(self.attributes, self.subattributes, self.wording_prompts)

    def wording_texts(self) -> list[FinerName]:
        return self._finer(self.attributes, self.attribute_wordings, self.wording_prompts)

    def all_texts(self) -> list[str]:
        finer = self.subclass_texts() + self.subattribute_texts() + self.wording_texts()
        others = [self._texts(w, name) for w in self.prompt_sets.values() for name in self.classes]
        lists = self.class_texts() + self.attribute_texts() + self.group_texts() + others
        return [text for texts in lists + [texts for *_, texts in finer] for text in texts]

    def _texts(self, wording: Wording, name: str) -> list[str]:
        templates = wording[name] if isinstance(wording, dict) else wording
        return [fill(template, self.phrase(name), self.phrase(name)) for template in templates]

    def _finer(
        self, parents: list[str], finer: dict[str, list[str]], templates: list[str]
    ) -> list[FinerName]:
        return [
            (index, name, self._texts(templates, name))
            for index, parent in enumerate(parents)
            for name in finer.get(parent, [parent])
        ]


def _check_names(option: str, mapping: dict[str, list[str]], names: list[str]) -> None:
    for name in mapping:
        if names and name not in names:
            raise ValueError(
                f"{option} has an entry for the unknown {name!r}. {suggest(name, names)}"
            )


def _check_wording(option: str, wording: Wording, names: list[str], needed: set[str]) -> None:
    if isinstance(wording, dict):
        _check_names(option, wording, names)
        if missing := [name for name in names if name not in wording]:
            raise ValueError(f"{option} has no prompts for {some(missing)}")
        return
    for template in wording:
        found = {"class" if name == "c" else name for name in PLACEHOLDER.findall(template)}
        if found != needed:
            wanted = " and ".join(f"{{{name}}}" for name in sorted(needed))
            raise ValueError(f"{option}: {template!r} must contain {wanted} and no other field")


def as_words(names: Sequence[str]) -> list[str]:
    """The names of one list, since together they show how they were written."""
    bare = _without_numbering(names)
    # Where many names have spaces, a hyphen or an inner capital was meant: go-kart, PlayStation.
    spaced = sum(" " in name for name in bare)
    is_prose = spaced > 1 and 3 * spaced >= len(bare)
    words = [name if is_prose or " " in name else _parted(name) for name in bare]
    return [re.sub(r" *_+ *", " ", name).strip() or name for name in words]


def unnumbered(name: str) -> str:
    match = NUMBERING.match(name)
    return name[match.end() :] if match else name


def _without_numbering(names: Sequence[str]) -> list[str]:
    """001.Sooty_Albatross and 0_cat, 1_dog are numbered. 7_up and 2_door, 4_door are not."""
    matches = [NUMBERING.match(name) for name in names]
    numbers = [int(match[1]) for match in matches if match and match[1].isdigit()]
    kinds = {unnumbered(name).removesuffix("s") for name in names}  # 1_star, 2_stars are one kind
    counts_up = len(names) == len(kinds) > 1 and sorted(numbers) in (
        list(range(start, start + len(names))) for start in (0, 1)
    )
    uses = Counter(map(unnumbered, names))
    bare = []
    for name, match in zip(names, matches, strict=True):
        is_numbered = match and (counts_up or match[1][0] in "0n" or "." in match[2])
        bare.append(unnumbered(name) if is_numbered and uses[unnumbered(name)] == 1 else name)
    return bare


def _parted(name: str) -> str:
    """Beside underscores or digits, a hyphen is in a word: Black-footed_Albatross, COVID-19."""
    if re.fullmatch(rf"(?:{LETTER}|[-'])+", name):
        name = HYPHEN.sub(" ", name)
    return re.sub(rf"{LETTER}+", lambda letters: _parted_at_capitals(letters[0]), name)


def _parted_at_capitals(letters: str) -> str:
    """The first parts of McDonald, iPhone and MacBook are no words."""
    parts = [""]
    for at, letter in enumerate(letters):
        is_word = parts[-1].lower() in SHORT_WORDS or (len(parts[-1]) > 2 and parts[-1] != "Mac")
        if is_word and letter.isupper() and letters[at + 1 : at + 2].islower():
            parts.append("")
        parts[-1] += letter
    return " ".join(parts)
