"""A table as data.root, a DataFrame, and the lines that say what was understood."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from pandas.testing import assert_frame_equal

import lightning_clip
from lightning_clip.config.load import load_config
from lightning_clip.report.tracking import shareable_config
from lightning_clip.utils.errors import UserError

WRITERS = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "xlsx": lambda table, path: table.to_excel(path, index=False),
    "jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "parquet": lambda table, path: table.to_parquet(path),
}


def saved():
    return pd.read_parquet("out/predictions.parquet").set_index("key").sort_index()


def as_loaded(root, **options):
    return lightning_clip.ShardDataModule(root, lambda image: image, **options).table


def test_every_form_gives_the_predictions_of_a_plain_folder(pets, predict):
    for row in pets.itertuples():
        Path("plain", row.split, row.label).mkdir(parents=True, exist_ok=True)
        shutil.copy(f"pets/{row.file}", Path("plain", row.split, row.label))
    wanted = predict("--data.root", "plain").rename(index=lambda key: Path(key).name).sort_index()
    table = pets.drop(columns="attribute")
    columns = wanted.columns[~wanted.columns.str.startswith("balanced:")]  # folds go by the keys
    for suffix, write in WRITERS.items():
        form = pd.get_dummies(table, columns=["label"]) if suffix in ("xlsx", "jsonl") else table
        write(form, f"pets/mine.{suffix}")
        assert_frame_equal(predict("--data.root", f"pets/mine.{suffix}")[columns], wanted[columns])
    lightning_clip.predict("pets.yaml", data={"metadata": table})
    assert_frame_equal(saved()[columns], wanted[columns])


def test_one_hot_labels_survive_packing(pets, predict, cli):
    wanted = predict()
    pd.get_dummies(pets, columns=["label"], prefix="", prefix_sep="").to_csv("pets/hot.csv")
    assert cli("pack", "--data.root", "pets/hot.csv", "--output", "shards").error is None
    assert_frame_equal(predict("--data.root", "shards"), wanted)
    words = ("--data.root", "pets/hot.csv", "--data.metadata", "pets/metadata.csv")
    assert "Give the images' folder as data.root" in cli("predict", *words).error


def test_a_dataframe_may_hold_anything(pets, monkeypatch):
    pets.loc[3, "label"] = pets.loc[5, "attribute"] = None
    pets.assign(file="pets/" + pets["file"]).to_csv("same.csv", index=False)
    wanted = as_loaded("same.csv")
    frame = pets.astype({"label": "category", "attribute": object, "split": "string"}).assign(
        file=[Path("pets", name) for name in pets["file"]],
        vector=list(np.ones((48, 3))),
        raw=b"\xff",
        notes=[{"a": 1}] * 48,
    )
    before = frame.copy()
    monkeypatch.setattr("lightning_clip.data.sources.root.contents_of", None)  # it may be a disk
    for form in (
        frame,
        frame.set_axis([7] * 48),
        frame.set_index("file"),
        frame.set_index("file").rename_axis(None),
        frame.set_index(["split", "file"]),
        frame.set_index("file", drop=False),
    ):
        assert_frame_equal(as_loaded(form), wanted)
    assert_frame_equal(frame, before)
    numbers = frame.assign(label=frame["label"].map({"cat": 0.0, "dog": 1.0}))
    assert_frame_equal(as_loaded(numbers, task={"classes": ["cat", "dog"]}), wanted)
    for form, message in (
        (frame.drop(columns="file"), "^DataFrame has no column 'file'"),
        (frame.assign(file=b"pixels"), "'file' holds no paths"),
        (frame.assign(file=frame["file"].mask(frame.index == 1)), "row 2 names no file"),
        (frame.assign(site=Path("a\udcffb")), "not UTF-8"),
        (pd.concat([frame, frame["label"]], axis=1), "two columns named 'label'"),
        (frame.assign(label=frame["vector"]), "'label' holds ndarray objects"),
        (frame["file"], "got Series; expected a pandas DataFrame"),
        (frame.head(0), "lists no images"),
    ):
        with pytest.raises(UserError, match=message):
            as_loaded(form)


def test_a_dataframes_run_can_be_repeated_and_shares_no_cell(pets, cli):
    frame = pets.assign(file=[Path("pets", name).absolute() for name in pets["file"]], who="Ann")
    lightning_clip.predict("pets.yaml", data={"root": frame})
    first, config = saved(), Path("out/config.yaml").read_text()
    shared = shareable_config(load_config("out/config.yaml"))["data"]
    assert "Ann" not in config
    assert (shared["root"], shared["metadata"]) == ("pets", "DataFrame.parquet")
    assert cli("predict", "--config", "out/config.yaml").error is None
    assert_frame_equal(saved(), first)
    assert cli("cache", "--clear").error is None
    assert not Path(yaml.safe_load(config)["data"]["metadata"]).exists()


def test_classify_takes_the_files_that_a_table_lists(pets, predict, cli):
    wanted = predict()["balanced"].head(5)
    pd.DataFrame({"scan": wanted.index, "label": "?!"}).to_excel("pets/new.xlsx")
    words = ("classify", "--classifier", "out/classifiers/balanced", "--output", "new.parquet")
    words += ("--images", "pets/new.xlsx")
    assert "Set data.file_column" in cli(*words).error
    assert cli(*words, "--data.file_column", "scan").error is None
    assert pd.read_parquet("new.parquet").set_index("key")["prediction"].equals(wanted)
    frame = pd.DataFrame({"path": [Path("pets", key) for key in wanted.index]})
    found = lightning_clip.classify("out/classifiers/balanced", frame)
    assert found["key"].tolist() == frame["path"].map(str).tolist()
    assert found["prediction"].tolist() == wanted.tolist()


def test_what_was_understood_comes_before_the_model(pets, cli):
    page = (Path(__file__).parents[2] / "docs/data.md").read_text("utf-8")
    words = ("predict", "--data.root", "pets", "--model.name", "no-such-model")
    output = cli(*words)
    assert "no-such-model" in output.error
    assert f"```text\n{output.err}```" in page
    pets.loc[0, "label"] = ""
    pets.to_csv("pets/metadata.csv")
    assert "'cat' (23), 'dog' (24); 1 blank." in cli(*words).err


def test_the_lines_stay_short_and_plain(pets, cli):
    names = [f"%s \x1b[2J {'long ' * 50}{number}" for number in range(24)]
    pets.drop(columns="split").assign(label=names * 2).to_csv("pets/metadata.csv")
    lines = cli("predict", "--data.root", "pets", "--model.name", "none").err.splitlines()
    assert len(lines) == 3 and max(map(len, lines)) < 300 and "\x1b" not in "".join(lines)
    assert "will be drawn" in lines[0] and "and 20 more" in lines[1] and "and 22 more" in lines[2]
