"""Importing the modules that bring in torch and Lightning."""

import gc
from importlib import import_module
from types import ModuleType


def import_quickly(name: str) -> ModuleType:
    """The libraries make a million lasting objects, which the collector would keep walking."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return import_module(f"lightning_clip.{name}")
    finally:
        if was_enabled:
            gc.enable()
