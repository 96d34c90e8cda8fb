"""Another model's predictions, from the table to the results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import lightning_clip

COLUMN = ("--data.prediction_columns", "resnet")


@pytest.fixture
def table(pets):
    """The model calls every cat outdoors a dog, and has no answers for train."""
    answers = pets["label"].mask(pets["attribute"] == "outdoors", "dog")
    pets["resnet"] = answers.mask(pets["split"] == "train", "")
    pets.to_csv("pets/metadata.csv", index=False)
    return pets


def test_a_column_is_scored_as_a_method_and_the_saved_config_repeats_it(table, predict, cli):
    found = predict(*COLUMN)
    given = table.set_index("file")["resnet"]
    assert found["resnet"].equals(given[found.index].rename_axis("key"))
    assert not [name for name in found if name.startswith("resnet:")]
    methods = json.loads(Path("out/metrics.json").read_text())["methods"]
    resnet = methods["resnet"]
    assert (resnet["mean"], resnet["worst_group_name"]) == (0.75, "cat/outdoors")
    assert resnet["confusion"] == [[4, 4], [0, 8]]
    assert resnet["classes"]["cat"] == {"precision": 1, "recall": 0.5, "auroc": None}
    assert resnet["versus"]["balanced"]["mean"] == 0.75 - methods["balanced"]["mean"]
    assert [name for name in methods if methods[name]["is_column"]] == ["resnet"]
    assert not Path("out/classifiers/resnet").exists()

    assert cli("predict", "--config", "out/config.yaml", "--output_dir", "again").error is None
    assert json.loads(Path("again/metrics.json").read_text())["methods"] == methods


def test_a_run_predicts_any_rows(table):
    run = lightning_clip.predict("pets.yaml", data={"prediction_columns": ["resnet"]}).run
    rows = torch.randperm(len(table), generator=torch.Generator().manual_seed(0))
    given = table["resnet"].map({"cat": 0, "dog": 1, "": -1}).to_numpy()
    assert np.array_equal(run.predict("resnet", rows), given[rows])
    nearest = (run.data.embeddings @ run.data.prompts.classes.T).argmax(1)
    assert torch.equal(run.predict("zero_shot", rows), nearest[rows])
    assert run.predict("balanced", rows[:0]).shape == (0,)


def test_a_blank_is_refused_on_a_scored_image_and_kept_on_one_without_a_label(
    table, predict, cli, encoded
):
    table.loc[table["file"] == "test.1.png", "resnet"] = ""
    table.to_csv("pets/metadata.csv", index=False)
    error = cli("predict", "--config", "pets.yaml", *COLUMN).error
    assert "'resnet' is blank for 1 of the 16 labelled test images: 'test.1.png'" in error
    assert not encoded

    table.loc[table["file"] == "test.1.png", "label"] = ""
    table.to_csv("pets/metadata.csv", index=False)
    assert pd.isna(predict(*COLUMN).loc["test.1.png", "resnet"])
    resnet = json.loads(Path("out/metrics.json").read_text())["methods"]["resnet"]
    assert resnet["predicted"] == [4, 11]


def test_images_that_are_left_out_need_no_prediction(table, predict, cli):
    table.loc[table["file"] == "test.1.png", "resnet"] = ""
    table.to_csv("pets/metadata.csv", index=False)
    skipping = (*COLUMN, "--data.skip_unreadable", "true")
    assert "is blank for 1 of" in cli("predict", "--config", "pets.yaml", *skipping).error

    Path("pets/test.1.png").write_text("no picture")
    shutil.copy("pets/test.0.png", "pets/train.0.png")
    found = predict(*skipping)
    assert "test.1.png" not in found.index
    assert found["resnet"].tolist() == table.set_index("file")["resnet"][found.index].tolist()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["dat"], "'dat' could be taken for a method. Rename"),
        (["zero_shot:cat"], "could be taken for a column of predictions.parquet"),
        (["caption"], "could be taken for a column of predictions.parquet"),
        (["Label"], "is the column of the labels"),
        (["[resnet, ResNet]"], "twice"),
        (["resnet", "--methods", "[zero_shot, resnet]"], "scored without being listed here"),
    ],
)
def test_a_name_that_is_taken_is_refused(words, message, table, cli):
    assert message in cli("predict", "--config", "pets.yaml", COLUMN[0], *words).error


def test_the_other_commands_take_such_a_config(table, predict, cli):
    table.rename(columns={"resnet": "net.v2"}).to_csv("pets/metadata.csv", index=False)
    Path("own.yaml").write_text("extends: pets.yaml\ndata: {prediction_columns: [net.v2]}")
    own = ("--config", "own.yaml")
    assert cli("compare", *own, "--seeds", 0, 1, "--output", "paper").error is None
    predict("--methods", "group_prompts")
    shown = cli("collect", "out", "paper", "--output", "both").out
    assert "| net.v2 | unknown | 0.0 | 75.0 |" in shown
    assert pd.read_csv("both/table.csv")["dataset"].nunique() == 1

    grid = ("--sweep.method", "dat", "--sweep.grid.k", "[1, 2]")
    assert cli("sweep", *own, *grid, "--output_dir", "swept").error is None
    new = ("--classifier", "paper/own-seed0/classifiers/balanced", "--images", "pets/test.0.png")
    assert cli("classify", *own, *new, "--output", "new.parquet").error is None
    assert cli("pack", *own, "--output", "shards").error is None
    packed = predict("--data.root", "shards", COLUMN[0], "net.v2")["net.v2"]
    assert packed.tolist() == table.set_index("file")["resnet"][packed.index].tolist()
