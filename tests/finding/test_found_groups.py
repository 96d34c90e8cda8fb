"""Planted groups must be found, chance must find none, and the figures must be true."""

import json
import zlib
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binomtest
from torch.nn.functional import normalize, one_hot

from lightning_clip import pipeline
from lightning_clip.config.run import Config
from lightning_clip.config.task import Task
from lightning_clip.embedding.encoded import Encoded, Run
from lightning_clip.finding import search
from lightning_clip.finding.found import find_groups, with_found
from lightning_clip.methods.base import Prompts
from lightning_clip.metrics.evaluate import evaluate
from lightning_clip.report.results import write_predictions

WIDTH = 24


def embed(texts):
    rows = [np.random.default_rng(zlib.crc32(text.encode())).normal(size=WIDTH) for text in texts]
    return normalize(torch.tensor(np.array(rows), dtype=torch.float32), dim=1)


def planted(
    size=900,
    classes=2,
    shares=(0.5, 0.5),  # of the hidden values: for all classes, or a row for each
    accuracy=lambda label, value: np.where((label == 0) & (value == 1), 0.5, 0.95),
    gap=9.0,
    seed=0,
    edit=lambda table: table,
    **report,
):
    """A run of one prediction column, on images with a hidden `value`."""
    rng = np.random.default_rng(seed)
    label = np.arange(size) % classes
    shares = np.broadcast_to(shares, (classes, np.shape(shares)[-1]))
    value = (rng.random(size)[:, None] > shares.cumsum(1)[label]).sum(1)
    points = rng.normal(size=(size, WIDTH))
    points[:, 8:] += 1.5 * rng.normal(size=(classes, WIDTH - 8))[label]
    points[np.arange(size), value] += gap / 2**0.5
    columns = {"label": label, "attribute": -1, "split": "test", "unit": np.arange(size)}
    table = pd.DataFrame(columns | {"key": [f"{row}.jpg" for row in range(size)], "value": value})
    table["answer"] = np.where(
        rng.random(size) < accuracy(label, value), label, (label + 1) % classes
    )
    table = edit(table)
    task = Task(classes=[f"class{number}" for number in range(classes)])
    embeddings = normalize(torch.from_numpy(points).float() + 3, dim=1)
    data = Encoded(table, embeddings, Prompts(task, embed), np.ones((classes, 1)))
    answers = torch.tensor(table["answer"][table["split"] == "test"].to_numpy())
    config = Config(task=task, seed=seed, report=report)
    return Run(config, data, {}, {"net": one_hot(answers, classes).float()})


def measured(run):
    found = find_groups(run)
    return found, with_found(evaluate(run), run, found)


def overlap_of_worst(run, label, value):
    """The IoU of the reported worst group with a planted one."""
    found, metrics = measured(run)
    table = run.data.table.iloc[run.rows.numpy()]
    true = ((table["label"] == label) & (table["value"] == value)).to_numpy()
    worst = found.index == found.names.index(metrics["methods"]["net"]["worst_found_group_name"])
    return (true & worst).sum() / (true | worst).sum()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "shares",
    [(0.5, 0.5), [(0.9, 0.1), (0.1, 0.9)], (0.25, 0.25, 0.25, 0.25), [(0.8, 0.2), (1, 0)]],
    ids=["as common in each class", "rare", "four values", "in one class only"],
)
def test_the_worst_found_group_is_the_planted_one(shares, seed):
    assert overlap_of_worst(planted(shares=shares, seed=seed), 0, 1) > 0.95


def test_the_figures_are_those_of_the_groups_rows():
    def blanks(table):
        return table.assign(label=table["label"].mask(table.index % 7 == 0, -1))

    run = planted(edit=blanks)
    found, metrics = measured(run)
    table, result = run.data.table, metrics["methods"]["net"]
    assert json.loads(json.dumps(metrics, allow_nan=False))["found_on"]
    assert ((found.index == -1) == (table["label"] == -1)).all()
    assert len(set(found.names)) == 4 and len(set(found.looks)) == 2
    for group, name in enumerate(found.names):
        own, figures = table[found.index == group], result["found_groups"][name]
        hits = int((own["answer"] == own["label"]).sum())
        assert figures["accuracy"] == pytest.approx(hits / len(own))
        assert figures["interval"] == pytest.approx(
            binomtest(hits, len(own)).proportion_ci(), abs=1e-3
        )
        assert figures["clearly_worse"] == (figures["accuracy"] < 0.7)
        assert metrics["found_groups"][name]["count"] == len(own)
        assert {metrics["found_groups"][name]["class"]} == {f"class{y}" for y in own["label"]}
        assert found.examples[group] and set(found.examples[group]) <= set(own.index)
    lowest = min(group["accuracy"] for group in result["found_groups"].values())
    assert result["worst_found_group"] == lowest


def test_one_set_of_groups_serves_every_method():
    run = planted(shares=(0.25, 0.25, 0.25, 0.25), size=1600)
    table = run.data.table
    fails = (table["label"] == 1) & (table["value"] == 3)
    other = one_hot(torch.tensor(table["label"].mask(fails, 0).to_numpy())).float()
    constant = one_hot(torch.zeros(len(table), dtype=torch.long), 2).float()
    run = replace(run, scores={"constant": constant} | run.scores | {"other": other})
    assert overlap_of_worst(run, 0, 1) > 0.95
    methods = measured(run)[1]["methods"]
    assert methods["other"]["worst_found_group"] < 0.03
    assert not any(group["clearly_worse"] for group in methods["constant"]["found_groups"].values())
    paired = methods["net"]["versus"]["other"]
    assert 0.3 < paired["worst_found_group_interval"][0] < paired["worst_found_group"] < 0.6


