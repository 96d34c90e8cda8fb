"""The words in names such as blue_grosbeak, BlueGrosbeak and 001.Blue-Grosbeak."""

import re
from collections import Counter
from collections.abc import Sequence

LETTER = r"[^\W\d_]"
NUMBERING = re.compile(rf"(n\d{{8}}|\d+)(\. ?|[-_ ]+)(?={LETTER})")  # n01440764 is WordNet's id
HYPHEN = re.compile(rf"(?<={LETTER}{{2}})(?<!\b[Nn]on)-(?!{LETTER}{{2}}$)(?={LETTER})")
SHORT_WORDS = {"at", "in", "no", "of", "on", "to", "up"}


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
