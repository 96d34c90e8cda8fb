"""Importing torch's ecosystem without the extras that it loads and a run never calls.

Those extras would be over a third of a short run. While we import the libraries, each gets a
placeholder for its extras, which imports the real thing on first use. Other importers get the real
module.
"""

import atexit
import builtins
import gc
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

EXTRAS = {
    "lightning": {"torch._dynamo"},
    "open_clip": {"timm", "timm.layers", "transformers", "transformers.modeling_outputs"},
    "torch.utils.flop_counter": {"triton.runtime.jit"},
    "torchmetrics": {"scipy.signal", "transformers"},
    "torchvision": {"torch._dynamo.utils"},
}
"""By the package or module that imports them."""

_one_thread = threading.RLock()  # two would undo each other's patches out of order


def import_quickly(name: str) -> ModuleType:
    """Import a module that needs torch."""
    if name in sys.modules:
        return import_module(name)  # which waits, should another thread be loading it
    with _one_thread, _random_state_kept(), _collector_paused(), _extras_postponed():
        return import_module(name)


def keep_imports() -> None:
    """Spare the collector all that exists by now, also as the process ends."""
    gc.freeze()
    # Triton 3.9 would list its frozen objects as leaks.
    atexit.register(lambda: gc.unfreeze() if "triton" in sys.modules else None)


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """Some libraries draw a number as they load, which may be after the caller has set a seed."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The libraries make a million lasting objects, which the collector would keep walking."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _extras_postponed() -> Iterator[None]:
    from unittest.mock import patch

    import torch

    real_import = builtins.__import__

    def postponing_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        importer = (globals or {}).get("__name__", "")
        extras = EXTRAS.get(importer) or EXTRAS.get(importer.partition(".")[0], set())
        if level == 0 and name in extras and name not in sys.modules:
            return _Placeholder(name if fromlist else name.partition(".")[0])
        return real_import(name, globals, locals, fromlist, level)

    with (
        patch.object(builtins, "__import__", postponing_import),
        # Lightning applies this decorator as it loads. torch's own twin of it imports nothing yet.
        patch.object(torch.compiler, "disable", torch._disable_dynamo),
    ):
        yield


class _Placeholder:
    """A module, class or function, by its dotted path."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __getattr__(self, name: str) -> "_Placeholder":
        if name.startswith("_"):
            raise AttributeError(name)
        return _Placeholder(f"{self._path}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return resolve_name(self._path)(*args, **kwargs)

    def __instancecheck__(self, instance: object) -> bool:
        is_imported = self._path.rpartition(".")[0] in sys.modules  # or there can be no instances
        return is_imported and isinstance(instance, resolve_name(self._path))
