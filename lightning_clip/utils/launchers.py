"""This process's place among those that torchrun or srun started.

Lightning's `SLURMEnvironment` would not do: it takes a plain process under sbatch for a task of
srun, refuses --ntasks, gives all steps of a job one port, and writes to the environment. And the
command line needs its rank before it imports torch.
"""

import os
from dataclasses import dataclass
from math import ceil
from os import environ

SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # from here on: the batch script, and salloc's shell


@dataclass(frozen=True)
class Place:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    nodes: int = 1

    @property
    def per_node(self) -> int:
        return ceil(self.size / self.nodes)


def launched_place() -> Place | None:
    """None for a plain process."""
    if "TORCHELASTIC_RUN_ID" in environ:
        nodes = _number("GROUP_WORLD_SIZE")
        return Place(_number("RANK", 0), _number("WORLD_SIZE"), _number("LOCAL_RANK", 0), nodes)
    if (tasks := _srun_tasks()) > 1:
        nodes = _number("SLURM_STEP_NUM_NODES", _number("SLURM_NNODES"))
        return Place(int(environ["SLURM_PROCID"]), tasks, _number("SLURM_LOCALID", 0), nodes)
    return None


def meeting_point() -> tuple[str, int]:
    """The host and port of rank 0."""
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    nodes = environ.get("SLURM_STEP_NODELIST") or environ.get("SLURM_NODELIST", "127.0.0.1")
    step = 100 * _number("SLURM_JOB_ID", 0) + _number("SLURM_STEP_ID", 0)
    host = environ.get("MASTER_ADDR") or SLURMEnvironment.resolve_root_node_address(nodes)
    return host, _number("MASTER_PORT", 15000 + step % 14983)  # a prime, so that all digits count


def own_cores(devices: int = 1) -> int:
    """A rank's share of the cores that its affinity and its container allow.

    `devices` is the number of ranks on this node, unless a launcher has started them.
    """
    from joblib import cpu_count

    place = launched_place()
    on_node = _number("SLURM_CPUS_ON_NODE", os.cpu_count() or 1)
    allowed = min(cpu_count(), on_node)
    if place is None or "TORCHELASTIC_RUN_ID" in environ:
        return max(allowed // (place.per_node if place else devices), 1)
    # srun may or may not have bound the task to its share already.
    return min(allowed, _number("SLURM_CPUS_PER_TASK", max(on_node // place.per_node, 1)))


def _srun_tasks() -> int:
    """sbatch and salloc set SLURM_NTASKS too, but only a step of srun starts that many."""
    # `srun --pty` gives a shell to one task alone. Jobs started from it inherit the variable.
    is_shell = "SLURM_PTY_PORT" in environ and (
        os.isatty(0) or environ.get("SLURM_JOB_NAME") == "bash"
    )
    if is_shell or _number("SLURM_STEP_ID", 0) >= SLURM_SPECIAL_STEPS:
        return 1
    in_step = _number("SLURM_NTASKS") if "SLURM_STEP_ID" in environ else 1
    return _number("SLURM_STEP_NUM_TASKS", in_step)


def _number(variable: str, default: int = 1) -> int:
    return int(environ.get(variable) or default)
