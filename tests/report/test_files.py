import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch

from lightning_clip.embedding.encoded import Captions
from lightning_clip.metrics.evaluate import evaluate
from lightning_clip.report import results as predictions
from lightning_clip.report.results import write_results

SHAPES = {
    "plain": {},
    "62 classes": {
        "classes": [f"a rather long name for class {i}" for i in range(62)],
        "attributes": "vwxyz",
        "report": {"audit": ["site"]},
    },
    "no attribute": {"attributes": ()},
    "over attributes": {"task": {"worst_over": "attributes", "prompt_sets": {"x": ["{class}"]}}},
    "no labels": {"edit": lambda table: table.assign(label=-1)},
    "one image": {"size": 1},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_of_task_is_written_and_printed(make_run, printed, tmp_path, shape):
    run = make_run(**SHAPES[shape])
    metrics = evaluate(run)
    write_results(run, metrics, tmp_path)
    assert json.loads((tmp_path / "metrics.json").read_text()) == metrics
    assert len(pd.read_parquet(tmp_path / "predictions.parquet")) == metrics["samples"]["read"]
    assert "fixer" in (tmp_path / "report.html").read_text(encoding="utf-8")
    *lines, last = printed(run).splitlines()
    assert max(len(line) for line in lines if str(tmp_path) not in line) <= 80
    assert len(lines) < 70
    assert last == f"Results: {run.config.output_dir} (report.html contains some of your images)"


def test_long_group_names_do_not_fold_the_methods_names(make_run, printed):
    run = make_run(**SHAPES["62 classes"])
    for named in (run.methods, run.scores):
        named["blip_clip_caption"] = named.pop("fixer")
    assert "\nblip_clip_caption " in printed(run)


def test_predictions_recount_to_the_metrics(make_run, monkeypatch, tmp_path):
    monkeypatch.setattr(predictions, "BATCH", 256)
    run = make_run(edit=lambda t: t.assign(label=t["label"].mask(t.index == 41, -1)))
    texts = [None if row < 400 else [f"first {row}", f"second {row}"] for row in range(640)]
    run = replace(run, data=replace(run.data, captions=Captions(["a", "b"], texts, torch.empty(0))))
    metrics = evaluate(run)
    write_results(run, metrics, tmp_path)
    table = pd.read_parquet(tmp_path / "predictions.parquet")
    assert pq.read_schema(tmp_path / "predictions.parquet").metadata[b"format_version"] == b"1"
    assert table["key"].tolist() == run.data.table["key"][40:].tolist()
    assert table.index[table["label"].isna()].tolist() == [1]
    assert table[["caption", "caption_2"]].iloc[-1].tolist() == ["first 639", "second 639"]
    assert table["caption"].isna().sum() == 360
    np.testing.assert_array_equal(table[["fixer:cat", "fixer:dog"]], run.scores["fixer"])
    for name, result in metrics["methods"].items():
        right = (table[name] == table["label"]).groupby(table["label"] + "/" + table["attribute"])
        found = {group: figures["accuracy"] for group, figures in result["groups"].items()}
        assert found == pytest.approx(dict(right.mean()))


def test_the_table_groups_methods_by_labels_and_pool(make_run, printed):
    run = make_run(report={"images": False})
    text, result = printed(run), evaluate(run)["methods"]["fixer"]
    lines = [line.split() for line in text.splitlines()]
    start = lines.index(["none"])
    assert [line[0] for line in lines[start + 1 : start + 4]] == [
        "zero_shot",
        "class+attribute;",
        "fixer",
    ]
    assert lines[start + 3][1] == f"{100 * result['worst_group']:.1f}"
    assert "The worst group of zero_shot is 'cat/outdoors'." in text
    assert text.endswith("contains none of your images)\n")


def test_the_table_admits_noise(make_run, printed):
    text = printed(make_run(**SHAPES["62 classes"]))
    assert "No group is distinguishably worst" in text
    assert "* Under 50 images" in text


def test_names_stay_text_on_any_console(make_run, printed):
    run = make_run(classes=["[/red]:cat:", "猫\x1b[2J"], attributes=["é", "[bold]"])
    text = printed(run, encoding="cp1252")
    assert all(part in text for part in ("[/red]:cat:", "\\u732b\\x1b[2J", "é", "[bold]"))
    assert "\x1b" not in text
