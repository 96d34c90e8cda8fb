"""Work in a process of its own ends with its caller."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from lightning_clip.utils.apart import run_apart

CALLER = """
import os, signal
from functools import partial
from lightning_clip.utils.apart import run_apart

signal.signal(signal.SIGINT, signal.default_int_handler)
run_apart(partial(exec, "print('started', flush=True); import time; time.sleep(100)"), os.environ)
"""


def test_the_work_runs_to_its_end_and_its_fault_becomes_ours(tmp_path):
    assert run_apart(partial(time.sleep, 0.3), os.environ) == 0
    with pytest.raises(FileNotFoundError, match="absent"):
        run_apart(Path(tmp_path, "absent").read_bytes, os.environ)


@pytest.mark.skipif(os.name != "posix", reason="Windows has other signals")
@pytest.mark.parametrize("stop", [2, 9], ids=["Ctrl-C", "killed"])
def test_the_work_stops_with_its_caller(stop, tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", CALLER]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE) as caller:
        assert caller.stderr.readline() == b"started\n"
        caller.send_signal(stop)
        caller.communicate(timeout=30)  # until all that hold the pipe have gone
