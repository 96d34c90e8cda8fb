"""The shape of a job: from torchrun or SLURM if one of them started it, or from the config."""

import os

import torch
from lightning.fabric.utilities.imports import _IS_INTERACTIVE
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from lightning_clip.config.run import TrainerConfig
from lightning_clip.devices import hardware
from lightning_clip.errors import UserError

Devices = int | list[int]
"""A count, or GPU indices."""


def find_launcher() -> ClusterEnvironment | None:
    """torchrun or SLURM, if one of them started the ranks."""
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    if SLURMEnvironment.detect() and int(os.environ["SLURM_NTASKS"]) > 1:
        if "SLURM_NTASKS_PER_NODE" not in os.environ:
            raise UserError("Ask SLURM for --ntasks-per-node, one task for each GPU, not --ntasks.")
        return SLURMEnvironment(auto_requeue=False)
    return None


def job_shape(config: TrainerConfig) -> tuple[Devices, int]:
    """Devices per node, and nodes."""
    if (launcher := find_launcher()) is not None:
        return _launched_shape(config, launcher)
    nodes = config.num_nodes or 1
    if config.devices != "auto":
        return config.devices, nodes
    if hardware.device_type(config) != "cuda" or _IS_INTERACTIVE:
        return 1, nodes  # a notebook cannot be started again for each rank
    return torch.cuda.device_count(), nodes


def device_count(devices: Devices) -> int:
    return len(devices) if isinstance(devices, list) else devices


def _launched_shape(config: TrainerConfig, launcher: ClusterEnvironment) -> tuple[Devices, int]:
    variable = "SLURM_NNODES" if isinstance(launcher, SLURMEnvironment) else "GROUP_WORLD_SIZE"
    nodes = config.num_nodes or int(os.environ.get(variable, 1))
    devices = launcher.world_size() // nodes if config.devices == "auto" else config.devices
    if device_count(devices) * nodes != launcher.world_size():
        raise UserError(
            f"The launcher started {launcher.world_size()} ranks, but trainer.devices and "
            f"trainer.num_nodes ask for {device_count(devices)} x {nodes}. Leave both out."
        )
    return devices, nodes
