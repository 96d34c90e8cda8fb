"""Another model's predictions, from the table to the results."""

import json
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
