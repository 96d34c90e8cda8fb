"""ShardDataModule in a user's own Trainer."""

import json
import shutil
import tarfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from math import ceil
from pathlib import Path
from threading import Thread

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

import lightning_clip
from lightning_clip import ShardDataModule, UserError
from lightning_clip.data.batches import Batches

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def keys_of(loader):
    return [key for batch in loader for key in batch["keys"]]


def files(table, split):
    return table.file[table.split == split].tolist()


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 70), st.integers(1, 9), st.integers(1, 9), st.none() | st.integers(0, 9))
def test_ranks_get_equally_many_batches_and_each_row_once(size, batch_size, ranks, seed):
    samplers = [Batches(size, batch_size, (rank, ranks), seed) for rank in range(ranks)]
    dealt = [list(sampler) for sampler in samplers]
    assert len({*map(len, samplers), *map(len, dealt)}) == 1
    assert len(dealt[0]) <= ceil(size / ranks / batch_size)
    rows = np.concatenate([batch for batches in dealt for batch in batches]).tolist()
    lengths = {len(batch) for batches in dealt for batch in batches}
    assert max(lengths) <= max(batch_size, 2)
    if seed is None:
        assert rows == list(range(size))
        assert (0 in lengths) == (size < ranks)
    else:
        assert (set(rows), len(rows)) == (set(range(size)), max(size, ranks))
        assert min(lengths) >= (2 if batch_size > 3 and size >= 2 * ranks else 1)


def test_batches_hold_the_users_pixels_labels_and_keys(cli, pets):
    cli("pack", "--config", "pets.yaml", "--output", "shards")
    rows = pets.set_index("file")
    for root in (Path("pets"), "shards", "shards/*/*.tar"):
        data = ShardDataModule(root, pil_to_tensor, batch_size=5)
        assert (data.classes, data.attributes) == (["cat", "dog"], ["indoors", "outdoors"])
        assert data.train_counts.tolist() == [[6, 6], [6, 6]]
        assert sorted(keys_of(data.val_dataloader())) == sorted(files(pets, "val"))
        assert sorted(keys_of(data.test_dataloader())) == sorted(files(pets, "test"))
        assert sorted(keys_of(data.predict_dataloader())) == sorted(pets.file)
        for batch in data.train_dataloader():
            own = rows.loc[batch["keys"]]
            assert set(own.split) == {"train"}
            assert [data.classes[y] for y in batch["labels"]] == list(own.label)
            assert [data.attributes[a] for a in batch["attributes"]] == list(own.attribute)
            pixels = [pil_to_tensor(Image.open(f"pets/{key}")) for key in own.index]
            assert torch.equal(batch["images"], torch.stack(pixels))
    chosen = ShardDataModule("pets", pil_to_tensor, evaluate="val")
    assert keys_of(chosen.predict_dataloader()) == files(pets, "val")


def test_class_folders_and_shards_at_a_url(cli, pets, monkeypatch):
    for row in pets.itertuples():
        Path("folders", row.split, row.label).mkdir(parents=True, exist_ok=True)
        shutil.copy(f"pets/{row.file}", Path("folders", row.split, row.label))
    cli("pack", "--data.root", "folders", "--output", "shards")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        roots = ("folders", f"http://127.0.0.1:{server.server_port}/shards")
        try:
            modules = [ShardDataModule(root, pil_to_tensor) for root in roots]
        finally:
            server.shutdown()
    for data in modules:
        (batch,) = data.val_dataloader()
        assert [key[:7] for key in batch["keys"]] == ["val/cat"] * 4 + ["val/dog"] * 4
        assert batch["labels"].tolist() == [0] * 4 + [1] * 4
        assert (data.attributes, batch["attributes"].unique().tolist()) == ([], [-1])


def test_a_drawn_split_and_the_indices_are_those_of_predict(pets):
    pets.drop(columns="split").to_csv("pets/metadata.csv", index=False)
    options = {"seed": 3, "task": {"classes": ["dog", "cat"]}}
    run = lightning_clip.predict("pets.yaml", **options).run.data
    data = ShardDataModule(preprocess=pil_to_tensor, config="pets.yaml", **options)
    columns = ["key", "label", "attribute", "split"]
    pd.testing.assert_frame_equal(data.table[columns], run.table[columns])
    assert (data.train_counts == run.train_counts).all()
    assert not ShardDataModule("pets", pil_to_tensor).table.split.equals(data.table.split)


