"""data.embeddings: runs from a .npy file, which must match those from the images."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import lightning_clip
from lightning_clip.utils.errors import UserError

GIVEN = ("--data.embeddings", "pets.npy")


@pytest.fixture
def vectors(pets, tiny_clip):
    """Those of pets.npy, in the order of the table."""
    files = [f"pets/{name}" for name in pets["file"]]
    options = {"model": {"name": tiny_clip}, "trainer": {"precision": "32-true"}}
    vectors = lightning_clip.embed(files, **options)[1].numpy()
    np.save("pets.npy", vectors)
    return vectors


def without_images():
    for path in Path("pets").glob("*.png"):
        path.unlink()


def test_the_predictions_are_those_of_the_images(vectors, pets, predict, encoded):
    sample = ("--data.max_per_group", 3)
    whole, sampled = predict(), predict(*sample)
    without_images()
    shutil.rmtree("cache")
    random = np.random.default_rng(0)
    np.save("pets.npy", np.asfortranarray(vectors * 10 ** random.uniform(-30, 30, (48, 1)), ">f8"))
    assert_frame_equal(predict(*GIVEN), whole, atol=1e-3)
    assert_frame_equal(predict(*GIVEN, *sample), sampled, atol=1e-3)

    rows = random.permutation(60)[:48]
    scattered = np.full((60, 16), np.nan, np.float16)
    scattered[rows] = vectors
    np.save("pets.npy", scattered)
    pets.assign(at=rows).sample(frac=1, random_state=0).to_csv("pets/metadata.csv")
    found = predict(*GIVEN, "--data.row_column", "at")
    assert_frame_equal(found.filter(like="zero_shot:"), whole.filter(like="zero_shot:"), atol=2e-3)
    assert not encoded and not Path("cache/shards").exists()


def test_the_gallery_needs_the_files_and_the_run_does_not(vectors, pets, cli):
    for number in range(4):
        Path(f"pets/test.{number}.png").unlink()
        Path(f"pets/test.{number + 4}.png").write_text("damaged")
    output = cli("predict", "--config", "pets.yaml", *GIVEN)
    assert "data:image/jpeg" in Path("out/report.html").read_text()
    assert "were given, in pets.npy" in Path("out/report.html").read_text()
    assert "contains some of" in output.out
    without_images()
    pets.loc[:15, "label"] = ""
    pets.drop(columns=["file", "attribute"]).to_csv("pets/metadata.csv", index=False)
    output = cli("predict", "--config", "pets.yaml", *GIVEN)
    assert "contains none of" in output.out and "could not" not in output.err
    assert "<img" not in Path("out/report.html").read_text()
    assert [path.suffix for path in Path("out/labelling").iterdir()] == [".csv"]
    assert pd.read_parquet("out/predictions.parquet")["key"].tolist() == [*map(str, range(32, 48))]


def test_the_studies_need_no_pixels(vectors, cli):
    without_images()
    for words in (
        ["diagnose"],
        ["sweep", "--sweep.method", "dat", "--sweep.grid", "{k: [1, 2]}"],
        ["compare", "--seeds", "0", "1"],
    ):
        output = cli(*words, "--config", "pets.yaml", *GIVEN)
        assert output.error is None
        assert output.err.count("Found 48 images, as embeddings") == 1
    np.save("pets.npy", vectors[::-1])
    assert "finished already" not in cli(*words, "--config", "pets.yaml", *GIVEN).err


def test_what_needs_pixels_says_so(vectors, cli):
    for words in (["pack", "--output", "shards"], ["predict", "--methods", "blip_clip_image"]):
        assert "needs the images themselves" in cli(*words, "--config", "pets.yaml", *GIVEN).error
    with pytest.raises(UserError, match="needs the images themselves"):
        lightning_clip.ShardDataModule("pets", lambda image: image, embeddings="pets.npy")


def test_identical_rows_are_copies(vectors, pets, predict):
    vectors[0] = vectors[40]
    np.save("pets.npy", vectors)
    predict(*GIVEN)
    assert pd.read_csv("out/left_out.csv")["key"].tolist() == ["train.0.png"]
    np.save("pets.npy", np.tile(vectors[24:], (2, 1)))
    pets.drop(columns="split").to_csv("pets/metadata.csv")
    is_test = pets["file"].isin(predict(*GIVEN).index).tolist()
    assert is_test[:24] == is_test[24:]


def test_broken_rows_stop_the_run_or_are_counted(vectors, cli, predict):
    whole = predict(*GIVEN, "--methods", "zero_shot")
    vectors[33], vectors[35, 7], vectors[47, 0] = 0, np.nan, np.inf
    np.save("pets.npy", vectors)
    assert "rows are '33', '35', '47'" in cli("predict", "--config", "pets.yaml", *GIVEN).error
    rest = predict(*GIVEN, "--methods", "zero_shot", "--data.skip_unreadable", "true")
    assert_frame_equal(rest, whole.drop(["test.1.png", "test.3.png", "test.15.png"]))
    assert json.loads(Path("out/metrics.json").read_text())["samples"]["skipped"] == 3


def test_a_wrong_file_is_one_line(vectors, pets, cli):
    def error(*words):
        return cli("predict", "--config", "pets.yaml", *GIVEN, *words).error

    whole = Path("pets.npy").read_bytes()
    for content in (b"", whole[:40], whole[:-1], whole.replace(b"}", b"("), pickle.dumps(vectors)):
        Path("pets.npy").write_bytes(content)
        assert "pets.npy is no .npy file, or a damaged one" in error()
    for array, message in (
        (vectors[1:], "has 47 rows, and .* lists 48 images"),
        (vectors[:, :8], "has 8 numbers in a row, and .* gives 16"),
        (vectors[:, None], r"of shape \[48, 1, 16\]"),
        (vectors.astype(str), "holds <U"),
        (vectors.astype(object), "pickled objects"),
    ):
        np.save("pets.npy", array)
        assert pd.Series([error()]).str.contains(f"pets.npy .*{message}").all()
    np.save("pets.npy", vectors)
    for last, message in (("48", "0 to 47"), ("-1", "'-1'"), ("", "row 49"), ("0", "own row")):
        pets.assign(at=[*range(47), last]).to_csv("pets/metadata.csv")
        assert message in error("--data.row_column", "at")
    pets.assign(row=range(47, -1, -1)).to_csv("pets/metadata.csv")
    assert "may follow either" in error()
    Path("pets/metadata.csv").unlink()
    for split, rows in pets.groupby("split"):
        rows.to_csv(f"pets/{split}.csv")
    assert "is not one table" in error()


def test_those_of_another_model_of_the_same_width_are_refused(pets, save_clip, cli):
    own, other = ({"name": save_clip(seed, embed_dim=512)} for seed in (0, 1))
    files = [f"pets/{name}" for name in pets["file"]]
    vectors = lightning_clip.embed(files, model=own, trainer={"precision": "32-true"})[1]
    np.save("pets.npy", vectors)
    words = ("predict", "--config", "pets.yaml", *GIVEN, "--methods", "zero_shot", "--model.name")
    assert cli(*words, own["name"]).error is None
    assert "pets.npy is unlike anything that" in cli(*words, other["name"]).error
    with pytest.raises(UserError, match="is unlike anything that"):
        lightning_clip.fit("balanced", vectors, pets["label"], model=other)
    np.save("pets.npy", vectors - vectors.mean(0))  # nothing tells whose these are
    assert cli(*words, own["name"]).error is None


def test_the_classifier_says_what_it_cannot_know(vectors, predict, cli):
    wanted = predict(*GIVEN)["balanced"]
    words = ("classify", "--classifier", "out/classifiers/balanced", "--output", "new.parquet")
    assert "fitted on data.embeddings" in cli(*words, "--images", "pets/test.*").err
    assert pd.read_parquet("new.parquet").set_index("key")["prediction"].sort_index().equals(wanted)


def test_classify_takes_the_file_in_place_of_images(vectors, predict, cli):
    wanted = predict(*GIVEN)["balanced"][[f"test.{number}.png" for number in range(16)]]
    words = ("classify", "--classifier", "out/classifiers/balanced", "--output", "new.parquet")
    words += ("--model.name", "never-loaded", "--images", "new.npy")
    vectors[34] = 0
    np.save("new.npy", 7 * vectors[32:])
    assert "their rows are '2'" in cli(*words).error
    assert cli(*words, "--data.skip_unreadable", "true").error is None
    found = pd.read_parquet("new.parquet")
    assert found["key"].tolist() == [str(row) for row in range(16) if row != 2]
    assert found["prediction"].tolist() == wanted.drop("test.2.png").tolist()
    assert "Give it alone" in cli(*words, "pets").error
    np.save("new.npy", vectors[:, :8])
    assert "the classifier takes 16" in cli(*words).error


def test_a_dataframe_is_paired_by_position_and_keyed_by_its_index(vectors, pets, predict, caplog):
    wanted = predict(*GIVEN)
    frame = pets.set_index("file").rename_axis(None)
    lightning_clip.predict("pets.yaml", data={"root": frame, "embeddings": "pets.npy"})
    found = pd.read_parquet("out/predictions.parquet").set_index("key").sort_index()
    assert_frame_equal(found, wanted)
    lightning_clip.predict("pets.yaml", data={"metadata": pets[::-1], "embeddings": "pets.npy"})
    assert "the index is not in order" in caplog.text