def test_errors_near_the_class_boundary_are_no_group():
    run = planted(gap=0)
    labels = torch.tensor(run.data.table["label"].to_numpy())
    wrong = run.data.embeddings[:, 3] > run.data.embeddings[:, 3].quantile(0.8)
    found, metrics = measured(replace(run, scores={"net": one_hot(labels ^ wrong).float()}))
    assert found.names == [] and metrics["found_groups"] == {}
    assert (
        metrics["methods"]["net"]["worst_found_group"] == metrics["methods"]["net"]["worst_group"]
    )


def test_wrong_labels_are_no_group():
    def mislabel(table):
        return table.assign(label=(table["label"] + (table.index % 5 == 0)) % 2)

    run = planted(gap=0, accuracy=lambda label, value: 1, edit=mislabel)
    assert find_groups(run).names == []


def test_random_errors_raise_few_alarms_and_intervals_cover_the_truth():
    alarms, covered = [], []
    for seed in range(40):
        run = planted(size=300, accuracy=lambda label, value: 0.7, seed=seed)
        groups = measured(run)[1]["methods"]["net"]["found_groups"].values()
        alarms.append(any(group["clearly_worse"] for group in groups))
        covered += [group["interval"][0] <= 0.7 <= group["interval"][1] for group in groups]
    assert len(covered) > 120 and np.mean(covered) > 0.92 and sum(alarms) <= 2


def test_no_image_is_sorted_by_a_rule_that_saw_it_or_its_unit(monkeypatch):
    """Each rule is marked: it puts the images that it learnt from on the wrong side."""
    run = planted(edit=lambda table: table.assign(unit=table.index // 3))
    honest, lessons = search.clusters, []

    def marked(points, labels, taught, *others):
        lessons.append(set(run.data.table["unit"][taught.numpy()]))
        found = honest(points, labels, taught, *others) if len(points) == 900 else []
        for sides, _ in found:
            sides[taught[:25]] ^= 1
        return found

    monkeypatch.setattr(search, "clusters", marked)
    assert overlap_of_worst(run, 0, 1) == 1
    assert all(sum(unit in lesson for lesson in lessons[:3]) == 2 for unit in range(300))


def test_train_helps_a_small_test_split_and_is_not_measured():
    def split(table):
        return table.assign(split=np.where(table.index < 80, "test", "train"))

    def accuracy(label, value):
        return np.where((label == 0) & (value == 1), 0, 1)

    run = planted(shares=(0.75, 0.25), gap=6, accuracy=accuracy, edit=split)
    assert overlap_of_worst(run, 0, 1) == 1
    assert len(find_groups(run).index) == 80


def test_an_unlabelled_train_split_changes_nothing():
    def split(table):
        is_train = table.index >= 600
        return table.assign(
            split=np.where(is_train, "train", "test"), label=table["label"].mask(is_train, -1)
        )

    assert overlap_of_worst(planted(edit=split), 0, 1) > 0.95


def test_200_classes_give_few_groups_and_wider_intervals():
    def accuracy(label, value):
        return np.where((label % 10 == 3) & (value == 1), 0.02, 0.98)

    run = planted(size=200 * 50, classes=200, accuracy=accuracy)
    found, metrics = measured(run)
    assert len(found.names) == search.MAX_GROUPS
    assert {label % 10 for label in found.labels} == {3}
    for group in metrics["methods"]["net"]["found_groups"].values():
        plain = binomtest(round(group["accuracy"] * group["count"]), group["count"]).proportion_ci()
        assert np.ptp(group["interval"]) > 1.3 * np.ptp(plain)


@pytest.mark.parametrize("size,classes", [(1, 2), (8, 2), (31, 2), (45, 3), (60, 60), (400, 200)])
def test_tiny_data_finds_nothing_quietly(size, classes, recwarn):
    found, metrics = measured(planted(size, classes, accuracy=lambda label, value: 0.8))
    assert metrics["found_groups"] == {} and (found.index == -1).all() and not recwarn


@pytest.mark.parametrize("units", [1, 2, 3])
def test_images_of_very_few_units_raise_no_alarm(units):
    run = planted(edit=lambda table: table.assign(unit=table.index % units))
    groups = measured(run)[1]["methods"]["net"]["found_groups"]
    assert not any(group["clearly_worse"] for group in groups.values())


def test_identical_images_form_no_group():
    run = planted()
    data = replace(run.data, embeddings=run.data.embeddings[:1].repeat(900, 1))
    assert find_groups(replace(run, data=data)).names == []


def test_a_search_runs_without_an_attribute_or_on_request():
    def known(table):
        return table.assign(attribute=table["value"])

    assert find_groups(planted(edit=known)) is None
    assert find_groups(planted(edit=known, find_groups=True)).names
    assert find_groups(planted(find_groups=False)) is None
    assert find_groups(planted(edit=lambda table: table.assign(label=-1))) is None


def test_a_failed_search_keeps_the_results(monkeypatch, caplog):
    run = planted()
    monkeypatch.setattr(search, "clusters", lambda *_: 1 / 0)
    monkeypatch.setattr(pipeline.log, "propagate", True)
    found, metrics = pipeline.with_groups(run, evaluate(run))
    assert found is None and metrics == evaluate(run) | {"found_groups": None, "found_on": None}
    assert "division by zero" in caplog.text


def test_who_is_in_a_group_is_written_but_not_shared(tmp_path):
    run = planted()
    found = find_groups(run)
    write_predictions(run, tmp_path / "own.parquet", found=found)
    write_predictions(run, tmp_path / "shared.parquet", anonymous=True, found=found)
    column = pd.read_parquet(tmp_path / "own.parquet")["found_group"]
    assert column.tolist() == [found.names[group] for group in found.index]
    assert "found_group" not in pd.read_parquet(tmp_path / "shared.parquet")
