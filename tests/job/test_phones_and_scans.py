"""HEIC and DICOM by every route, against the same pictures as PNG."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import open_clip
import pandas as pd
import pillow_heif
import pytest
import torch
import webdataset
from numpy.testing import assert_allclose
from PIL import Image

import lightning_clip
from lightning_clip import Predictor, ShardDataModule
from lightning_clip.data.pixels.colours import matrix_profile
from lightning_clip.report import tracking
from lightning_clip.serving.classifier import Classifier

SECRETS = re.compile(rb"Quill|Zebedee|MRN\d|19470312|20190823", re.IGNORECASE)
SCORES = ["zero_shot:cat", "zero_shot:dog", "balanced:cat", "balanced:dog"]


@pytest.fixture
def converted(pets, scan):
    """Write pets/ again in another format, and make its PNG files the pictures that those show."""

    def converted(kind, name="{number}"):
        Path("other").mkdir()
        names = [name.format(number=n, patient=f"MRN{n // 2:04d}") for n in pets.index]
        for number, (png, new) in enumerate(zip(pets["file"], names, strict=True)):
            picture = Image.open(f"pets/{png}")
            if kind == "heic":
                pillow_heif.from_pillow(picture).save(f"other/{new}", quality=60)
                pillow_heif.open_heif(f"other/{new}").to_pillow().save(f"pets/{png}")
                continue
            (picture := picture.convert("L")).save(f"pets/{png}")
            data = scan(
                4095 - np.asarray(picture, np.uint16) * 16,
                PhotometricInterpretation="MONOCHROME1",
                WindowCenter=2055.5,
                WindowWidth=4081,
                PatientID=f"MRN{number // 2:04d}",
                PatientName="Quill^Zebedee",
                PatientBirthDate="19470312",
                StudyDate="20190823",
                ViewPosition=["AP", "PA"][number // 2 % 2],
            )
            Path("other", new).write_bytes(data)
        paired = pets.assign(pair=pets.index // 2)
        paired.to_csv("pets/metadata.csv", index=False)
        paired.assign(file=names).to_csv("other/metadata.csv", index=False)
        return dict(zip(names, pets["file"], strict=True))

    return converted


def contents(*folders):
    files = [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
    return {
        path: pd.read_parquet(path).to_csv().encode()
        if path.suffix == ".parquet"
        else re.sub(rb"base64,[^\"]+", b"", path.read_bytes())
        for path in files
    }


def telling(*folders):
    return sorted(path.name for path, data in contents(*folders).items() if SECRETS.search(data))


@pytest.mark.parametrize(("kind", "name"), [("heic", "{number}.HEIC"), ("dicom", "IM{number}")])
def test_every_route_gives_the_predictions_of_plain_files(converted, predict, cli, kind, name):
    pngs, wanted = converted(kind, name), predict("--data.unit", "pair")
    assert not cli("pack", "--config", "pets.yaml", "--data.root", "other", "--output", "s").error
    for root in ("other", "s"):
        found = predict("--data.root", root, "--data.unit", "pair").rename(pngs)
        assert_allclose(found.loc[wanted.index, SCORES], wanted[SCORES], 1e-4, atol=1e-4)

    predictor, keys = Predictor.load("out/classifiers/balanced"), [*pngs][-3:]
    scores = wanted.loc[[pngs[key] for key in keys], SCORES[2:]]
    served = predictor([f"other/{keys[0]}", *(Path("other", k).read_bytes() for k in keys[1:])])
    classified = lightning_clip.classify("out/classifiers/balanced", "other").set_index("key")
    for table in (served, classified.loc[keys]):
        assert_allclose(table[["score:cat", "score:dog"]], scores, 1e-4, atol=1e-4)

    def rows(root):
        loader = ShardDataModule(root, predictor.encoder.preprocess).test_dataloader()
        return torch.cat([batch["images"] for batch in loader])

    assert rows("other").equal(rows("pets")) and rows("s").equal(rows("pets"))


def test_packed_scans_keep_their_patients(converted, predict, cli):
    converted("dicom")
    assert not cli("pack", "--config", "pets.yaml", "--data.root", "other", "--output", "s").error
    assert predict("--data.root", "other").equals(predict("--data.root", "s"))
    assert json.loads(Path("out/metrics.json").read_text())["samples"]["units"] == 8
    assert "data:image/jpeg" not in Path("out/report.html").read_text()


@pytest.mark.parametrize("kind", ["heic", "dicom"])
def test_a_damaged_file_is_named_in_one_line(converted, cli, predict, kind):
    name = [*converted(kind, "{number}." + kind)][-1]
    Path("other", name).write_bytes(Path("other", name).read_bytes()[:-300])
    commands = [["predict"], ["pack", "--output", "s"]][: 1 + (kind == "dicom")]
    for command in commands:
        error = cli(*command, "--config", "pets.yaml", "--data.root", "other").error
        assert repr(name) in error and "\n" not in error
    assert len(predict("--data.root", "other", "--data.skip_unreadable", "true")) == 15


def test_no_output_holds_a_detail_from_a_header(converted, cli):
    converted("dicom")
    options = ["--config", "pets.yaml", "--data.root", "other", "--task.attributes", "[]"]
    options += ["--data.attribute_column", "view"]
    for command in (["predict"], ["diagnose"], ["pack", "--output", "shards"]):
        done = cli(*command, *options)
        assert done.error is None and not SECRETS.search((done.out + done.err).encode())
    assert "cat/AP" in Path("out/metrics.json").read_text()
    assert telling("other") and not telling("out", "shards", "cache/digests")
    assert "data:image/jpeg" not in "".join(p.read_text() for p in Path("out").rglob("*.html"))


def test_names_made_from_ids_reach_no_page_and_no_log(converted, cli, monkeypatch):
    converted("dicom", "{patient}_{number}.dcm")
    sent = []

    def send(config, entry):
        files = [*entry.plots.values(), *entry.artifacts.get("results", [])]
        sent.extend(
            data for path, data in contents(*{f.parent for f in files}).items() if path in files
        )
        sent.extend(table.to_csv().encode() for table in entry.tables.values())

    monkeypatch.setattr(tracking, "send", send)
    monkeypatch.setattr(tracking, "mode_of", lambda _: "offline")
    options = ["--config", "pets.yaml", "--data.root", "other", "--report.images", "true"]
    done = cli("predict", *options, "--wandb.images", "true")
    assert "the paths of 48 DICOM files" in done.err and cli("diagnose", *options).error is None
    assert "data:image/jpeg" in Path("out/report.html").read_text()
    assert "predictions.parquet" in telling("out")
    assert all(re.search(r"predictions.parquet|to_check|\.csv", name) for name in telling("out"))
    assert sent and not any(SECRETS.search(data) or b"image/jpeg" in data for data in sent)


def test_scans_in_a_users_own_shards_keep_their_patients(converted, pets):
    names = converted("dicom")
    with open("all.tar", "wb") as file, webdataset.TarWriter(file) as shard:  # noqa: PTH123
        for name, label in zip(names, pets["label"], strict=True):
            image = Path("other", name).read_bytes()
            shard.write({"__key__": name, "dcm": image, "json": {"label": label}})
    table = ShardDataModule("all.tar", np.array, attribute_column="view").table
    assert table.groupby("unit")["split"].nunique().tolist() == [1] * 24
    assert table["attribute"].tolist() == [0, 0, 1, 1] * 12


def test_an_earlier_classifier_keeps_the_pixels_that_it_was_fitted_on(predict, draw, tiny_clip):
    predict()
    new = Classifier.load("out/classifiers/balanced")
    fitted_on = {name: part for name, part in new.backbone.items() if name != "decoding"}
    replace(new, backbone=fitted_on).save("earlier")
    dull = matrix_profile(np.full((3, 3), 0.2) + 0.35 * np.eye(3), np.linspace(0, 1, 256))
    draw(0, 1).resize((400, 320)).save("large.jpg", icc_profile=dull)
    model, _, transform = open_clip.create_model_and_transforms(tiny_clip)
    with torch.no_grad():
        embedding = model.eval().encode_image(transform(Image.open("large.jpg"))[None])

    def scores(table):
        return table[["score:cat", "score:dog"]].to_numpy()

    wanted = scores(lightning_clip.classify_embeddings(new, embedding))
    assert np.abs(scores(Predictor(new)("large.jpg")) - wanted).max() > 0.01
    assert_allclose(scores(Predictor.load("earlier")("large.jpg")), wanted, atol=1e-3)
    assert_allclose(scores(lightning_clip.classify("earlier", "large.jpg")), wanted, atol=1e-3)
