"""From predictions to figures: group accuracy, intervals and the content of metrics.json."""

from typing import Any

import lightning_clip


def __getattr__(name: str) -> Any:
    """GroupAccuracy is imported on first use, so that reading results needs no torch."""
    if name != "GroupAccuracy":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return lightning_clip.GroupAccuracy
