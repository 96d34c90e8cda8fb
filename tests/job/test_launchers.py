"""Ranks, GPUs and cores, on clusters that are described by their environment variables."""

import os
from types import SimpleNamespace

import pytest
import torch

from lightning_clip import UserError
from lightning_clip.config.run import Config
from lightning_clip.data.batches import image_loader
from lightning_clip.embedding import hardware
from lightning_clip.embedding.ranks import Ranks
from lightning_clip.utils.guest import as_guest
from lightning_clip.utils.launchers import own_cores

SALLOC = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 16, "SLURM_NNODES": 2, "SLURM_CPUS_ON_NODE": 96}
SBATCH = SALLOC | {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NODEID": 0}
SRUN = SALLOC | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 16, "SLURM_STEP_NUM_NODES": 2}
SRUN |= {"SLURM_PROCID": 11, "SLURM_LOCALID": 3, "SLURM_NODEID": 1}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": 16, "GROUP_WORLD_SIZE": 2}
TORCHRUN |= {"RANK": 11, "LOCAL_RANK": 3}
PLAIN = {
    "no launcher": {},
    "sbatch --ntasks": SBATCH,
    "sbatch --ntasks-per-node": SBATCH | {"SLURM_NTASKS_PER_NODE": 8},
    "salloc": SALLOC,
    "salloc with a shell on the node": SBATCH | {"SLURM_STEP_ID": 4294967290},
    "srun --pty bash": SRUN | SBATCH | {"SLURM_PTY_PORT": 1234, "SLURM_JOB_NAME": "bash"},
    "srun --ntasks 1 within sbatch": SRUN | SBATCH | {"SLURM_STEP_NUM_TASKS": 1},
    "another program's variables": {"RANK": 2, "LOCAL_RANK": 2, "NODE_RANK": 1, "WORLD_SIZE": 4},
}


@pytest.fixture
def machine(monkeypatch):
    def machine(variables, gpus=0, bound_to=96):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(hardware, "_usable_gpu", lambda: "cuda" if gpus else None)
        monkeypatch.setattr(hardware, "_has_native_bf16", lambda _: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(os, "cpu_count", lambda: 96)
        monkeypatch.setattr("joblib.cpu_count", lambda: bound_to)

    return machine


def shape(**trainer):
    ranks = Ranks(Config(trainer=trainer))
    return ranks.place.rank, ranks.place.size, [device.index for device in ranks.devices]


@pytest.mark.parametrize("variables", PLAIN.values(), ids=PLAIN)
def test_without_srun_or_torchrun_there_is_one_plain_process(machine, cli, variables):
    machine(variables, gpus=4)
    assert shape() == (0, 1, [0, 1, 2, 3])
    assert own_cores() == 96
    assert cli("predict").error.startswith("error: ")


def test_a_whole_run_under_sbatch_without_srun(machine, predict, encoded):
    machine(PLAIN["sbatch --ntasks"])
    assert (len(predict()), sum(encoded)) == (16, 48)


@pytest.mark.parametrize("variables", [SRUN, TORCHRUN, SBATCH | TORCHRUN])
@pytest.mark.parametrize(("gpus", "own"), [(8, 3), (1, 0)], ids=["all GPUs", "--gpus-per-task 1"])
def test_a_launched_rank_takes_its_own_gpu(machine, cli, variables, gpus, own):
    machine(variables, gpus)
    assert shape() == shape(devices=8, num_nodes=2) == (11, 16, [own])
    with as_guest():
        assert shape() == (11, 16, [own])
    assert cli("predict").error.startswith("error on rank 11: ")
    with pytest.raises(UserError, match="started 16 ranks on 2"):
        shape(devices=4)


def test_a_library_call_uses_one_gpu_unless_asked(machine):
    machine({}, gpus=4)
    with as_guest():
        asked = [shape(), shape(devices=2), shape(devices=[3, 1]), shape(devices="auto")]
    assert [devices for *_, devices in asked] == [[0], [0, 1], [3, 1], [0, 1, 2, 3]]


def test_nodes_that_were_started_by_hand_each_use_all_their_gpus(machine):
    machine({"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1, "NODE_RANK": 1}, gpus=2)
    assert shape(num_nodes=3) == (1, 3, [0, 1])


@pytest.mark.parametrize(
    ("trainer", "message"),
    [
        ({"devices": 3}, r"sees are \[0, 1\]"),
        ({"devices": [0, 0]}, "each once"),
        ({"devices": [0], "accelerator": "cpu"}, "Give a count"),
        ({"num_nodes": 2}, "no launcher started the other nodes"),
    ],
)
def test_a_shape_that_is_not_there_is_refused(machine, trainer, message):
    machine(SBATCH, gpus=2)
    with pytest.raises(UserError, match=message):
        shape(**trainer)


@pytest.mark.parametrize(
    ("variables", "bound_to", "cores"),
    [
        (SRUN | {"SLURM_CPUS_PER_TASK": 12}, 12, 12),
        (SRUN | {"SLURM_CPUS_PER_TASK": 12}, 96, 12),
        (SRUN, 12, 12),
        (SRUN, 96, 12),
        (TORCHRUN, 96, 12),
        (TORCHRUN, 32, 4),  # as in a container with a quota
        (SBATCH | {"SLURM_CPUS_ON_NODE": 6}, 96, 6),
        ({}, 4, 4),
    ],
)
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_rank_decodes_on_all_of_its_own_cores(machine, variables, bound_to, cores):
    machine(variables, gpus=8, bound_to=bound_to)
    on_gpu = SimpleNamespace(root_device=torch.device("cuda"))
    trainer = SimpleNamespace(strategy=on_gpu, global_rank=0, world_size=1, num_devices=1)
    assert image_loader(range(10_000), str, trainer).num_workers == cores - 1  # one feeds the GPU
