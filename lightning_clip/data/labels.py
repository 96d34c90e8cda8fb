"""From labels as people write them to indices into the task's lists.

Blanks are set aside first. The other values are matched with the names that the task or the data
declares. Where there are none, the values themselves become the names, and are checked for sense.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from difflib import get_close_matches
from typing import Literal

import numpy as np
import pandas as pd

from lightning_clip.config.task import LETTER, unnumbered
from lightning_clip.data.listing import Listing, name_rows
from lightning_clip.data.locations import SPLIT_NAMES, natural_order, split_in_name
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError, some, suggest

Role = Literal["label", "attribute", "prediction"]
OPTIONS = {"label": "task.classes", "attribute": "task.attributes", "prediction": "task.classes"}
FRACTION = re.compile(r"[-+]?([0-9]*[.,][0-9]+|[0-9]+([.,][0-9]+)?e[-+]?[0-9]+)|\[.*[0-9].*\]")
WHOLE_NUMBER = re.compile(r"(-?[0-9]+)[.,]0+")
BLANKS = frozenset(
    r"""
    na n/a n.a. n.a #n/a #na <na> nan -nan nat null <null> (null) nil \n undefined (blank) tbd
    unlabeled unlabelled #value! #ref! #name? #null! ? ?? ??? . - -- --- – — -1 -99 -100 -999 -9999
    """.split()  # noqa: RUF001, SIM905
)
BLANKS_OR_NAMES = frozenset(
    {"none", "unknown", "missing", "not available", "not applicable", "no label"}
)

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
    r"|\d{4}[-_]\d\d[-_]\d\d|.*[-_ ]images[-_ ](batch|part)[-_ ]?\d+",
    re.IGNORECASE,
)
MANY_IMAGES = 10  # with fewer, a class for each image is no sign of a wrong column


def label_indices(listing: Listing, role: Role, given: list[str]) -> tuple[np.ndarray, list[str]]:
    """Each row's index, -1 where blank, and the names: those given, or else the data's."""
    declared = listing.classes if role == "label" else listing.attributes
    if role not in listing.table:
        return np.full(len(listing.table), -1), given or declared
    column = listing.table[role]
    if pd.api.types.is_integer_dtype(column):
        return _reordered_indices(listing, role, given, declared), given or declared
    codes, uniques = pd.factorize(column)
    blanks = _blanks([value for value in uniques if value], given or declared, listing, role)
    values = [value for value in uniques if value and value not in blanks]
    names = given or declared or _names_among(values, listing, role)
    index = _match(values, names, listing, role)
    indices = np.array([index.get(value, -1) for value in uniques], dtype=np.int64)[codes]
    if role == "label" and not (given or declared):
        _check_classes(names, indices, listing)
    return indices, names


def value_indices(listing: Listing) -> tuple[np.ndarray, list[str]]:
    """The same for one of the attribute's several columns. No list can settle a doubt about its
    values, so one that may be a name, such as "none", is a name.
    """
    codes, uniques = pd.factorize(listing.table["attribute"])
    plain = plain_values(list(uniques))
    filled = [value for value, name in zip(uniques, plain, strict=True) if name]
    names = _names_among(filled, listing, "attribute")
    return pd.Index(names).get_indexer(plain)[codes], names


def plain_values(values: list[str]) -> list[str]:
    """The plain name of each of a column's values; "" for those that can only be blanks."""
    others = {_loose(value) for value in values if value} - BLANKS - BLANKS_OR_NAMES
    blanks = {blank for blank in BLANKS if not _is_like(blank, others)}
    return ["" if _loose(value) in blanks else plain_name(value) for value in values]


def prediction_indices(listing: Listing, classes: list[str]) -> np.ndarray:
    """The same for the column `prediction`. Where the data declares classes, as Waterbirds does,
    a model's indices count in that order, however the task reorders or renames them.
    """
    cells, declared = listing.table["prediction"], listing.classes
    values = [value for value in cells.unique() if value]
    named = as_names(values, classes)
    unnamed = [value for value in values if value not in named]
    if scores := [v for v in unnamed if FRACTION.fullmatch(_loose(v)) and v not in declared]:
        raise UserError(
            f"{listing.source}: {scores[0]!r} in {_rows_with(scores[:1], listing, 'prediction')} "
            "looks like a probability or a score. Write the predicted class, as a name or an index."
        )
    if declared and declared != classes:
        places = as_names(declared, classes)
        if len(declared) == len(classes):
            places = {name: places.get(name, at) for at, name in enumerate(declared)}
        positions = {str(at): at for at in range(len(declared))}
        own = {v: positions[plain_name(v)] for v in unnamed if plain_name(v) in positions}
        meant = {v: declared[at] for v, at in (own | as_names(unnamed, declared)).items()}
        names = {v: classes[places[name]] if name in places else name for v, name in meant.items()}
        listing = replace(listing, table=listing.table.assign(prediction=cells.replace(names)))
    return label_indices(listing, "prediction", classes)[0]