def test_without_a_trainer_each_pass_is_shuffled_anew_and_by_seed(pets):
    def epochs(**options):
        loader = ShardDataModule("pets", pil_to_tensor, batch_size=5, **options).train_dataloader()
        return [keys_of(loader) for _ in range(2)]

    first, second = epochs()
    assert first != second
    assert sorted(first) == sorted(second) == sorted(files(pets, "train"))
    assert epochs(num_workers=2) == [first, second] != epochs(seed=1)


def test_any_callable_is_a_preprocess(pets):
    data = ShardDataModule(
        "pets",
        lambda image: {"array": np.array(image), "width": image.width},
        train_preprocess=lambda _: torch.rand(2),
    )
    images = next(iter(data.test_dataloader()))["images"]
    assert (images["array"].shape, images["width"].tolist()) == ((16, 40, 48, 3), [48] * 16)
    drawn = [torch.manual_seed(0) and next(iter(data.train_dataloader()))["images"] for _ in "ab"]
    assert torch.equal(*drawn)
    with pytest.raises(UserError, match="preprocess must"):
        ShardDataModule("pets")
    with pytest.raises(UserError, match=r"Did you mean 'data\.batch_size'"):
        ShardDataModule("pets", pil_to_tensor, batchsize=4)


def test_unreadable_images_are_named_before_any_batch(pets, caplog):
    Path("pets/train.1.png").write_bytes(Path("pets/train.1.png").read_bytes()[:200])
    Path("pets/val.2.png").unlink()
    with pytest.raises(UserError, match=r"train\.1\.png.*val\.2\.png.*skip_unreadable"):
        ShardDataModule("pets", pil_to_tensor)
    data = ShardDataModule("pets", pil_to_tensor, skip_unreadable=True, batch_size=1)
    assert data.left_out == {"unreadable": ["train.1.png", "val.2.png"]}
    assert "val.2.png" in caplog.text
    assert len(data.train_dataloader()) == len(keys_of(data.train_dataloader())) == 23


def test_images_without_labels(pets):
    pets.assign(label=pets.label.mask(pets.index < 3)).to_csv("pets/metadata.csv", index=False)
    train = ShardDataModule("pets", pil_to_tensor, batch_size=24).train_dataloader()
    assert (next(iter(train))["labels"] == -1).sum() == 3
    with pytest.raises(UserError, match="'kind'"):  # a mistake is not taken for a lack of labels
        ShardDataModule("pets", pil_to_tensor, label_column="kind")

    Path("pets/metadata.csv").unlink()
    data = ShardDataModule("pets", pil_to_tensor, batch_size=48)
    (batch,) = data.predict_dataloader()
    assert (batch["keys"], batch["labels"].unique().tolist()) == (sorted(pets.file), [-1])
    assert data.classes == []
    with pytest.raises(UserError, match="no train images, only 'test'"):
        data.train_dataloader()
    with tarfile.open("bare.tar", "w") as shard:
        shard.add("pets/val.0.png", "one.png")
    assert keys_of(ShardDataModule("bare.tar", pil_to_tensor).predict_dataloader()) == ["one"]


class Recorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.seen.append(batch["keys"])
        return self.weight**2

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        self.steps = self.trainer.estimated_stepping_batches  # this starts the loader early
        return torch.optim.SGD(self.parameters())


def test_training_needs_neither_val_nor_test_images(pets, caplog):
    pets.assign(split="train").to_csv("pets/metadata.csv", index=False)
    model, data = Recorder(), ShardDataModule("pets", pil_to_tensor)
    Trainer(max_epochs=1, devices=1, **QUIET).fit(model, data)
    assert model.steps == len(model.seen) == 3
    assert "no val images" in caplog.text


@pytest.mark.parametrize("workers", [0, 1])
def test_a_resumed_run_goes_on_with_the_next_batch(pets, workers):
    data = ShardDataModule("pets", pil_to_tensor, batch_size=8, num_workers=workers)

    def fit(checkpoint=None, **options):
        model = Recorder()
        trainer = Trainer(max_epochs=3, devices=1, num_sanity_val_steps=0, **QUIET, **options)
        trainer.fit(model, data, ckpt_path=checkpoint)
        return model.seen

    kinds = {
        "step": {"every_n_train_steps": 1},
        "epoch": {"save_on_train_epoch_end": True},
        "val": {"save_on_train_epoch_end": False},
    }
    savers = [
        type(kind, (ModelCheckpoint,), {})(kind, "{step}", save_top_k=-1, **options)
        for kind, options in kinds.items()
    ]
    whole = fit(callbacks=savers)
    assert len({str(whole[at : at + 3]) for at in (0, 3, 6)}) == 3
    for kind, step in [("step", 3), ("step", 4), ("epoch", 3), ("val", 6)]:
        resumed = fit(f"{kind}/step={step}.ckpt", enable_checkpointing=False)
        assert resumed == whole[step:], (kind, step)


