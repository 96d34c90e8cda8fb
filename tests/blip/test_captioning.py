"""Captioning inside the real pipeline."""

import os
import pickle
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from torch.nn.functional import normalize

from lightning_clip import pipeline
from lightning_clip.config.load import dump_config, load_config
from lightning_clip.config.run import Config
from lightning_clip.config.task import Task
from lightning_clip.embedding import preambles as auto
from lightning_clip.embedding.passes import Pass
from lightning_clip.methods.base import Prompts
from lightning_clip.methods.registry import make_method
from lightning_clip.models.blip import BlipCaptioner
from lightning_clip.models.from_open_clip import OpenClipBackbone
from lightning_clip.serving.classifier import Classifier
from lightning_clip.serving.classify import classify_images
from lightning_clip.utils.errors import UserError

AUTO = {"preambles": "auto", "auto_sample": 8}


def captions_of(config):
    methods = [make_method(name, {}) for name in config.methods]
    return pipeline.encode(config, methods, ["test"]).captions


def predictions(config):
    table = pd.read_parquet(config.output_dir / "predictions.parquet")
    return table.set_index("key").sort_index()


def test_captions_reach_the_results_and_a_saved_classifier_repeats_them(configure):
    config = configure(blip=AUTO)
    captions = pipeline.predict(config).run.data.captions
    table = predictions(config)
    assert table["caption"].str.startswith(captions.preambles[0]).all()
    assert table["caption"].nunique() > 2
    assert len(captions.completions) == sum(texts is not None for texts in captions.texts)

    classifier = Classifier.load(config.output_dir / "classifiers/blip_clip_caption")
    options = Config(cache_dir=Path("other"), trainer=config.trainer)
    again = classify_images(classifier, ["pets"], options).set_index("key")
    assert list(again["prediction"][table.index]) == list(table["blip_clip_caption"])


def test_only_missing_captions_are_made(configure, captioned, save_blip, tiny_blip):
    def cost(**changes):
        captioned.clear()
        captions_of(configure(**changes))
        return sum(captioned)

    assert cost(methods=["blip_clip_image"]) == 12, "no test image"
    assert cost() == 8
    moved = shutil.copytree(tiny_blip, Path("moved").resolve())
    free = {"model": str(moved), "max_words": None, "preambles": "A Photo of", "resolution": 32}
    assert cost(blip=free, task={"attributes": ["in", "out"]}) == 0
    for change in ({"resolution": 16}, {"beams": 2}, {"max_new_tokens": 2}):
        assert cost(blip=change) == 20
    assert cost(blip={"model": save_blip(1)}) == 20


@pytest.mark.parametrize(
    ("asked", "dtype"), [("auto", torch.float32), ("bf16-true", torch.bfloat16)]
)
def test_blip_runs_in_bf16_only_on_request_and_so_do_reruns(configure, monkeypatch, asked, dtype):
    monkeypatch.setattr("lightning_clip.embedding.hardware._has_native_bf16", lambda _: True)
    monkeypatch.setattr(
        OpenClipBackbone, "tolerates", property(lambda _: ["bf16-true"], lambda *_: None)
    )
    seen, see = [], BlipCaptioner.see
    monkeypatch.setattr(
        BlipCaptioner, "see", lambda self, x: seen.append(self.dtype) or see(self, x)
    )
    config = configure(trainer={"precision": asked})
    assert pipeline.predict(config).run.data.precision == "bf16-true"

    captions_of(load_config(config.output_dir / "config.yaml", {"cache_dir": "rerun"}))
    classifier = Classifier.load(config.output_dir / "classifiers/blip_clip_caption")
    classify_images(classifier, ["pets"], Config(cache_dir=Path("classify")))
    assert seen == [dtype] * 9  # three chunks each


def test_a_stopped_run_resumes(configure, captioned, monkeypatch):
    config, complete = configure(data={"batch_size": 4}), BlipCaptioner.complete

    def stop_at_the_third(self, pixels):
        completions = complete(self, pixels)
        if len(captioned) == 3:
            raise InterruptedError
        return completions

    monkeypatch.setattr(BlipCaptioner, "complete", stop_at_the_third)
    with pytest.raises(InterruptedError):
        captions_of(config)
    resumed = captions_of(config)
    assert sum(captioned) == 20 + 4
    assert resumed.texts == captions_of(configure(cache_dir="fresh")).texts


