"""Time, memory, and the ceilings of the machine at hand."""

import ctypes
import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch
from cases import Shape

from sphere_knn import Backend, Mode

Job = Callable[[], object]

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# In Triton's interpreter the scripts run on tiny shapes, and their times mean nothing.
REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
SETTING = "rehearsal" if REHEARSAL else DEVICE.type
BACKEND: Backend = "torch" if SETTING == "cpu" else "triton"
MODES: list[Mode] = ["accurate"] if SETTING == "cpu" else ["accurate", "fast"]
# One thread's CPU time is its wall time on a quiet machine, and suffers less on a busy one.
CLOCK = (
    time.process_time if SETTING == "cpu" and torch.get_num_threads() == 1 else time.perf_counter
)
RESULTS = Path(__file__).parent / "results"


def seconds(job: Job, calls: int = 1) -> float:
    """Time per call, launch overhead included."""
    _synchronize()
    start = CLOCK()
    for _ in range(calls):
        job()
    _synchronize()
    return (CLOCK() - start) / calls


def median_seconds(jobs: dict[str, Job], budget: float) -> tuple[dict[str, float], int]:
    """Each warm job's median time and the number of rounds, taking turns so all see one load."""
    calls = {name: max(int(0.02 / seconds(job)), 1) for name, job in jobs.items()}
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    deadline, rounds = time.perf_counter() + budget, 0
    while rounds < 3 or time.perf_counter() < deadline:
        rounds += 1
        for name, job in jobs.items():
            if SETTING == "cpu":
                time.sleep(0.05)  # the last library's threads are still spinning
            samples[name].append(seconds(job, calls[name]))
    return {name: statistics.median(times) for name, times in samples.items()}, rounds


def peak_megabytes(job: Job) -> float | None:
    """Memory that a call needs beyond what was held before it. On a CPU this needs Linux."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    if platform.libc_ver()[0] != "glibc":
        return None
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    before = _peak_resident_bytes()
    job()
    return (_peak_resident_bytes() - before) / 1e6


@dataclass(frozen=True)
class Roofline:
    """Measured ceilings: a large matrix product (float16 on a GPU) and a large copy."""

    flops: float
    bytes_per_second: float

    @classmethod
    def measure(cls) -> "Roofline":
        side, dtype = (8192, torch.float16) if DEVICE.type == "cuda" else (1536, torch.float32)
        matrix = torch.randn(side, side, dtype=dtype, device=DEVICE)
        source = torch.randn(8 * side**2, device=DEVICE)
        target = torch.empty_like(source)
        product = min(seconds(lambda: matrix @ matrix) for _ in range(8))
        copy = min(seconds(lambda: target.copy_(source)) for _ in range(8))
        return cls(2 * side**3 / product, 2 * source.nbytes / copy)

    def floor_seconds(self, shape: Shape, mode: Mode) -> float:
        columns = shape.groups * shape.size
        products = 3 if DEVICE.type == "cuda" and mode == "accurate" else 1
        flops = 2 * products * shape.count * columns * shape.dim
        moved = 4 * ((shape.count + columns) * shape.dim + shape.count * shape.groups)
        return max(flops / self.flops, moved / self.bytes_per_second)


def describe_machine() -> str:
    if DEVICE.type == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        info = Path("/proc/cpuinfo")
        names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
        name = names[0] if names else platform.machine()
        threads = (
            "1 thread, CPU time"
            if torch.get_num_threads() == 1
            else f"{torch.get_num_threads()} threads"
        )
        hardware = f"{name} ({torch.backends.cpu.get_cpu_capability()}), {threads}"
    libraries = [name for name in ("torch", "triton", "numpy") if find_spec(name)]
    return "; ".join([hardware, *(f"{name} {version(name)}" for name in libraries)])


def markdown_table(rows: list[dict[str, str]]) -> str:
    lines = [list(rows[0]), ["-"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _synchronize() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def _peak_resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
