"""The program. Before it imports anything slow, it sees to it that Ctrl-C ends it with 130."""

import io
import os
import signal
import sys
import threading
from types import FrameType

INTERRUPTED = 130
SECONDS_TO_CLEAN_UP = 5


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job has none
        signal.signal(signal.SIGINT, _interrupt)
    try:
        import lightning_clip.cli.main

        lightning_clip.cli.main.main()
    finally:
        if signal.getsignal(signal.SIGINT) is _interrupt:
            signal.signal(signal.SIGINT, _leave)
        if _deadline.is_alive():  # whatever a library has made of the KeyboardInterrupt
            sys.exit(INTERRUPTED)


def _interrupt(_: int, frame: FrameType | None) -> None:
    """Unwind, so that finished work is saved and partial files are removed."""
    if _deadline.is_alive() or _is_importing(frame):
        _leave()
    _deadline.start()
    sys.stderr = io.StringIO()  # for the tracebacks of libraries that are stopped halfway
    raise KeyboardInterrupt


def _is_importing(frame: FrameType | None) -> bool:
    """An exception aborts the process if it meets a compiled module that is loading."""
    while frame and frame.f_globals.get("__name__") != "importlib._bootstrap":
        frame = frame.f_back
    return frame is not None


def _leave(*_: object) -> None:
    os._exit(INTERRUPTED)


_deadline = threading.Timer(SECONDS_TO_CLEAN_UP, _leave)
_deadline.daemon = True

if __name__ == "__main__":
    main()
