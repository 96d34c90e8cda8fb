"""The command line. It imports a command's module, and so torch, only once the options are good."""

import errno
import io
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NoReturn

from lightning_clip.cli.arguments import COMMANDS, parse
from lightning_clip.methods.registry import check_methods
from lightning_clip.utils.console import log, passing_interrupts, quiet_libraries, quiet_lightning
from lightning_clip.utils.errors import GateError, UserError
from lightning_clip.utils.importing import import_large, importing_much, keep_imports
from lightning_clip.utils.launchers import launched_place

DEBUG = "LIGHTNING_CLIP_DEBUG"
GATE_FAILED = 3  # an error is 1, and 2 is Python's own for a wrong command line
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")  # Linux has them
OUT_OF_MEMORY = re.compile("out of memory|not enough memory|can't allocate memory")


def main(argv: Sequence[str] | None = None) -> None:
    _set_up_terminal()
    if HUGE_PAGES.exists():  # torch then asks for them for large tensors, which spares page faults
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    sys.path.append("")  # so that the console script, like `python -m`, finds a user's methods
    try:
        command, arguments = parse(sys.argv[1:] if argv is None else argv)
        _check_methods(command, arguments)
        run = _import_command(command)
        with nullcontext() if os.environ.get(DEBUG) else quiet_lightning(), passing_interrupts():
            run(**arguments)
    except GateError:
        sys.exit(GATE_FAILED)
    except Exception as error:
        is_expected = isinstance(error, UserError | OSError) or _is_out_of_memory(error)
        if os.environ.get(DEBUG) or not is_expected:
            raise
        _fail(error)
    except KeyboardInterrupt:
        sys.exit(130)


def _set_up_terminal() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # for names outside a legacy code page
    if not log.handlers:
        log.addHandler(logging.StreamHandler())
    log.propagate = False
    log.setLevel(logging.ERROR if _rank() else logging.INFO)
    if not os.environ.get(DEBUG):
        quiet_libraries()


def _check_methods(command: str, arguments: dict[str, Any]) -> None:
    """The command would too, but only after Lightning, whose import takes thrice that of torch."""
    if "settings" in COMMANDS[command].options:
        with importing_much():
            for config in arguments.get("configs") or [arguments["config"]]:
                check_methods(config)


def _import_command(command: str) -> Callable[..., None]:
    if COMMANDS[command].runs_clip:
        import_large("lightning")
    home, _, function = COMMANDS[command].runs.partition(":")
    module = import_large(f"lightning_clip.{home}")
    keep_imports()
    return getattr(module, function)


def _is_out_of_memory(error: Exception) -> bool:
    """For most devices, torch tells it by a message alone."""
    is_torchs = isinstance(error, RuntimeError) and bool(OUT_OF_MEMORY.search(str(error)))
    return is_torchs or isinstance(error, MemoryError)


def _is_disk_full(error: OSError) -> bool:
    """A worker's error has its number only in the text."""
    numbers = errno.ENOSPC, errno.EDQUOT
    return error.errno in numbers or any(f"[Errno {number}]" in str(error) for number in numbers)


def _fail(error: Exception) -> NoReturn:
    lines = str(error).splitlines()
    if lines and "in DataLoader worker process" in lines[0]:  # torch puts a traceback in front
        lines = [lines[-1].partition(": ")[2]]
    message = " ".join(lines)
    if _is_out_of_memory(error):
        message = (
            "out of memory. Lower data.batch_size or data.num_workers, or shrink the largest "
            "images, and run the command again: finished work is kept."
        )
    if isinstance(error, OSError) and _is_disk_full(error):
        message = (
            f"the disk is full ({message}). Free some space, or set another cache_dir or "
            "output_dir, and run the command again: finished work is kept."
        )
    sys.exit(f"error{f' on rank {_rank()}' if _rank() else ''}: {message}")


def _rank() -> int:
    return place.rank if (place := launched_place()) else 0
