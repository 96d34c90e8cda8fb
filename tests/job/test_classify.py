import gc
import json
import logging
import re
import shlex
import shutil
from functools import partial
from pathlib import Path
from weakref import ref

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Trainer
from PIL import Image
from torch.utils.data import DataLoader

import lightning_clip
from lightning_clip import ClipEncoder, UserError
from lightning_clip.methods.registry import CATALOG
from lightning_clip.serving import classify as serving

STANDALONE = [name for name in CATALOG if name != "tie" and not name.startswith("blip")]


def classify(cli, method, *words):
    options = ("--classifier", f"out/classifiers/{method}", "--output", "new.parquet")
    return cli("classify", *options, "--images", *words)


def test_every_saved_classifier_repeats_its_run(cli, predict):
    run = predict("--methods", f"[{', '.join(STANDALONE)}]")
    for method in STANDALONE:
        assert classify(cli, method, "pets").error is None
        new = pd.read_parquet("new.parquet").set_index("key")
        assert len(new) == 48
        assert new.prediction[run.index].tolist() == run[method].tolist()
        np.testing.assert_allclose(
            new["score:dog"][run.index], run[f"{method}:dog"], rtol=1e-3, atol=1e-5
        )


def test_files_and_shards_can_be_mixed(cli, predict, draw):
    run = predict()
    cli("pack", "--config", "pets.yaml", "--output", "shards")
    draw(1000, label=1).save("one.jpg")
    assert classify(cli, "balanced", "shards/test", "one.jpg").error is None
    new = pd.read_parquet("new.parquet").set_index("key").prediction
    assert new.to_dict() == run.balanced.to_dict() | {"one.jpg": "dog"}


def test_files_are_read_where_they_lie_and_each_picture_is_encoded_once(
    pets, tiny_clip, draw, encoded, monkeypatch
):
    def embed(images="pets"):
        keys, embeddings = lightning_clip.embed(images, model={"name": tiny_clip})
        return dict(zip(keys, embeddings.tolist(), strict=True))

    shutil.copy("pets/test.0.png", "pets/copy.png")
    first, picture = embed(), Path("pets/test.0.png").read_bytes()
    assert (len(first), sum(encoded), first["copy.png"]) == (49, 48, first["test.0.png"])
    stored = [path for path in Path("cache").rglob("*") if path.is_file()]
    assert not [path for path in stored if picture[100:200] in path.read_bytes()]

    read, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path.name) or read_bytes(path))
    draw(1000).save("pets/copy.png")
    second = embed()
    assert {name for name in read if name.endswith(".png")} == {"copy.png"}
    assert [key for key in first if first[key] != second[key]] == ["copy.png"]
    assert embed(Path("pets").rename("moved")) == second
    assert sum(encoded) == 49


def test_a_file_that_changes_during_the_job_is_named_and_poisons_no_cache(
    pets, tiny_clip, draw, monkeypatch
):
    embed = partial(lightning_clip.embed, "pets/test.[0-2].png", model={"name": tiny_clip})
    original, load = Path("pets/test.1.png").read_bytes(), serving.load_backbone

    def meddling(*arguments):
        draw(1000).save("pets/test.1.png")
        Path("pets/test.2.png").unlink()
        return load(*arguments)

    expected = embed(cache_dir="other")[1]
    with monkeypatch.context() as patch:
        patch.setattr(serving, "load_backbone", meddling)
        with pytest.raises(UserError, match=r"1.png' \(it changed.*2.png' \(No such file"):
            embed()
    Path("pets/test.1.png").write_bytes(original)
    torch.testing.assert_close(embed()[1], expected[:2], atol=0.02, rtol=0)


def test_unreadable_files_are_named_or_skipped(cli, predict, monkeypatch):
    predict()
    Path("pets/broken.png").write_bytes(b"no picture")
    Path("pets/huge.png").write_bytes(bytes(2**20 + 1))
    monkeypatch.setattr("lightning_clip.data.decoding.MAX_IMAGE_BYTES", 2**20)
    error = classify(cli, "balanced", "pets").error
    assert "'broken.png' (not an image" in error
    assert "'huge.png' (over the limit" in error
    assert classify(cli, "balanced", "pets", "--data.skip_unreadable", "true").error is None
    assert len(pd.read_parquet("new.parquet")) == 48
    assert "No other image" in classify(cli, "balanced", "pets/huge.png").error


def test_what_cannot_be_classified_says_why(cli, predict, save_clip):
    predict("--methods", "[tie, balanced]")
    assert "true attribute" in classify(cli, "tie", "pets").error
    assert "fitted on" in classify(cli, "balanced", "pets", "--model.name", save_clip(seed=1)).error
    other_gelu = save_clip(quick_gelu=False)  # the same weights
    assert "its architecture" in classify(cli, "balanced", "pets", "--model.name", other_gelu).error
    description = Path("out/classifiers/balanced/classifier.json")
    Path("out/classifiers/balanced/tensors.safetensors").write_bytes(b"")
    assert "damaged" in classify(cli, "balanced", "pets").error
    description.write_text(json.dumps({"version": 99}))
    assert "Upgrade" in classify(cli, "balanced", "pets").error


