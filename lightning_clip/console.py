"""The terminal: notes and progress go to stderr, so that stdout holds results alone."""

import logging
import sys
from typing import Any

from tqdm import tqdm

log = logging.getLogger("lightning_clip")
"""Notes for the user. The command line shows `info` and above."""


def progress(description: str, total: int | None, unit: str = "image", **options: Any) -> tqdm:
    """A bar with the total and the time left. In a log file it updates rarely."""
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=30,
        smoothing=0.05,
        disable=not log.isEnabledFor(logging.INFO),
        **options,
    )
