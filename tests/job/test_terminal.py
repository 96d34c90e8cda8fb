"""Warnings and Ctrl-C on the command line."""

import os
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_clip import ClassifierModule, ClipEncoder
from sphere_knn import triton_backend

PREDICT = ("predict", "--config", "pets.yaml")


def test_our_warnings_are_one_line_each_and_those_of_libraries_are_not_shown(cli, monkeypatch):
    def broken(*_):
        raise ArithmeticError("its scores\nare off")

    def run(**_):
        plan = type("Plan", (), {"main": type("Kernel", (), {"kind": "fused"})})
        for _ in range(2):
            triton_backend.passes_self_check.__wrapped__(plan, torch.device("cuda"))
        warnings.warn("a library names its caller, which is our module", stacklevel=2)
        exec("np.ones(1) / 0", {"__name__": "lightning_clip.metrics.accuracy", "np": np})

    monkeypatch.setattr(triton_backend, "_compare_with_torch", broken)
    monkeypatch.setattr("lightning_clip.cli.cache.run", run)
    (line,) = cli("cache").err.splitlines()
    assert line.startswith("The Triton kernel fused failed its self-check")
    assert line.endswith("its scores are off")


@pytest.mark.parametrize("module", [ClipEncoder, ClassifierModule])
def test_ctrl_c_in_a_trainer_exits_with_130(cli, pets, monkeypatch, module):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(module, "forward", interrupt)
    assert cli(*PREDICT).error == 130


# It stands in for the command, and is interrupted in the way that its argument names.
PROGRAM = """
import atexit, signal, sys, time
from pathlib import Path
from lightning_clip import __main__
from lightning_clip.cli import main as cli

def press():
    signal.raise_signal(signal.SIGINT)

def importing():
    Path("slow.py").write_text("import __main__; __main__.press()")
    import slow

def cleaning_up():
    try:
        press()
    finally:
        print("cleaned up")

def turned_into_an_error():
    try:
        press()
    except KeyboardInterrupt:
        raise RuntimeError("a library's own")

def swallowed():
    type("Doomed", (), {"__del__": lambda _: press()})()
    time.sleep(60)

def exiting():
    atexit.register(press)

signal.signal(signal.SIGINT, signal.default_int_handler)
__main__._deadline.interval = 1
cli.main = globals()[sys.argv[1]]
__main__.main()
"""


@pytest.mark.skipif(os.name != "posix", reason="Windows has other exit codes")
@pytest.mark.parametrize(
    "moment", ["importing", "cleaning_up", "turned_into_an_error", "swallowed", "exiting"]
)
def test_ctrl_c_exits_with_130_and_no_traceback_at_any_moment(start, moment):
    Path("program.py").write_text(PROGRAM)
    program = start("program.py", moment)
    output, _ = program.communicate(timeout=30)
    assert (program.returncode, output) == (130, "cleaned up\n" * (moment == "cleaning_up"))
