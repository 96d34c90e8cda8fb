"""The terminal: notes and progress go to stderr, so that stdout holds results alone."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hold back Lightning's tips and warnings, which are about training. Import it first."""
    with warnings.catch_warnings(), ExitStack() as undo:
        warnings.filterwarnings("ignore", module=r"lightning\.")
        for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
            logger = logging.getLogger(name)
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
