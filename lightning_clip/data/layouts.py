"""What the names of a Hugging Face dataset's files say: their config, split and number.

`datasets` writes CONFIG/SPLIT-00000-of-00002.parquet and SPLIT/data-00000-of-00002.arrow, and the
Hub converts others to CONFIG/SPLIT/0000.parquet.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from lightning_clip.data.locations import SPLIT_NAMES, suffix_of
from lightning_clip.data.tables import PARQUET
from lightning_clip.utils.errors import UserError, some

ARROW = ".arrow"
SPLIT_WORDS = SPLIT_NAMES | {"dev": "val", "eval": "test", "evaluation": "test"}
NUMBERED = re.compile(r"-([0-9]{5})-of-([0-9]{5})")


class Place(NamedTuple):
    config: str  # a folder
    part: str  # the dataset's own name for a split, such as validation or extra

    @property
    def split(self) -> str:
        return split_of(self.part)


def is_columnar(name: str) -> bool:
    """`datasets` leaves the results of `map` beside a saved dataset, as cache-….arrow."""
    if suffix_of(name) == ARROW:
        return not PurePosixPath(name).name.startswith("cache-")
    return suffix_of(name) in PARQUET


def split_of(part: str) -> str:
    """train, val or test, if the name has a word for just one of them."""
    splits = {SPLIT_WORDS.get(word, "") for word in re.findall("[a-z]+", part.lower())} - {""}
    return splits.pop() if len(splits) == 1 else ""


def place_of(name: str) -> Place:
    path = PurePosixPath(name)
    part = (
        NUMBERED.split(path.stem)[0]
        if NUMBERED.search(path.stem)
        else path.stem.rstrip("-_0123456789")
    )
    if not split_of(part) and (part in ("", "data") or split_of(path.parent.name)):
        return Place(path.parent.parent.as_posix(), path.parent.name)
    return Place(path.parent.as_posix(), part)


def check_one_dataset(names: Sequence[str], source: str) -> None:
    """Refuse a folder's files if the user has to choose among them, or if some are missing."""
    places = set(map(place_of, names))
    places = {place for place in places if place.split} or places
    if len(configs := sorted({place.config for place in places})) > 1:
        raise UserError(
            f"{source} has the configs {some(configs, 20)}. Add one to the path, as in "
            f"{source}/{configs[-1]}."
        )
    is_numbered = any(map(NUMBERED.search, names))  # else the names may mean nothing
    for split in sorted({place.split for place in places}):
        parts = sorted(place.part for place in places if place.split == split)
        if len(parts) > 1 and (split or is_numbered):
            raise UserError(
                f"{source} has the splits {some(parts, 20)}, and any may be meant for "
                f"{split or 'scoring'}. Name the files by a pattern, as in "
                f"'{_pattern(names, parts[0], source)}'."
            )
    _check_numbers(names, source)


def _pattern(names: Sequence[str], part: str, source: str) -> str:
    path = next(PurePosixPath(name) for name in names if place_of(name).part == part)
    stem = f"{part}{'-' if NUMBERED.search(path.name) else ''}" if part in path.name else ""
    return f"{source}/{path.with_name(f'{stem}*{path.suffix}')}"


def _check_numbers(names: Sequence[str], source: str) -> None:
    found: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for name in names:
        if match := NUMBERED.search(name):
            found[name[: match.start()]].append((int(match[1]), int(match[2])))
    for start, numbers in found.items():
        counts = {total for _, total in numbers}
        if len(counts) > 1 or len(set(numbers)) < len(numbers):
            raise UserError(
                f"{source}: the files {start}-* are of several saves. Remove the older ones."
            )
        if len(numbers) < (total := counts.pop()):
            lacking = min(set(range(total)) - {number for number, _ in numbers})
            raise UserError(
                f"{source} lacks {start}-{lacking:05d}-of-{total:05d}. Copy it there, or name the "
                "other files by a pattern."
            )