def test_two_devices_give_the_captions_of_one(configure):
    config = configure(blip=AUTO, cache_dir="two")
    Path("two.yaml").write_text(dump_config(config))
    command = [sys.executable, "-m", "lightning_clip", "predict", "--config", "two.yaml"]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    srun = os.environ | {"SLURM_STEP_NUM_TASKS": "2", "MASTER_PORT": port, "OMP_NUM_THREADS": "1"}
    srun["MASTER_ADDR"] = "127.0.0.1"
    tasks = [subprocess.Popen(command, env=srun | {"SLURM_PROCID": rank}) for rank in "01"]
    try:
        assert [task.wait(300) for task in tasks] == [0, 0]
    finally:
        for task in tasks:
            task.kill()
    files = Path("two/captions").rglob("*.parquet")
    assert {pq.read_metadata(file).num_rows for file in files} == {4, 6}  # halves of 8 and 12
    alone = captions_of(configure(blip=AUTO))
    assert list(predictions(config)["caption"]) == [texts[0] for texts in alone.texts[-8:]]


def test_captioning_can_be_sent_to_the_ranks_of_a_plain_process(configure, monkeypatch):
    expected, run = captions_of(configure()).texts, Pass.run
    monkeypatch.setattr(Pass, "run", lambda self: run(pickle.loads(pickle.dumps(self))))
    assert captions_of(configure(cache_dir="sent")).texts == expected


@pytest.mark.parametrize(
    ("blip", "message"),
    [
        ({"model": "nobody/no-such-blip"}, "Cannot get nobody/no-such-blip"),
        ({"model": "./pets"}, "pets has no config.json"),
        ({"preambles": ["a " * 17]}, "too long for local-dir:"),
        ({"preambles": ["a " * 34]}, r"too long for \S*blip"),
        ({"resolution": 20}, "multiple of 8"),
    ],
)
def test_mistakes_are_one_line(configure, blip, message):
    with pytest.raises(UserError, match=message) as caught:
        captions_of(configure(blip=blip))
    assert "\n" not in str(caught.value)


@pytest.fixture
def skewed():
    """400 train images of which 5% have the other class's scene, then 100 test images."""
    label = torch.arange(500) % 2
    scene = torch.where(torch.arange(500) % 40 < 2, 1 - label, label)
    axes = torch.eye(8)
    noise = 0.05 * torch.randn(500, 8, generator=torch.Generator().manual_seed(0))
    table = pd.DataFrame({"label": label, "unit": range(500)})  # it has no attribute to read
    table["split"] = ["train"] * 400 + ["test"] * 100
    prompts = Prompts(Task(classes=["a", "b"], attributes=["x", "y"]), lambda _: axes[2:4])
    embeddings = normalize(axes[label] + axes[2 + scene] + noise)
    return table, embeddings, prompts, scene


def test_auto_prefers_the_subject_to_a_scene_that_predicts_the_class_better(skewed):
    table, embeddings, prompts, scene = skewed
    sample = auto.draw_sample(Config(), table, torch.arange(500), embeddings, prompts)
    assert sample.rows.max() < 400
    labels = sample.pool.labels
    subject = torch.where(torch.arange(len(labels)) % 7 == 0, 1 - labels, labels)  # 14% wrong
    axes = torch.eye(8)
    merits = [auto.merit(prompts, sample, axes[c]) for c in (subject, 4 + scene[sample.rows])]
    assert merits[0] > merits[1] + 0.1

    one_unit = replace(sample, pool=replace(sample.pool, units=torch.zeros_like(labels)))
    assert auto.merit(prompts, one_unit, axes[subject]) == 0


def test_auto_never_reads_the_scored_split(skewed):
    table, embeddings, prompts, _ = skewed
    config = Config(data={"evaluate": "train"})
    with pytest.raises(UserError, match="needs labelled images in train or val"):
        auto.draw_sample(config, table, torch.arange(500), embeddings, prompts)
