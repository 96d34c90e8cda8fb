"""The terminal: notes and progress go to stderr, so that stdout holds results alone."""

import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from inspect import currentframe
from itertools import product
from traceback import walk_stack
from typing import Any

from tqdm import tqdm

OUR_PACKAGES = ("lightning_clip", "sphere_knn")
LIGHTNING_PARTS = (
    "accelerators",
    "loggers",
    "loops",
    "plugins",
    "strategies",
    "trainer",
    "utilities",
)
"""Not their parents, whose level Lightning sets whenever it comes to be imported."""

log = logging.getLogger("lightning_clip")
"""Notes for the user. The command line shows `info` and above."""


class _Bar(tqdm):
    """tqdm's own would leave a thread behind, and fix the start method of multiprocessing."""

    monitor_interval = 0


_Bar.set_lock(threading.RLock())


def progress(description: str, total: int | None, unit: str = "image", **options: Any) -> tqdm:
    """A bar with the total and the time left. In a log file it updates rarely."""
    return _Bar(
        desc=description,
        total=total,
        unit=unit,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        miniters=1,
        smoothing=0.05,
        disable=not log.isEnabledFor(logging.INFO),
        **options,
    )


def quiet_libraries() -> None:
    """For a process of our own: our warnings become notes, and those of libraries are dropped."""
    shown = set()

    def show(message: Warning | str, *_: Any) -> None:
        if _is_our_warning() and (line := " ".join(str(message).split())) not in shown:
            shown.add(line)
            log.warning(line)

    warnings.simplefilter("default")
    warnings.showwarning = show  # type: ignore[assignment]
    logging.getLogger().setLevel(logging.ERROR)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")


def _is_our_warning() -> bool:
    """By who calls `warn`. A warning's file does not tell: libraries name their caller's."""
    frames = (frame for frame, _ in walk_stack(currentframe()))
    plumbing = (__name__, "warnings", "_py_warnings")
    caller = next(frame for frame in frames if frame.f_globals.get("__name__") not in plumbing)
    package = caller.f_globals.get("__name__", "").partition(".")[0]
    return package in OUR_PACKAGES and "warn" in caller.f_code.co_names  # else compiled code did


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hold back Lightning's tips and warnings, which are about training."""
    with warnings.catch_warnings(), ExitStack() as undo:
        warnings.filterwarnings("ignore", module=r"lightning\.")
        for package, part in product(("pytorch", "fabric"), LIGHTNING_PARTS):
            logger = logging.getLogger(f"lightning.{package}.{part}")
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


@contextmanager
def passing_interrupts() -> Iterator[None]:
    """A Trainer answers Ctrl-C by ignoring the next one and exiting with 1."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as stop:
        if not isinstance(stop.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, handler)
        raise stop.__context__ from None