def is_blank(values: pd.Series) -> pd.Series:
    """Whether each text is empty or one of the ways to say so, such as NA."""
    blanks = {"", *BLANKS, *BLANKS_OR_NAMES}
    return values.isin([value for value in values.unique() if _loose(value) in blanks])


def is_storage(name: str) -> bool:
    """Whether a folder's name tells how images were stored, and not what they show."""
    return bool(STORAGE.fullmatch(name))


def plain_name(value: str) -> str:
    """Undo what files do to a name: decomposed accents, odd spaces, and 1 saved as 1.0."""
    number = WHOLE_NUMBER.fullmatch(value)
    return number[1] if number else " ".join(unicodedata.normalize("NFC", value).split())


def _blanks(values: list[str], names: list[str], listing: Listing, role: Role) -> list[str]:
    """The values that stand for an empty cell. A name that is listed never does."""
    listed, spelt = {_loose(name) for name in names}, {_loose(value) for value in values}
    unlisted = [value for value in values if _loose(value) not in listed]
    blanks = [value for value in unlisted if _loose(value) in BLANKS]
    words = [value for value in unlisted if _loose(value) in BLANKS_OR_NAMES]
    others = spelt - BLANKS - BLANKS_OR_NAMES
    doubtful = [value for value in blanks if _is_like(_loose(value), others)]
    if names:
        if others == {"1"} and "1" not in listed and doubtful:
            raise UserError(
                f"{listing.source}: the {role}s are -1 and 1, so -1 may be a name or a blank in "
                f"{_rows_with(doubtful, listing, role)}. Write names, or 0 and 1, or empty cells."
            )
        blanks, doubtful = blanks + words, words
    else:
        asked = words + [value for value in doubtful if _loose(value) == "na"]
        if asked and not listing.is_by_folders:  # a folder is named on purpose
            raise UserError(
                f"{listing.source}: the {role} {some(asked)} in {_rows_with(asked, listing, role)} "
                f"may be a name or a blank. List the names you mean in {OPTIONS[role]}."
            )
        blanks, doubtful = [value for value in blanks if value not in doubtful], []
    if blanks:
        (log.warning if doubtful else log.info)(
            f"{listing.source}: the {role} {some(blanks)} is read as blank, in "
            f"{_rows_with(blanks, listing, role)}. If it is a name, list it in {OPTIONS[role]}."
        )
    return blanks


def _is_like(blank: str, others: set[str]) -> bool:
    """Whether a blank's spelling fits in with the other values: -1 and 1, - and +, NA and EU."""
    if blank == "na":
        return bool(others) and all(len(other) == 2 and other.isalpha() for other in others)
    if blank == "-1":
        return others in ({"1"}, {"+1"}) or "-2" in others
    return len(blank) == 1 and any(len(other) == 1 and not other.isalnum() for other in others)


def _rows_with(values: list[str], listing: Listing, role: Role) -> str:
    return name_rows(listing.table[listing.table[role].isin(values)], 3)


def _reordered_indices(
    listing: Listing, role: Role, given: list[str], declared: list[str]
) -> np.ndarray:
    """The task may reorder the data's own names, or give others in the same order."""
    indices = listing.table[role].to_numpy(np.int64)
    count = len(declared or given)
    if (beyond := indices >= count).any():
        raise UserError(
            f"{listing.source}: the {role} of {name_rows(listing.table[beyond])} is an index past "
            f"the {count} names. List every name, in order, in {OPTIONS[role]}."
        )
    if not (given and declared):
        return indices
    position = as_names(declared, given)
    found = [position.get(name) for name in declared]
    if None not in found and len(set(found)) == count:
        return np.array([*found, -1])[indices]
    if len(given) == count and all(at in (None, index) for index, at in enumerate(found)):
        return indices
    raise UserError(
        f"{OPTIONS[role]} does not fit {listing.source}, which has {some(declared)}. "
        f"Give these {count} names, or your own for them in this order."
    )


