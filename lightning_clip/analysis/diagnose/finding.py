"""One result of `diagnose`."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Finding:
    name: str  # of its files, and of the function that draws it
    title: str
    sentence: str  # how to read the figure, computed from the data
    numbers: dict[str, Any]  # JSON values: all that the figure shows. Empty if there is no figure.

    @classmethod
    def not_drawn(cls, name: str, title: str, reason: str) -> Self:
        return cls(name, title, f"Not drawn: {reason}.", {})


def joined(words: list[str]) -> str:
    """As in a sentence."""
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def listed(words: list[str]) -> str:
    return joined([f"“{word}”" for word in words])
