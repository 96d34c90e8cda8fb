"""Everything to run on a GPU, within ten minutes: tests, precision, benchmark and tile sweep.

Needs only torch, triton and pytest. Each step saves its log and results as it goes. With
--rehearse the same steps run on a CPU, on tiny shapes in Triton's interpreter (which needs NumPy).
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
TOTAL_SECONDS = 570


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu_checklist"), help="folder")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU")
    arguments = parser.parse_args()
    if not (arguments.rehearse or torch.cuda.is_available()):
        raise SystemExit("No CUDA GPU was found. Pass --rehearse to try the steps on the CPU.")
    output = arguments.output.resolve()
    output.mkdir(parents=True, exist_ok=True)

    environment = os.environ | {"PYTHONPATH": str(ROOT / "kernels"), "PYTHONUNBUFFERED": "1"}
    if arguments.rehearse:
        environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    deadline, passed = time.monotonic() + TOTAL_SECONDS, []
    for name, command in steps(output, arguments.rehearse).items():
        start, log = time.monotonic(), output / f"{name}.log"
        # No step may take more than half the time, so that a hang leaves room for the others.
        outcome = run(command, environment, log, min(deadline - start, TOTAL_SECONDS / 2))
        print(f"{name:10} {outcome:9} {time.monotonic() - start:4.0f} s  {log}", flush=True)
        passed.append(outcome == "passed")
    sys.exit(not all(passed))


def steps(output: Path, rehearse: bool) -> dict[str, list[str]]:
    tests = [
        str(ROOT / f"tests/kernel/test_{name}.py") for name in ("backends", "self_check", "gpu")
    ]

    def script(name: str, *options: str) -> list[str]:
        return [str(HERE / f"{name}.py"), "--output", str(output), *options]

    return {
        "tests": ["-m", "pytest", "-q", "-p", "no:cacheprovider", *tests],
        "precision": script("precision", "--queries", "64" if rehearse else "4000"),
        "benchmark": script("run", "--seconds", "0" if rehearse else "1"),
        "tiles": script("tiles"),
    }


def run(command: list[str], environment: dict[str, str], log: Path, limit: float) -> str:
    with log.open("w") as file:
        try:
            finished = subprocess.run(
                [sys.executable, *command], env=environment, stdout=file, stderr=file, timeout=limit
            )
        except subprocess.TimeoutExpired:
            return "timed out"
    return "failed" if finished.returncode else "passed"


if __name__ == "__main__":
    main()
