"""Limits in the config: their verdict, and the exit status."""

import json
from pathlib import Path

import pandas as pd
import pytest

import lightning_clip
from lightning_clip.serving.operating_points import Abstention, Recall

NEVER_ANSWERS = Abstention(0.5, 0.5, "groups", 1e9)
GATE = ("--methods", "zero_shot", "--gate.methods", "resnet", "--data.prediction_columns", "resnet")


@pytest.fixture
def table(pets):
    """resnet is right, except on one of the four test images of cat/outdoors."""
    table = pets.assign(resnet=pets.label.mask(pets.file == "test.1.png", "dog"))
    table.to_csv("pets/metadata.csv", index=False)
    return table


@pytest.fixture
def run(cli, table):
    return lambda *words: cli("predict", "--config", "pets.yaml", *words)


def gate(folder="out"):
    return json.loads(Path(folder, "metrics.json").read_text())["gate"]


def test_the_verdict_is_everywhere_and_the_status_comes_after_the_results(run):
    done = run(*GATE, "--gate.min_worst_group", "0.8", "--gate.max_gap.recall", "0.25")
    assert done.error == 3
    assert [(c["value"], c["verdict"]) for c in gate()["checks"]] == [
        (0.75, "fail"),
        (0.25, "pass"),
    ]
    for text in (done.out, Path("out/report.html").read_text()):
        assert "Gate failed: 1 of 2 checks passed" in text
        assert "resnet: the worst group must be at least 80%. It is 75.0%" in text
    assert len(pd.read_parquet("out/predictions.parquet")) == 16
    assert Path("out/classifiers/zero_shot/classifier.json").exists()

    done = run(*GATE, "--gate.min_worst_group", "0.75")
    assert (done.error, gate()["passed"]) == (None, True)
    assert "Gate passed" in done.out
    done = run()
    assert (done.error, gate()) == (None, None)
    assert "Gate" not in done.out + Path("out/report.html").read_text()


def test_python_callers_read_the_verdict_and_a_saved_config_keeps_its_limits(table):
    limits = {"methods": ["resnet"], "max_gap": {"accuracy": 0.1}}
    options = {"methods": ["zero_shot"], "data": {"prediction_columns": ["resnet"]}}
    results = lightning_clip.predict("pets.yaml", gate=limits, **options)
    assert (results.passed, results.metrics["gate"]) == (False, gate())
    assert lightning_clip.predict("out/config.yaml").passed is False
    looser = {"max_gap": {"accuracy": 0.125}}
    assert lightning_clip.predict("out/config.yaml", gate=looser).passed is True
    assert lightning_clip.predict("out/config.yaml", gate={}).passed is None


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("methods balanced min_worst_group 90", "gate.min_worst_group: got 90; give a fraction"),
        ("methods balanced min_worst_group 90%", "gate.min_worst_group: got '90%'"),
        ("methods balanced min_worst_group nan", "got nan"),
        ("methods balanced min_worst_found_group 0", "above 0"),
        ("methods balanced max_gap.recall 1", "0.05 for 5 points"),
        ("methods balanced max_gap.recal 0.1", "Did you mean 'recall'"),
        ("methods balanced max_gap 0.1", "name the kind"),
        ("methods balanced", "no limit"),
        ("min_worst_group 0.9", "apply to nothing"),
        ("methods balance min_worst_group 0.9", "Did you mean 'balanced'"),
        ("methods dat min_worst_group 0.9", "neither in methods"),
        ("methods balanced min_worst_found_group 0.9", "report.find_groups"),
    ],
)
def test_a_mistake_in_the_limits_is_refused_before_any_work(run, words, cause):
    flags = [word if at % 2 else f"--gate.{word}" for at, word in enumerate(words.split())]
    assert cause in run(*flags, "--report.find_groups", "false").error
    assert not any(map(Path.exists, map(Path, ("cache", "out"))))


def test_a_method_that_fails_is_an_error_and_does_not_pass(run, monkeypatch):
    monkeypatch.setattr("lightning_clip.methods.balanced.Balanced.fit", lambda *_: 1 / 0)
    done = run("--gate.methods", "balanced", "--gate.min_worst_group", "0.01")
    assert "ZeroDivisionError" in done.error
    assert (gate()["passed"], gate()["checks"][0]["verdict"]) == (False, "not judged")


def test_the_limits_apply_to_what_the_saved_classifier_predicts(run):
    words = "--gate.methods=balanced", "--gate.min_worst_group=0.5", "--gate.max_gap.recall=0.9"
    assert run(*words).error is None
    done = run(*words, "--decisions.class_shares", "{cat: 1e-30, dog: 1e8}")
    assert set(lightning_clip.classify("out/classifiers/balanced", "pets").prediction) == {"dog"}
    assert (done.error, [check["value"] for check in gate()["checks"]]) == (3, [0, 0])
    assert "FAIL  balanced, at the given class shares: the worst group" in done.out
    for text in (" ".join(done.out.split()), Path("out/report.html").read_text()):
        assert "classifier of balanced, at the given class shares, falls to 0.0% on" in text


@pytest.mark.parametrize(
    ("kind", "point", "value"),
    [("recall.dog", Recall(0.5, 0.5, "groups", -1e9, 1), 0), ("max_error", NEVER_ANSWERS, 1)],
)
def test_a_recall_counts_and_abstaining_does_not(run, monkeypatch, kind, point, value):
    monkeypatch.setattr(type(point), "fit", lambda *_: point)
    words = f"--decisions.{kind} 0.5 --decisions.confidence 0.5 --gate.min_worst_group 0.5"
    done = run("--gate.methods", "balanced", *words.split())
    assert gate()["checks"][0]["value"] == value
    assert ("if it never abstained" if value else "at its operating point") in done.out


def test_a_limit_on_found_groups_makes_the_run_search(run):
    run(*GATE, "--gate.min_worst_found_group", "0.5")
    assert json.loads(Path("out/metrics.json").read_text())["found_groups"] is not None


def test_compare_judges_every_run_even_one_that_was_finished_before(cli, table):
    words = ("compare", "--config", "pets.yaml", *GATE, "--gate.min_worst_group")
    for _ in range(2):
        done = cli(*words, "0.8")
        assert done.error == 3
        assert "pets-seed0" in done.err.splitlines()[-1]
        assert Path("runs/compare/table.csv").exists()
    assert "finished already" in done.err
    assert cli(*words, "0.7").error is None


def test_other_commands_ignore_the_limits(cli, table):
    with Path("pets.yaml").open("a") as config:
        config.write("gate: {methods: [absent], min_worst_group: 1}")
    grid = ("--sweep.method", "linear_probe", "--sweep.grid", "{c: [1, 2]}")
    assert cli("sweep", "--config", "pets.yaml", *grid).error is None
