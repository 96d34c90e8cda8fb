import json
import os
import shutil
from pathlib import Path

import numpy as np
import open_clip
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image
from sklearn.metrics import accuracy_score

import lightning_clip
from lightning_clip.embedding import hardware
from lightning_clip.methods.registry import CATALOG
from lightning_clip.models.backbone import load_backbone

WITHOUT_CAPTIONS = [name for name in CATALOG if not name.startswith("blip")]


def test_zero_shot_equals_open_clip_used_directly(predict, tiny_clip):
    predictions = predict()
    model, _, transform = open_clip.create_model_and_transforms(tiny_clip)
    pixels = torch.stack([transform(Image.open(f"pets/{key}")) for key in predictions.index])
    tokens = open_clip.get_tokenizer(tiny_clip)(["a photo of a cat.", "a photo of a dog."])
    with torch.no_grad():
        images, texts, _ = model.eval()(pixels, tokens)
    scores = predictions[["zero_shot:cat", "zero_shot:dog"]]
    np.testing.assert_allclose(scores, images @ texts.T, atol=3e-4)


def test_metrics_equal_a_recount(predict, pets):
    predictions = predict("--methods", "[zero_shot, dat, balanced]")
    metrics = json.loads(Path("out/metrics.json").read_text())
    assert sorted(predictions.index) == sorted(pets.file[pets.split == "test"])
    assert (metrics["samples"]["read"], metrics["samples"]["skipped"]) == (16, 0)
    assert metrics["methods"]["balanced"]["worst_group"] == 1
    for name, found in metrics["methods"].items():
        groups = predictions.groupby(["label", "attribute"])
        recount = {"/".join(g): accuracy_score(rows.label, rows[name]) for g, rows in groups}
        assert {g: entry["accuracy"] for g, entry in found["groups"].items()} == recount
        assert found["worst_group"] == min(recount.values())


def test_each_image_is_encoded_once_and_only_if_needed(predict, pets, encoded, draw):
    predict("--methods", "zero_shot")
    assert sum(encoded) == 16
    predict()
    assert sum(encoded) == 48
    pets.assign(label=pets.label[::-1].tolist()).to_csv("pets/metadata.csv", index=False)
    predict("--methods", "[dat]", "--task.class_prompts", "a {class}")
    shutil.copytree("pets", "moved")
    predict("--data.root", "moved")
    assert sum(encoded) == 48
    draw(1000).save("pets/test.0.png")
    predict()
    assert sum(encoded) == 49


def test_an_image_swapped_for_one_of_equal_size_and_time_is_noticed(predict, draw):
    path = Path("pets/test.0.png")
    draw(1).save(path, "BMP")
    before, status = predict(), path.stat()
    draw(2, label=1).save(path, "BMP")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert before.at[path.name, "zero_shot:cat"] != predict().at[path.name, "zero_shot:cat"]


def test_other_weights_or_precision_do_not_share_embeddings(predict, encoded, save_clip):
    exact = predict("--methods", "zero_shot")
    reduced = predict("--methods", "zero_shot", "--trainer.precision", "bf16-true")
    predict("--methods", "zero_shot", "--model.name", save_clip(seed=1))
    assert sum(encoded) == 3 * 16
    assert 0 < (exact["zero_shot:cat"] - reduced["zero_shot:cat"]).abs().max() < 0.02


@pytest.mark.parametrize(("batch_size", "workers"), [(1, 0), (3, 2), (64, 0)])
def test_batches_and_workers_change_nothing(predict, batch_size, workers):
    expected = predict()
    options = ("--data.batch_size", batch_size, "--data.num_workers", workers)
    pd.testing.assert_frame_equal(predict("--cache_dir", "fresh", *options), expected, atol=1e-3)


def test_shuffled_test_labels_change_no_prediction(predict, pets):
    options = ("--methods", f"[{', '.join(WITHOUT_CAPTIONS)}]")
    before = predict(*options)
    is_test = pets.split == "test"
    pets.loc[is_test, "label"] = np.random.default_rng(0).permutation(list(pets.label[is_test]))
    pets.to_csv("pets/metadata.csv", index=False)
    after = predict(*options)
    assert not after.label.equals(before.label)
    pd.testing.assert_frame_equal(after.drop(columns="label"), before.drop(columns="label"))


def test_a_copy_of_a_test_image_is_reported_and_kept_out_of_the_pool(cli, predict, pets):
    shutil.copy("pets/test.0.png", "pets/train.0.png")
    assert "'train.0.png'" in cli("predict", "--config", "pets.yaml").err
    with_copy = predict()
    pets[pets.file != "train.0.png"].to_csv("pets/metadata.csv", index=False)
    pd.testing.assert_frame_equal(with_copy, predict())