def test_the_weights_may_move(cli, predict, tiny_clip):
    predict()
    shutil.copytree(tiny_clip.removeprefix("local-dir:"), "moved")
    assert classify(cli, "balanced", "pets", "--model.name", "local-dir:moved").error is None


def test_python_calls_keep_lightnings_notes_to_themselves(pets, caplog, monkeypatch, recwarn):
    logger = logging.getLogger("lightning.pytorch")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, logger.name)
    lightning_clip.classify(lightning_clip.predict("pets.yaml").classifiers["balanced"], "pets")
    assert not [record for record in caplog.records if record.name.startswith(logger.name)]
    assert not [warning for warning in recwarn if "/lightning/" in warning.filename]
    assert logger.level == logging.INFO


def test_fitting_on_embeddings_equals_the_main_job(predict, pets, tiny_clip):
    run = predict()
    model = {"name": tiny_clip}
    keys, embeddings = lightning_clip.embed("pets", model=model, trainer={"precision": "32-true"})
    by_key = pd.DataFrame(3 * embeddings.double().numpy(), keys)  # neither unit nor float32
    pool = pets[pets.split != "test"]
    indices = torch.tensor((pool.label == "dog").astype(int).tolist())
    lightning_clip.fit(
        "balanced",
        by_key.loc[pool.file],
        indices,
        pool.attribute,
        pool.split,
        pool.file,
        config="pets.yaml",
    ).save("mine")
    found = lightning_clip.classify_embeddings("mine", by_key.loc[run.index].to_numpy())
    np.testing.assert_allclose(found["score:dog"], run["balanced:dog"], atol=1e-3)
    backwards = lightning_clip.classify_embeddings("mine", by_key.loc[run.index].to_numpy()[::-1])
    assert backwards.prediction.tolist() == found.prediction.tolist()[::-1]
    with pytest.raises(UserError, match=r"\[N, 16\]"):
        lightning_clip.classify_embeddings("mine", np.ones((2, 5)))
    with pytest.raises(UserError, match="Row 1"):
        lightning_clip.classify_embeddings("mine", np.eye(2, 16) * [[1], [0]])


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_the_modules_work_in_a_users_own_trainer(predict, tiny_clip, precision):
    run = predict()
    trainer = Trainer(accelerator="cpu", barebones=True, precision=precision)
    encoder = lightning_clip.ClipEncoder.from_pretrained(tiny_clip)
    images = [encoder.preprocess(Image.open(f"pets/{key}")) for key in run.index]
    embeddings = torch.cat(trainer.predict(encoder, DataLoader(images, 5)))
    method = lightning_clip.Classifier.load("out/classifiers/balanced").method
    module = lightning_clip.ClassifierModule(method)
    scores = torch.cat(trainer.predict(module, DataLoader(embeddings, 5)))
    assert scores.dtype == torch.float32
    assert np.array(["cat", "dog"])[scores.argmax(1)].tolist() == run.balanced.tolist()


def test_the_walk_from_photos_to_a_classifier(cli, pets, tiny_clip, draw):
    page = (Path(__file__).parents[2] / "docs/own-images.md").read_text("utf-8")
    blocks = re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)
    Path("new_photos").mkdir()
    draw(1000, label=1).save("new_photos/rex.jpg")
    unlabelled = (pets["split"] == "train") & (pets.index >= 12)
    listed = pets.drop(columns="attribute").assign(label=pets["label"].mask(unlabelled))
    listed.to_csv("pets/metadata.csv", index=False)
    namespace = {}
    for language, text in blocks:
        if "more_labels" in text:
            (path,) = re.findall(r"`(runs/\S+to_label.csv)`", page)
            table = pd.read_csv(path)
            table["label"] = (
                table["key"].str.removeprefix("./").map(pets.set_index("file")["label"])
            )
            table.to_csv(path, index=False)
        if language == "yaml":
            Path("pets.yaml").write_text(f"{text}model:\n  name: {tiny_clip}\n")
        elif language == "sh":
            assert cli(*shlex.split(text.replace("\\\n", ""))[3:]).error is None
        elif language == "python":
            exec(text, namespace)
    metrics = json.loads(Path("runs/pets/metrics.json").read_text())
    assert metrics["methods"]["balanced"]["pool"]["class_labels"] == 32
    assert pd.read_parquet("new.parquet").prediction.tolist() == ["dog"]
    assert namespace["table"].prediction.tolist() == [namespace["answer"]] == ["dog"]


def test_a_call_frees_its_encoder_without_the_collector(pets, tiny_clip, monkeypatch):
    towers, forward = [], ClipEncoder.forward
    monkeypatch.setattr(
        ClipEncoder, "forward", lambda self, x: towers.append(ref(self.tower)) or forward(self, x)
    )
    gc.disable()
    try:
        lightning_clip.embed("pets/test.0.png", model={"name": tiny_clip})
        assert [tower() for tower in towers] == [None]
    finally:
        gc.enable()
