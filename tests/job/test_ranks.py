"""Real processes over gloo."""

import json
import re
import socket
from importlib import import_module
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch

import lightning_clip
from lightning_clip.data.batches import share

PREDICT = ("predict", "--config", "pets.yaml", "--cache_dir", "shared", "--output_dir", "many")


def finish(process):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0, output
    return output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def srun(start, *words):
    """Two tasks, as `srun --ntasks 2` starts them."""
    step = {"SLURM_NTASKS": "2", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    step |= {"SLURM_STEP_NODELIST": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [start(*words, SLURM_PROCID=rank, SLURM_LOCALID=rank, **step) for rank in "01"]


def written():
    """The number of embeddings in each file of the cache, oldest first."""
    files = sorted(Path("shared/embeddings").rglob("*.parquet"))
    return [pq.read_metadata(file).num_rows for file in files]


def assert_same(expected):
    found = pd.read_parquet("many/predictions.parquet").set_index("key").sort_index()
    pd.testing.assert_frame_equal(found, expected, atol=1e-3)


@pytest.mark.parametrize("count", [0, 1, 2, 9, 100])
@pytest.mark.parametrize("parts", [1, 2, 3, 16])
def test_shares_hold_each_item_once_and_are_even(count, parts):
    shares = [share(range(count), part, parts) for part in range(parts)]
    assert [item for part in shares for item in part] == list(range(count))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


TWO_CALLS = """
import os, sys, torch, lightning_clip

print("script")
options = {"model": {"name": sys.argv[1]}, "cache_dir": "shared", "trainer": {"devices": 2}}
for split in ("test", "val"):
    torch.save(lightning_clip.embed(f"pets/{split}.*", **options)[1], f"{split}.pt")
try:
    os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    print("no children")
"""


def test_a_script_that_asks_twice_for_two_devices_runs_once(pets, tiny_clip, start):
    Path("script.py").write_text(TWO_CALLS)
    assert finish(start("script.py", tiny_clip)) == "script\nno children\n"
    assert written() == [8, 8, 4, 4]
    for split in ("test", "val"):
        _, expected = lightning_clip.embed(f"pets/{split}.*", model={"name": tiny_clip})
        torch.testing.assert_close(torch.load(f"{split}.pt"), expected)


def test_two_torchrun_nodes_resume_one_ranks_work(cli, predict, start):
    assert cli(*PREDICT, "--methods", "zero_shot").error is None
    launch = ("-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1")
    meeting = ("--master-addr=127.0.0.1", f"--master-port={free_port()}")
    job = ("-m", "lightning_clip", *PREDICT)
    nodes = [start(*launch, *meeting, f"--node-rank={node}", *job) for node in range(2)]
    assert ["Results:" in finish(node) for node in nodes] == [True, False]
    assert written() == [16, 16, 16]
    assert_same(predict())


TWO_RUNS = """
import lightning_clip

options = {"cache_dir": "shared", "output_dir": "many"}
lightning_clip.predict("pets.yaml", methods=["zero_shot"], **options)
print("Results:", bool(lightning_clip.predict("pets.yaml", wandb={"mode": "offline"}, **options)))
"""


def test_slurm_tasks_run_twice_and_finish_when_one_has_nothing_to_do(cli, predict, start, draw):
    assert cli(*PREDICT).error is None
    draw(1000).save("pets/test.0.png")
    draw(1001).save("pets/train.0.png")
    tasks = srun(start, "-c", TWO_RUNS)
    assert ["Results: True" in finish(task) for task in tasks] == [True, False]
    assert written() == [48, 1, 1]
    assert len(list(Path("many/wandb").glob("offline-run-*"))) == 1
    assert_same(predict())


FAILING_RANK = """
import os
from lightning_clip import ClipEncoder, UserError

class Failing(ClipEncoder):
    def forward(self, pixels):
        if os.environ["LOCAL_RANK"] == "1":
            exec(os.environ["FAULT"])
        return super().forward(pixels)
"""


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise UserError('planted fault')", "error: planted fault$"),
        ("os._exit(9)", "error: A rank was stopped.* finished work is kept.$"),
    ],
    ids=["raised", "dead"],
)
def test_a_fault_on_one_rank_ends_the_job_with_one_line(cli, pets, monkeypatch, fault, message):
    monkeypatch.setenv("FAULT", fault)
    Path("failing.py").write_text(FAILING_RANK)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(
        "lightning_clip.embedding.images.ClipEncoder", import_module("failing").Failing
    )
    assert re.match(message, cli(*PREDICT, "--trainer.devices", 2).error)
    assert not Path("many/metrics.json").exists()


LIKE_WINDOWS = """
import multiprocessing, sys

sys.modules["triton"] = None
if __name__ == "__main__":
    from lightning_clip.cli import main as cli

    multiprocessing.set_start_method("spawn")
    cli.main()
"""


def test_spawned_workers_backslashes_a_cp1252_console_and_no_triton(pets, start):
    Path("windows.py").write_text(LIKE_WINDOWS)
    pets.assign(file=".\\" + pets.file, label=pets.label.replace("cat", "猫")).to_csv(
        "pets/metadata.csv", index=False
    )
    options = ("--task.classes", "[猫, dog]", "--task.subclasses", "{}")
    options += ("--data.num_workers", 1, "--methods", "[dat]")
    finish(start("windows.py", *PREDICT, *options, PYTHONIOENCODING="cp1252"))
    groups = json.loads(Path("many/metrics.json").read_bytes())["methods"]["dat"]["groups"]
    assert groups["猫/indoors"]["count"] == 4


def test_lightning_keeps_none_of_the_outputs_that_go_to_the_cache(predict, monkeypatch):
    kept = []
    monkeypatch.setattr(
        "lightning_clip.embedding.passes.CacheWriter.on_predict_epoch_end",
        lambda _, trainer, __: kept.append(trainer.predict_loop.predictions),
    )
    assert len(predict()) == 16
    assert kept == [[]]
