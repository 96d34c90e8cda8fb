"""The exceptions that the command line shows without a traceback."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from itertools import islice

HOW_TO_GO_OFFLINE = (
    "For an offline machine, first run `python -m lightning_clip download` with the same config "
    "where there is a network."
)


class UserError(ValueError):
    """A fault the user can fix. The message is one line: the file, the cause and the fix."""


class GateError(Exception):
    """A command's results are saved and shown, and do not pass the config's limits."""


def some(items: Collection[object], limit: int = 5) -> str:
    """The first few items, quoted, and how many more there are."""
    shown = ", ".join(repr(str(item)) for item in islice(items, limit))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, or lists them when none is close."""
    known = list(known)
    close = get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from {some(known, 20)}."
