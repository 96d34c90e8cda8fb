"""Every command gives for a Hugging Face dataset or an archive what it gives for the folder."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import xxhash
from datasets import ClassLabel, Dataset, DatasetDict, Features, Image
from torchvision.transforms.functional import pil_to_tensor

from lightning_clip import ShardDataModule

FEATURES = Features(
    image=Image(),
    label=ClassLabel(names=["dog", "cat"]),
    attribute=ClassLabel(names=["indoors", "outdoors"]),
)


def save(form, table):
    """pets/ in another form. Returns its data.root."""
    if form in ("zip", "gztar"):
        return shutil.make_archive("archive", form, ".", "pets")
    cells = [{"bytes": Path("pets", name).read_bytes(), "path": name} for name in table["file"]]
    parts = {
        split: Dataset.from_dict(rows[list(FEATURES)].to_dict("list"), FEATURES)
        for split, rows in table.assign(image=cells).groupby("split")
    }
    if form == "arrow":
        DatasetDict(parts).save_to_disk("dataset")
    else:
        Path("dataset").mkdir()
        for split, part in parts.items():
            part.to_parquet(f"dataset/{split}-00000-of-00001.parquet")
    return "dataset"


def pixels(root):
    batches = ShardDataModule(root, pil_to_tensor).predict_dataloader()
    return {key: image for b in batches for key, image in zip(b["keys"], b["images"], strict=True)}


@pytest.mark.parametrize("form", ["parquet", "arrow", "zip", "gztar"])
def test_each_command_gives_what_the_folder_does(form, pets, predict, cli, encoded):
    def classified(images):
        words = "--classifier", "out/classifiers/balanced", "--images", images
        assert cli("classify", *words, "--output", "new.parquet").error is None
        return pd.read_parquet("new.parquet").set_index("key").sort_index()

    expected = predict(), classified("pets"), pixels("pets")
    page = Path("out/report.html").read_text("utf-8")
    root = save(form, pets)
    shutil.rmtree("pets")
    encoded.clear()

    pd.testing.assert_frame_equal(predict("--data.root", root), expected[0], atol=1e-4)
    pictures = Path("out/report.html").read_text("utf-8").count("data:image/")
    assert pictures == page.count("data:image/") > 0
    pd.testing.assert_frame_equal(classified(root), expected[1], atol=1e-4)
    torch.testing.assert_close(pixels(root), expected[2])
    assert cli("pack", "--data.root", root, "--output", "shards").error is None
    pd.testing.assert_frame_equal(predict("--data.root", "shards"), expected[0], atol=1e-4)
    assert not encoded


@pytest.mark.parametrize("names", ["unique", "repeated"])
def test_folders_and_the_order_of_rows_change_no_fit(names, pets, varied_pets, predict):
    def scores(root):
        options = "--methods", "[dat, dfr, class_weighted, balanced]", "--task.attributes", "[]"
        found = predict("--data.root", root, *options)
        return np.sort(found.filter(like=":dog").to_numpy(), 0)

    numbers = pets.groupby(["split", "label"]).cumcount() if names == "repeated" else pets.index
    pets["name"] = [f"{number}.png" for number in numbers]
    for row in pets.itertuples():
        (folder := Path("sorted", row.split, row.label)).mkdir(parents=True, exist_ok=True)
        shutil.copy(Path("pets", row.file), folder / row.name)
    expected = scores("sorted")
    shuffled = pets.sample(frac=1, random_state=0)
    Path("dataset").mkdir()
    for split, rows in shuffled.groupby("split"):
        cells = [
            {"bytes": Path("pets", r.file).read_bytes(), "path": r.name} for r in rows.itertuples()
        ]
        rows[["label"]].assign(image=cells).to_parquet(f"dataset/{split}.parquet", index=False)
    np.testing.assert_allclose(scores("dataset"), expected, atol=1e-4)
    files = shuffled["split"] + "/" + shuffled["label"] + "/" + shuffled["name"]
    shuffled[["label", "split"]].assign(file=files).to_csv("sorted/metadata.csv", index=False)
    np.testing.assert_allclose(scores("sorted"), expected, atol=1e-4)


@pytest.mark.parametrize("form", ["parquet", "zip"])
def test_a_damaged_image_is_named_and_can_be_skipped(form, pets, predict, cli):
    Path("pets/test.3.png").write_bytes(b"no picture")
    data = "--data.root", save(form, pets)
    assert "'test.3.png'" in cli("predict", "--config", "pets.yaml", *data).error
    assert len(predict(*data, "--data.skip_unreadable", "true")) == 15


def test_diagnose_and_the_labelling_page_show_a_datasets_pictures(pets, predict, cli):
    pets["label"] = [-1] * 8 + pets["label"].tolist()[8:]
    data = "--data.root", save("parquet", pets)
    shutil.rmtree("pets")
    predict(*data)
    assert "data:image/" in Path("out/labelling/1-to_label.html").read_text("utf-8")
    assert cli("diagnose", "--config", "pets.yaml", *data).error is None
    assert "data:image/" in Path("out/diagnose/diagnose.html").read_text("utf-8")


def test_the_datamodule_takes_an_archive_of_images_without_labels(pets):
    Path("pets/metadata.csv").unlink()
    assert pixels(save("zip", pets)).keys() == set(pets["file"])


@pytest.mark.parametrize("form", ["folder", "folder without a split", "zip"])
def test_a_first_run_reads_and_hashes_an_image_once_before_it_encodes(
    form, pets, predict, monkeypatch
):
    if "split" in form:
        pets.drop(columns="split").to_csv("pets/metadata.csv", index=False)
    root, image = (
        save(form, pets) if form == "zip" else "pets",
        Path("pets/test.0.png").read_bytes(),
    )
    read, hashed, read_bytes, digest = [], [], Path.read_bytes, xxhash.xxh3_128_hexdigest
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path.name) or read_bytes(path))
    monkeypatch.setattr(
        xxhash, "xxh3_128_hexdigest", lambda data: hashed.append(bytes(data)) or digest(data)
    )
    # Random pictures of one colour are shortlisted as copies, and read again to be compared.
    monkeypatch.setattr(
        "lightning_clip.data.copies._originals", lambda found, _: np.arange(len(found))
    )
    predict("--data.root", root, "--report.images", "false")
    assert read.count("test.0.png") == (2 if form == "zip" else 1)  # a zip's files are not packed
    assert hashed.count(image) == 2  # the encoder's read checks that the bytes are still the same