RANKS = """
import json, sys, torch
from pathlib import Path
from lightning import LightningModule, Trainer
from torchmetrics import SumMetric
from torchvision.transforms.functional import pil_to_tensor
from lightning_clip import GroupAccuracy, ShardDataModule

class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 2))
        self.accuracy, self.count = GroupAccuracy(2, 2), SumMetric()

    def note(self, batch):
        stage = self.trainer.state.stage.value
        with open(f"seen.{self.global_rank}", "a") as file:
            print(json.dumps([stage, self.current_epoch, batch["keys"]]), file=file)
        return self.head(batch["images"].float().mean((2, 3)))

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.note(batch), batch["labels"])

    def validation_step(self, batch):
        self.note(batch)
        self.accuracy.update(batch["labels"] * 0, batch["labels"], batch["attributes"])
        size = len(batch["keys"])
        self.count.update(size)
        self.log("count", self.count, batch_size=size)
        self.log("size", float(size), on_step=True, on_epoch=True, sync_dist=True, batch_size=size)

    test_step, predict_step = validation_step, note

    def on_validation_epoch_end(self):
        self.log_dict(self.accuracy.compute())
        self.accuracy.reset()

    on_test_epoch_end = on_validation_epoch_end

    def configure_optimizers(self):
        Path(f"steps.{self.global_rank}").write_text(str(self.trainer.estimated_stepping_batches))
        return torch.optim.SGD(self.parameters())

if __name__ == "__main__":
    strategy, workers = sys.argv[1], int(sys.argv[2])
    data = ShardDataModule(
        "pets", pil_to_tensor, batch_size=4, num_workers=workers, skip_unreadable=True
    )
    model, trainer = Model(), Trainer(
        accelerator="cpu", strategy=strategy, devices=2, max_epochs=2
    )
    trainer.fit(model, data)
    if strategy == "auto":
        (result,) = trainer.test(model, data)
        trainer.predict(model, data.predict_dataloader())  # made outside the Trainer
    else:
        result = sum(len(batch["keys"]) for batch in data.test_dataloader())
    if trainer.is_global_zero:
        Path("result").write_text(json.dumps(result))
"""


@pytest.mark.parametrize(("strategy", "workers"), [("auto", 2), ("ddp_spawn", 0)])
def test_two_real_ranks(pets, start, strategy, workers):
    """17 readable train images, one val image, and 9 test images of which two are one file."""
    table = pd.concat([pets[:18], pets[24:25], pets[32:41]])
    table.to_csv("pets/metadata.csv", index=False)
    Path("pets/train.5.png").write_text("broken")
    shutil.copy("pets/test.0.png", "pets/test.8.png")
    table = table[table.file != "train.5.png"]
    Path("ranks.py").write_text(RANKS)
    script = start("ranks.py", strategy, workers)
    output, _ = script.communicate(timeout=300)
    assert script.returncode == 0, output

    notes = [list(map(json.loads, Path(f"seen.{rank}").read_text().splitlines())) for rank in "01"]

    def seen(*when):
        ranks = [[keys for *at, keys in rank if tuple(at[: len(when)]) == when] for rank in notes]
        assert len(ranks[0]) == len(ranks[1])
        return [[key for keys in rank for key in keys] for rank in ranks]

    for epoch in range(2):
        for stage, split in (("train", "train"), ("validate", "val")):
            first, second = seen(stage, epoch)
            assert sorted(first + second) == sorted(files(table, split))
    assert set(seen("train", 0)[0]) != set(seen("train", 1)[0])
    assert [Path(f"steps.{rank}").read_text() for rank in "01"] == ["6", "6"]
    assert len(list(Path("cache/shards").rglob("*.tar"))) == 1
    result = json.loads(Path("result").read_text())
    if strategy == "ddp_spawn":
        assert result == 9  # once its ranks have gone, a loader is whole again
        return
    assert np.concatenate(seen("test")).tolist() == files(table, "test")
    assert np.concatenate(seen("predict")).tolist() == table.file.tolist()
    assert (result["count"], result["mean"]) == (9, pytest.approx(5 / 9))
