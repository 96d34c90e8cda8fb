"""Doubts about the names that were found in the data. Names that the task lists are trusted."""

import re
from collections import Counter
from difflib import get_close_matches

import numpy as np

from lightning_clip.config.words import LETTER
from lightning_clip.console import log
from lightning_clip.data.listing import Listing, name_rows
from lightning_clip.data.locations import SPLIT_NAMES, split_in_name
from lightning_clip.errors import UserError, some

SURELY_SEVERAL = re.compile(
    rf"""\S \s* [|;\t\n] \s* \S                 # wing|beak
    | {LETTER}{{2}},{LETTER}{{2}}               # wing,beak
    | ^ [\[{{] \s* (["'].*|[\d.\s]*|.*,.*) [\]}}] $  # a list as Python or JSON writes it
    | ^ \( \s* (["'].*|\d+,)? \) $               # a tuple; (0, 18] and (25, 32) are ranges
    """,
    re.VERBOSE,
)
STORAGE = re.compile(
    r"(batch|chunk|part|shard|fold|split|set|session|run|upload|export|folder|dir|disk)[-_ ]?\d+"
    r"|(image|img|photo|picture|mask|label|annotation|thumbnail|thumb|file|output|result|run)s"
    r"([-_ ]?\d+)?|image|img|data|dataset|raw|processed|resized|originals|backup|tmp|temp|output"
    r"|jpegimages|segmentation\w*|ground[-_ ]?truth|unsorted|new folder( \(\d+\))?|untitled folder"
    r"|\d{4}[-_]\d\d[-_]\d\d",
    re.IGNORECASE,
)
MANY_IMAGES = 10


def is_storage(name: str) -> bool:
    """Whether a folder's name tells how images were stored, and not what they show."""
    return bool(STORAGE.fullmatch(name))


def refuse_several(values: list[str], listing: Listing, role: str, option: str) -> None:
    if role == "attribute" and _are_crossed(values):
        return
    if several := [value for value in values if SURELY_SEVERAL.search(value)] or _mixes(values):
        rows = name_rows(listing.table[listing.table[role] == several[0]], 1)
        raise UserError(
            f"{listing.source}: {several[0]!r} in {rows} looks like a list of {role}s, and an "
            f"image can have only one. Keep one in each cell, or list it as a name in {option}."
        )


def _are_crossed(values: list[str]) -> bool:
    """Whether all have the same number of parts, as "male, young" and "female, old" do."""
    separators = {len(re.findall("[|;,]", value)) for value in values}
    return len(separators) == 1 and separators != {0}


def _mixes(values: list[str]) -> list[str]:
    """Values that are made of other values. Not "tench, Tinca tinca", nor a lone "tiger cat"."""
    whole = {value.casefold() for value in values}
    by_comma = _in_parts(values, r"\s*,\s*")
    uses = Counter(part for parts in by_comma.values() for part in parts)
    uses.update(whole)
    mixes = [value for value, parts in by_comma.items() if all(uses[part] > 1 for part in parts)]
    by_sign = _in_parts(values, r"\s*[/&+]\s*| and ")
    mixes += [value for value, parts in by_sign.items() if parts <= whole]
    by_space = _in_parts(values, r"\s+")
    spaced = [v for v, parts in by_space.items() if parts <= whole or "".join(parts).isdigit()]
    return mixes + (spaced if len(spaced) > 1 and 4 * len(spaced) >= len(values) else [])


def _in_parts(values: list[str], separator: str) -> dict[str, set[str]]:
    parts = {value: set(re.split(separator, value.casefold())) for value in values}
    return {value: own for value, own in parts.items() if len(own) > 1}


def check_classes(names: list[str], labels: np.ndarray, listing: Listing) -> None:
    """Refuse classes that make no sense as a whole, and name single ones that look like slips."""
    if not names:
        return
    counts = np.bincount(labels[labels >= 0], minlength=len(names))
    if listing.is_by_folders:
        _check_folders(names, listing)
    if counts.sum() >= MANY_IMAGES and len(names) > 0.9 * counts.sum():
        log.warning(
            f"{listing.source}: nearly every image has a class of its own: {some(names)}. "
            "If these are no classes, check data.root and data.label_column."
        )
    elif counts.max() > 2:
        _name_slips(names, labels, counts, listing)


def _name_slips(names: list[str], labels: np.ndarray, counts: np.ndarray, listing: Listing) -> None:
    """Classes of one image, and rare ones that are spelt almost as a common one is."""
    is_rare = counts <= max(1, counts.max() // 10)
    common = [name for name, rare in zip(names, is_rare, strict=True) if not rare]
    doubts = []
    for at in np.argsort(counts, kind="stable")[: min(is_rare.sum(), 20)]:
        name, is_single = names[at], counts[at] == 1
        as_long = [other for other in common if abs(len(other) - len(name)) < 2]
        close = get_close_matches(name, as_long, n=1, cutoff=0.6 if is_single else 0.8)
        if is_single or (close and not re.search(r"\d", name)):
            rows = name_rows(listing.table[labels == at].head(1))
            doubts.append(f"{name!r} in {rows}" + (f", perhaps {close[0]!r}" if close else ""))
    if doubts:
        log.warning(
            f"{listing.source}: these classes have so few images that they may be slips: "
            f"{'; '.join(doubts[:5])}{'; and more' if len(doubts) > 5 else ''}."
        )


def _check_folders(names: list[str], listing: Listing) -> None:
    stores = list(filter(is_storage, names))
    splits = [SPLIT_NAMES[word] for word in map(split_in_name, names) if word]
    if len(set(splits)) > 1 and 2 * len(splits) >= len(names):
        raise UserError(
            f"{listing.source}: the folders {some(names)} look like splits. Name them train, val "
            "and test. If these are the classes, list them in task.classes."
        )
    if stores == names:
        raise UserError(
            f"{listing.source}: the folders {some(names)} do not look like classes. Give a table "
            "as data.metadata, or set data.root to the folder of the classes. If these are the "
            "classes, list them in task.classes."
        )
    if stores:
        log.warning(
            f"{listing.source}: the folder {some(stores)} is read as a class, and does not look "
            "like one. If it is none, move it away."
        )
