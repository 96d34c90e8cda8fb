"""Numbers as text."""

from collections.abc import Sequence


def percent(value: float | None) -> str:
    return "-" if value is None else f"{100 * value:.1f}"


def points(difference: float) -> str:
    return f"{round(100 * difference, 1) + 0:+.1f}"  # adding 0 turns -0.0 into 0.0


def span(interval: Sequence[float]) -> str:
    return f"{percent(interval[0])}-{percent(interval[1])}"


def signed_span(interval: Sequence[float]) -> str:
    return f"{points(interval[0])}, {points(interval[1])}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
