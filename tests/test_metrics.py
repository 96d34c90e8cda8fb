import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import accuracy_score

from lightning_clip.metrics import GroupAccuracy
from lightning_clip.metrics.accuracy import accuracy_by_group

TWO_RANKS = """
import json, os, sys, torch, torch.distributed as dist
from lightning_clip import GroupAccuracy

rank = int(os.fork() == 0)  # forking saves importing everything twice
dist.init_process_group("gloo", sys.argv[1], rank=rank, world_size=2)
found = []
for share in ([0, 1, 2, 3], [4]), ([0, 1, 2, 3, 4], []):
    metric = GroupAccuracy(2, 2, [[6, 1], [1, 2]])
    for row in share[rank]:
        metric.update(*torch.tensor([[0, 0, 1, 0, 1], [0, 0, 0, 1, 1], [0, 1, 1, 0, 1]])[:, [row]])
    found.append({name: round(float(value), 4) for name, value in metric.compute().items()})
    found.append(metric.by_group()[1].tolist())
dist.destroy_process_group()
os.write(1, json.dumps(found).encode() + b"\\n")
if not rank:
    os.wait()
"""


@pytest.mark.parametrize("shares", [False, True])
def test_accuracy_by_group_matches_pandas(shares):
    rng = np.random.default_rng(0)
    groups, credit = rng.choice([1, 4, 5, 9], 50), rng.random(50)
    correct = credit if shares else credit > 0.5
    found, want = accuracy_by_group(correct, groups), pd.Series(correct).groupby(groups)
    assert found.groups.tolist() == [1, 4, 5, 9]
    assert found.counts.tolist() == want.size().tolist()
    assert found.accuracy.tolist() == pytest.approx(want.mean().tolist())


@pytest.mark.parametrize("seed", range(8))
def test_any_batching_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    classes, attributes, size = rng.integers(2, 6), rng.integers(1, 4), rng.integers(20, 200)
    scores, y = rng.normal(size=(size, classes)), rng.integers(-1, classes, size)
    a, said = rng.integers(attributes, size=size), scores.argmax(1)
    train = rng.integers(1, 9, (classes, attributes))
    metric = GroupAccuracy(classes, attributes, train).to(torch.bfloat16)
    for rows in np.array_split(np.arange(size), seed + 1):
        metric(*(torch.from_numpy(x[rows]) for x in (scores if seed % 2 else said, y, a)))

    cells = {(i, j): (y == i) & (a == j) for i in range(classes) for j in range(attributes)}
    groups = {k: accuracy_score(y[rows], said[rows]) for k, rows in cells.items() if rows.any()}
    want = {
        "worst_group": min(groups.values()),
        "mean": accuracy_score(y[y >= 0], said[y >= 0]),
        "mean_of_groups": np.mean(list(groups.values())),
        "train_weighted_mean": np.average(
            list(groups.values()), weights=[train[k] for k in groups]
        ),
    }
    assert {name: float(value) for name, value in metric.compute().items()} == pytest.approx(want)
    table = metric.by_group()[0]
    assert [float(table[k]) for k in groups] == pytest.approx(list(groups.values()))
    assert (~table.isnan()).sum() == len(groups)


@pytest.mark.parametrize(
    ("options", "attributes", "worst"),
    [
        ({}, None, 1 / 2),
        ({"num_attributes": 2}, [0, 0, 1, 0, 1], 0),
        ({"num_attributes": 2}, [0, 0, 1, -1, 1], 1 / 2),
        ({"num_attributes": 2, "worst_over": "attributes"}, [0, 0, 0, 0, 1], 1 / 2),
    ],
)
def test_what_the_worst_is_taken_over(options, attributes, worst):
    batch = [torch.tensor([0, 1, 0, 0, 1]), torch.tensor([0, 0, 0, 1, 1])]
    found = GroupAccuracy(2, **options)(*batch, attributes and torch.tensor(attributes))
    assert found["worst_group"] == pytest.approx(worst)
    assert found["mean"] == pytest.approx(3 / 5)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (([0], [2], [0]), "labels must lie between -1 and 1, got 2"),
        (([0], [0], [2]), "attributes must lie"),
        (([0.7], [0], [0]), "predictions must be 1 integers"),
        (([0, 1], [0], [0]), "predictions must be 1 integers"),
    ],
)
def test_bad_batches_are_refused(batch, message):
    with pytest.raises(ValueError, match=message):
        GroupAccuracy(2, 2).update(*map(torch.tensor, batch))


def test_it_goes_on_after_a_reset_in_inference_mode_and_takes_an_empty_batch():
    metric, none = GroupAccuracy(2), torch.empty(0, dtype=torch.int64)
    with torch.inference_mode():
        metric.reset()
    metric.update(torch.empty(0, 2), none)
    metric.update(torch.tensor([0, 0]), torch.tensor([0, 1]))
    assert metric.compute()["mean"] == 0.5


def test_it_logs_from_a_trainer():
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.accuracy = GroupAccuracy(2, 2)

        def validation_step(self, batch):
            self.accuracy.update(*batch.T)

        def on_validation_epoch_end(self):
            self.log_dict(self.accuracy.compute())
            self.accuracy.reset()

    rows = torch.tensor([[0, 0, 0], [1, 0, 1], [0, 0, 1], [1, 1, 1]])
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    (found,) = trainer.validate(Module(), torch.utils.data.DataLoader(rows, 3), verbose=False)
    assert found == pytest.approx({"worst_group": 0.5, "mean": 0.75, "mean_of_groups": 5 / 6})


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_uneven_and_idle_ranks_agree(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-c", TWO_RANKS, (tmp_path / "store").as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
    figures = {"worst_group": 0, "mean": 0.6, "train_weighted_mean": 0.85, "mean_of_groups": 0.625}
    want = [figures, [[1, 2, 0], [1, 1, 0]]] * 2
    assert [json.loads(line) for line in done.stdout.splitlines()] == [want, want]
