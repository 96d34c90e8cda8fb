"""From labels as people write them to indices into the task's lists."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

import numpy as np
import pandas as pd

from lightning_clip.data.listing import Listing, name_rows
from lightning_clip.data.locations import natural_order
from lightning_clip.errors import UserError, some, suggest

Role = Literal["label", "attribute"]
OPTIONS = {"label": "task.classes", "attribute": "task.attributes"}
WHOLE_NUMBER = re.compile(r"(-?[0-9]+)[.,]0+")


def encode(listing: Listing, role: Role, given: list[str]) -> tuple[np.ndarray, list[str]]:
    """Each row's index, -1 where blank, and the names: those given, or else the data's."""
    declared = listing.classes if role == "label" else listing.attributes
    if role not in listing.table:
        return np.full(len(listing.table), -1), given or declared
    column = listing.table[role]
    if pd.api.types.is_integer_dtype(column):
        return _encode_indices(listing, role, given, declared), given or declared
    codes, uniques = pd.factorize(column)
    values = [value for value in uniques if value]
    names = given or declared or _names_among(values, listing, role)
    index = _match(values, names, listing, role) | {"": -1}
    return np.array([index[value] for value in uniques], dtype=np.int64)[codes], names


def _encode_indices(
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
    position = {_loose(name): index for index, name in enumerate(given)}
    found = [position.get(_loose(name)) for name in declared]
    if None not in found and len(set(found)) == count:
        return np.array([*found, -1])[indices]
    if len(given) == count and all(at in (None, index) for index, at in enumerate(found)):
        return indices
    raise UserError(
        f"{OPTIONS[role]} does not fit {listing.source}, which has {some(declared)}. "
        f"Give these {count} names, or your own for them in this order."
    )


def plain(value: str) -> str:
    """Undo what files do to a name: decomposed accents, odd spaces, and 1 saved as 1.0."""
    number = WHOLE_NUMBER.fullmatch(value)
    return number[1] if number else " ".join(unicodedata.normalize("NFC", value).split())


def _loose(value: str) -> str:
    return plain(value).casefold()


def _alike(names: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(_loose(name), []).append(name)
    return groups


def _names_among(values: list[str], listing: Listing, role: Role) -> list[str]:
    names = sorted({plain(value) for value in values}, key=lambda n: (natural_order(n), n))
    for spellings in _alike(names).values():
        if len(spellings) > 1:
            raise UserError(
                f"{listing.source}: the {role}s {some(spellings)} differ in case alone. "
                f"Spell them alike, or list the names you mean in {OPTIONS[role]}."
            )
    return names


def _match(values: list[str], names: list[str], listing: Listing, role: Role) -> dict[str, int]:
    """A value is a name if it can be one, and otherwise an index."""
    exact = {name: index for index, name in enumerate(names)}
    loose = {key: exact[alike[0]] for key, alike in _alike(names).items() if len(alike) == 1}
    positions = {str(index): index for index in range(len(names))}
    index = {v: at for v in values if (at := exact.get(v, loose.get(_loose(v)))) is not None}
    others = [value for value in values if value not in index]
    if unknown := [value for value in others if plain(value) not in positions]:
        raise _unknown(unknown, names, listing, role)
    # Beside an index, a number that also names another class could be either.
    if others and (both := [v for v, at in index.items() if positions.get(plain(v), at) != at]):
        raise UserError(
            f"{listing.source}: the {role} {others[0]!r} can only be an index, while {both[0]!r} "
            f"may be an index or a name in {OPTIONS[role]}. Write names in every row."
        )
    return index | {value: positions[plain(value)] for value in others}


def _unknown(values: list[str], names: list[str], listing: Listing, role: Role) -> UserError:
    rows = listing.table[listing.table[role].isin(values)]
    return UserError(
        f"{listing.source}: unknown {role} {some(values)} in {name_rows(rows, 3)}. "
        f"{suggest(values[0], names)} Write a name from {OPTIONS[role]} or its index from 0, "
        "or leave the cell blank."
    )