@pytest.mark.parametrize("root", ["pets", "shards"])
def test_resized_copies_that_a_given_split_parts_are_named_and_counted(root, cli, pets):
    for source, copy in (("test.0", "train.0"), ("val.1", "train.1"), ("train.2", "train.6")):
        picture = Image.open(f"pets/{source}.png").resize((6, 5)).resize((96, 80), Image.BICUBIC)
        picture.save(f"pets/{source}.png")
        picture.resize((60, 50)).save(f"pets/{copy}.png")
    assert cli("pack", "--data.root", "pets", "--output", "shards").error is None
    results = lightning_clip.predict("pets.yaml", data={"root": root})
    assert results.metrics["left_out"] == {"copied from test": 1}
    assert results.metrics["copies"] == {"pictures": 3, "images": 6, "parted": 2}
    units = results.run.data.table.set_index("key")["unit"]
    assert "train.0.png" not in units and units.nunique() == 45
    assert (
        units["val.1.png"] == units["train.1.png"] and units["train.2.png"] == units["train.6.png"]
    )
    assert "Left out of the run: 1 copied from test" in Path("out/report.html").read_text("utf-8")
    assert pd.read_csv("out/left_out.csv")["key"].tolist() == ["train.0.png"]
    named = pd.read_csv("out/copies.csv").groupby("picture")["key"].agg(sorted)
    assert sorted(named) == [
        ["test.0.png", "train.0.png"],
        ["train.1.png", "val.1.png"],
        ["train.2.png", "train.6.png"],
    ]


def test_every_file_that_is_left_out_is_counted(predict):
    Path("pets/phone.DNG").write_bytes(b"a photo")
    Path("pets/train.0.png").write_bytes(b"cut")
    predict("--data.skip_unreadable", "true")
    metrics = json.loads(Path("out/metrics.json").read_bytes())
    assert metrics["samples"]["left_out"] == 2 and [*metrics["left_out"].values()] == [1, 1]
    assert set(pd.read_csv("out/left_out.csv")["key"]) == {"phone.DNG", "train.0.png"}
    assert "1 unreadable" in Path("out/report.html").read_text("utf-8")


def test_no_method_fits_on_the_scored_labels(cli, pets):
    error = cli("predict", "--config", "pets.yaml", "--data.evaluate", "val").error
    assert "settings.balanced.pool" in error


def test_the_saved_config_repeats_the_run_from_any_folder(cli, predict, tmp_path, monkeypatch):
    first = predict("--methods", "[dat]", "--settings.dat.k", 3, "--data.max_per_group", 3)
    monkeypatch.chdir("pets")
    again = cli("predict", "--config", "../out/config.yaml", "--output_dir", tmp_path / "again")
    assert again.error is None
    second = pd.read_parquet("../again/predictions.parquet").set_index("key").sort_index()
    pd.testing.assert_frame_equal(first, second)


def test_a_second_run_leaves_no_stale_rows_and_keeps_other_classifiers(predict):
    predict()
    assert len(predict("--data.max_per_group", 1, "--methods", "zero_shot")) == 4
    assert Path("out/classifiers/balanced/classifier.json").exists()


def test_packed_shards_give_the_folders_result(cli, predict, encoded):
    expected = predict()
    assert cli("pack", "--data.root", "pets", "--output", "shards").error is None
    pd.testing.assert_frame_equal(predict("--data.root", "shards"), expected)
    assert sum(encoded) == 48  # the same hashes: no image was saved anew
    assert "not empty" in cli("pack", "--data.root", "pets", "--output", "shards").error


def test_bf16_is_the_default_only_where_it_is_native_and_measured(predict, monkeypatch):
    def measured(*arguments):
        backbone = load_backbone(*arguments)
        backbone.tolerates = ("bf16-true",)
        return backbone

    def chosen(*words):
        predict("--methods", "zero_shot", "--trainer.precision", "auto", *words)
        return yaml.safe_load(Path("out/config.yaml").read_bytes())["trainer"]["precision"]

    monkeypatch.setattr(hardware, "_has_native_bf16", lambda _: True)
    assert chosen() == "32-true"  # nobody has measured this tiny ViT
    monkeypatch.setattr("lightning_clip.pipeline.load_backbone", measured)
    assert chosen() == "bf16-true"
    monkeypatch.setattr(hardware, "_has_native_bf16", lambda _: False)
    assert chosen() == "32-true"
