"""Importing libraries: the optional ones, and torch's, which would keep the collector busy."""

import atexit
import gc
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import ModuleType

from packaging.version import Version

from lightning_clip.utils.errors import UserError

_one_thread = threading.RLock()  # two would restore the collector's state out of order


def optional(name: str, purpose: str, install: str) -> ModuleType:
    """The module of an optional library. `install` has the names that pip needs."""
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise UserError(f"{purpose} needs a further library. Run: pip install {install}") from error


def import_large(name: str) -> ModuleType:
    with importing_much():
        return import_module(name)


@contextmanager
def importing_much() -> Iterator[None]:
    """Meanwhile no garbage is collected."""
    with _one_thread, ExitStack() as undo:
        # Some libraries draw a number as they load, which may be after the caller has set a seed.
        undo.callback(random.setstate, random.getstate())
        if gc.isenabled():
            undo.callback(gc.enable)
            gc.disable()
        yield


def keep_imports() -> None:
    """For a process of our own: spare the collector all that exists by now, also at the exit."""
    gc.freeze()
    atexit.register(_unfreeze_for_triton)


def _unfreeze_for_triton() -> None:
    """From 3.9 on it would list its frozen objects as leaks. Collecting them all takes a second."""
    if (triton := sys.modules.get("triton")) and Version(triton.__version__).release >= (3, 9):
        gc.unfreeze()