def _loose(value: str) -> str:
    return plain_name(value).casefold()


def _run_together(value: str) -> str:
    """The same for blue grosbeak, Blue_Grosbeak, blue-grosbeak and BlueGrosbeak."""
    gaps = rf"(?<={LETTER})[ _-]+(?={LETTER})|(?<=\w)[ _]+(?={LETTER})|(?<={LETTER})\.$"
    return re.sub(gaps, "", _loose(unicodedata.normalize("NFKC", value)))


def _bare(value: str) -> str:
    return re.sub(rf"(?<={LETTER})[ _-]+(?=\d)", "", _run_together(unnumbered(value)))


def _alike(names: Iterable[str], form: Callable[[str], str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(form(name), []).append(name)
    return groups


def _names_among(values: list[str], listing: Listing, role: Role) -> list[str]:
    names = sorted({plain_name(value) for value in values}, key=lambda n: (natural_order(n), n))
    _refuse_several(values, listing, role)
    for spellings in _alike(names, _run_together).values():
        if len(spellings) > 1:
            raise UserError(
                f"{listing.source}: the {role}s {some(spellings)} differ in case alone, or in "
                f"punctuation. Spell them alike, or list the names you mean in {OPTIONS[role]}."
            )
    return names


def as_names(values: list[str], names: list[str]) -> dict[str, int]:
    """The index of each value that is one of the names, in the closest form that tells which."""
    exact = {name: index for index, name in enumerate(names)}
    index = {value: exact[value] for value in values if value in exact}
    for form in (_loose, _run_together):
        known = _alike(names, form)
        for value in values:
            if value not in index and len(alike := known.get(form(value), [])) == 1:
                index[value] = exact[alike[0]]
    # Numbers may be all that parts two classes, as with 2_door and 4_door.
    known = _alike(names, _bare)
    for bare, spellings in _alike(values, _bare).items():
        alike = known.get(bare, [])
        is_sole = len(alike) == 1 == len(set(map(_run_together, spellings)))
        if is_sole and any(unnumbered(name) == name for name in (alike[0], spellings[0])):
            index |= {value: exact[alike[0]] for value in spellings if value not in index}
    return index


def _match(values: list[str], names: list[str], listing: Listing, role: Role) -> dict[str, int]:
    """A value is a name if it can be one, and otherwise an index."""
    positions = {str(index): index for index in range(len(names))}
    index = as_names(values, names)
    others = [value for value in values if value not in index]
    if unknown := [value for value in others if plain_name(value) not in positions]:
        _refuse_several(unknown, listing, role)
        raise _unknown(unknown, names, listing, role)
    # Beside an index, a number that also names another class could be either.
    if others and (
        both := [v for v, at in index.items() if positions.get(plain_name(v), at) != at]
    ):
        raise UserError(
            f"{listing.source}: the {role} {others[0]!r} can only be an index, while {both[0]!r} "
            f"may be an index or a name in {OPTIONS[role]}. Write names in every row."
        )
    return index | {value: positions[plain_name(value)] for value in others}


def _unknown(values: list[str], names: list[str], listing: Listing, role: Role) -> UserError:
    return UserError(
        f"{listing.source}: unknown {role} {some(values)} in {_rows_with(values, listing, role)}. "
        f"{suggest(values[0], names)} Write a name from {OPTIONS[role]} or its index from 0"
        + ("." if role == "prediction" else ", or leave the cell blank.")
    )


def _refuse_several(values: list[str], listing: Listing, role: Role) -> None:
    if role == "attribute" and _are_crossed(values):
        return
    if several := [value for value in values if SURELY_SEVERAL.search(value)] or _mixes(values):
        rows = name_rows(listing.table[listing.table[role] == several[0]], 1)
        raise UserError(
            f"{listing.source}: {several[0]!r} in {rows} looks like a list of {role}s, and an "
            f"image can have only one. Keep one in each cell, or list it as a name in "
            f"{OPTIONS[role]}."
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


def _check_classes(names: list[str], labels: np.ndarray, listing: Listing) -> None:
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
