"""Work that would change the caller's process, in one of its own that runs none of their script."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from logging.handlers import BufferingHandler
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from lightning_clip.utils.console import log, quiet_libraries
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.files import replacing
from lightning_clip.utils.importing import import_large, keep_imports

SECONDS_TO_SAVE = 3
CALLERS_LOCK = "caller.lock"


def run_apart(work: Callable[[], None], environment: Mapping[str, str], *torch_modules: str) -> int:
    """Return the exit status once all its processes have gone. Their notes and faults become ours.

    `work` is pickled. `torch_modules` are imported before it is read.
    """
    path = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "PYTHONSAFEPATH": "1"}
    level = str(log.getEffectiveLevel())
    with TemporaryDirectory() as folder:
        Path(folder, "work").write_bytes(pickle.dumps(work))
        # All its processes stop once we let go of the lock, as after Ctrl-C or if we are killed.
        # They inherit the pipe, which closes when the last has gone.
        with ExitStack() as afterwards, FileLock(Path(folder, CALLERS_LOCK)):
            process = subprocess.Popen(
                [sys.executable, "-m", __name__, folder, level, *torch_modules],
                env={**environment, **path},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
            afterwards.callback(process.communicate)
            process.wait()
        for file in sorted(Path(folder).glob("*.outcome")):  # later faults follow from the first
            notes, fault = pickle.loads(file.read_bytes())
            for level, text in notes:
                log.log(level, text)
            if fault:
                raise fault
    return process.returncode


def _main(folder: str, log_level: str, *torch_modules: str) -> None:
    sys.stdout = sys.stderr  # nobody reads the pipe until the end
    threading.Thread(target=_stop_with_the_caller, args=(folder,), daemon=True).start()
    notes = BufferingHandler(capacity=sys.maxsize)
    log.addHandler(notes)
    log.propagate = False
    log.setLevel(int(log_level) or logging.DEBUG)
    quiet_libraries()
    fault: Exception | None = None
    try:
        for module in torch_modules:
            import_large(module)
        keep_imports()
        pickle.loads(Path(folder, "work").read_bytes())()
    except (UserError, OSError, MemoryError) as error:
        fault = error
    except Exception:
        fault = RuntimeError(traceback.format_exc())
    outcome = [(note.levelno, note.getMessage()) for note in notes.buffer], fault
    with replacing(Path(folder, f"{time.time_ns()}-{os.getpid()}.outcome")) as file:
        file.write_bytes(pickle.dumps(outcome))
    sys.exit(1 if fault else 0)


def _stop_with_the_caller(folder: str) -> None:
    """It waits on no pipe: on Windows, a pending read of stdin blocks imports and new processes."""
    with FileLock(Path(folder, CALLERS_LOCK)):
        pass
    signal.raise_signal(signal.SIGTERM)
    time.sleep(SECONDS_TO_SAVE)
    os._exit(1)


if __name__ == "__main__":
    _main(*sys.argv[1:])
