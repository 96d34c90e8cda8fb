"""What the whole-job benchmarks share: timing a process, and writing a table."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from lightning_clip.config.run import TrainerConfig
from lightning_clip.embedding import hardware

RESULTS = Path(__file__).parent / "results"

# A small process in between, since a child's peak memory starts at its parent's.
STOPWATCH = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(status, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mb: float  # resident, of the largest process


def measure(*command: object, folder: Path, fails: bool = False) -> Cost:
    """Run a command in `folder`, from start-up to exit."""
    words = [sys.executable, "-S", "-c", STOPWATCH, *map(str, command)]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=True)
    status, seconds, peak_kb = map(float, done.stdout.split())
    if bool(status) != fails:
        sys.exit(f"{command} ended with {status:.0f}:\n{done.stderr[-3000:]}")
    return Cost(seconds, peak_kb / 1024)


def ours(*words: object, folder: Path, fails: bool = False) -> Cost:
    return measure(sys.executable, "-m", "lightning_clip", *words, folder=folder, fails=fails)


def machine() -> str:
    cpu = torch.cpu.get_capabilities()["cpu_name"]
    device = f"{os.cpu_count()} cores of {cpu} ({torch.backends.cpu.get_cpu_capability()})"
    if torch.cuda.is_available():
        device = f"{torch.cuda.get_device_name()}, {device}"
    native = [name for name in ("bf16-true", "int8") if hardware.is_native(name, TrainerConfig())]
    return f"{device}, torch {torch.__version__}, precisions {', '.join(['32-true', *native])}"


def publish(name: str, note: str, rows: list[dict[str, object]], folder: Path = RESULTS) -> None:
    """Print the table, and keep it as NAME.md."""
    lines = [list(rows[0]), ["-"] * len(rows[0]), *([*row.values()] for row in rows)]
    table = "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
    text = f"{note}\n\n{machine()}.\n\n{table}\n"
    print(text)
    (folder / f"{name}.md").write_text(text, "utf-8")
