"""What the whole-job benchmarks share: timing a process, and writing a table."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from lightning_clip.config.run import TrainerConfig
from lightning_clip.models import hardware

RESULTS = Path(__file__).parent / "results"


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mb: float  # resident, of the largest process


def measure(*command: object, folder: Path, fails: bool = False) -> Cost:
    """Run a command in `folder`, from start-up to exit."""
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), cwd=folder, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if bool(status) != fails:
            output.seek(0)
            sys.exit(f"{command} ended with {status}:\n{output.read().decode()[-3000:]}")
    return Cost(seconds, usage.ru_maxrss / 1024)


def ours(*words: object, folder: Path, fails: bool = False) -> Cost:
    return measure(sys.executable, "-m", "lightning_clip", *words, folder=folder, fails=fails)


def machine() -> str:
    cpu = torch.cpu.get_capabilities()["cpu_name"]
    device = f"{os.cpu_count()} cores of {cpu} ({torch.backends.cpu.get_cpu_capability()})"
    if torch.cuda.is_available():
        device = f"{torch.cuda.get_device_name()}, {device}"
    precision = hardware.precision(TrainerConfig())
    return f"{device}, torch {torch.__version__}, default precision {precision}"


def publish(name: str, note: str, rows: list[dict[str, object]]) -> None:
    """Print the table, and keep it as results/NAME.md."""
    lines = [list(rows[0]), ["-"] * len(rows[0]), *([*row.values()] for row in rows)]
    table = "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
    text = f"{note}\n\n{machine()}.\n\n{table}\n"
    print(text)
    (RESULTS / f"{name}.md").write_text(text, "utf-8")
