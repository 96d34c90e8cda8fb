"""The Triton cases on a CPU. The interpreter is switched on at import, so it gets a process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(torch.cuda.is_available(), reason="the same cases run on the GPU")
def test_triton_cases_pass_in_the_interpreter():
    triton, numpy = pytest.importorskip("triton"), pytest.importorskip("numpy")
    if (
        triton.__version__.startswith("3.6.")
        and numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0"
    ):
        pytest.skip("the interpreter of Triton 3.6 needs NumPy below 2.4")
    files = [Path(__file__).with_name(name) for name in ("test_backends.py", "test_self_check.py")]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files],
        env=os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr[-2000:]
