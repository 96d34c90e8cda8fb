"""Which limits pass, on made-up scores."""

import numpy as np
import pytest

from lightning_clip.config.gate import GateConfig
from lightning_clip.finding.found import Found, with_found
from lightning_clip.metrics.evaluate import evaluate
from lightning_clip.metrics.gate import judge
from lightning_clip.report.gate import verdict
from lightning_clip.report.page import render

EASY = {"min_worst_group": 0.01, "min_worst_found_group": 0.01, "max_gap": {"recall": 0.99}}


def checks(metrics, method="fixer", **limits):
    gate = judge(GateConfig(methods=[method], **limits), metrics)
    assert gate["passed"] == all(check["verdict"] == "pass" for check in gate["checks"])
    return gate["checks"]


def verdicts(*given, **limits):
    return [check["verdict"] for check in checks(*given, **limits)]


def scored(run, method):
    table = run.data.table[40:]
    return table.assign(right=run.scores[method].argmax(1).numpy() == table["label"])


@pytest.mark.parametrize("method", ["fixer", "zero_shot"])
def test_verdicts_turn_where_a_plain_count_says(make_run, method):
    run = make_run()
    metrics, table = evaluate(run), scored(run, method)
    recall = table.groupby(["label", "attribute"])["right"].mean().unstack()
    worst, gap = recall.min(axis=None), (recall[0] - recall[1]).abs().max()
    accuracy = np.ptp(table.groupby("attribute")["right"].mean())
    for step, expected in ((0, "pass"), (1e-6, "fail")):
        gaps = {
            "recall": gap - step,
            "false_positive_rate": gap - step,
            "accuracy": accuracy - step,
        }
        found = verdicts(metrics, method, min_worst_group=worst + step, max_gap=gaps)
        assert found == [expected] * 4


def test_a_surer_gap_does_not_hide_one_that_is_over_the_limit(make_run):
    def few(table):  # a third camera has five images, all of the group that zero_shot fails in
        rows = table[40:].query("label == 0 and attribute == 1").index[:5]
        return table.assign(camera=np.where(table.index.isin(rows), "rare", "usual"))

    metrics = evaluate(make_run(edit=few, report={"audit": ["camera"]}))
    largest = metrics["methods"]["zero_shot"]["largest_gaps"]["accuracy"]
    assert largest["column"] == "attribute"
    (check,) = checks(metrics, "zero_shot", max_gap={"accuracy": largest["gap"] + 0.001})
    assert (check["verdict"], check["where"]) == ("fail", "camera 'usual' against 'rare'")


@pytest.mark.parametrize(
    "edit",
    [
        lambda table: table.assign(label=-1),
        lambda table: table.assign(attribute=-1),
        lambda table: table.assign(attribute=0),
    ],
    ids=["no labels", "no attribute", "one attribute"],
)
@pytest.mark.parametrize("over", ["groups", "attributes"])
def test_what_cannot_be_judged_does_not_pass(make_run, edit, over):
    run = make_run(edit=edit, task={"worst_over": over})
    metrics = with_found(evaluate(run), run, None)
    assert verdicts(metrics, **EASY, allow_empty_groups=True) == ["not judged"] * 3
    metrics["gate"] = judge(GateConfig(methods=["fixer"], **EASY), metrics)
    assert render(run, metrics, images=False).count("Not judged") == 3


def test_classes_that_each_have_one_attribute_are_no_groups(make_run):
    metrics = evaluate(make_run(edit=lambda table: table.assign(attribute=table["label"])))
    assert verdicts(metrics, min_worst_group=0.01, allow_empty_groups=True) == ["not judged"]


def test_an_empty_group_must_be_allowed(make_run):
    metrics = evaluate(make_run(edit=lambda t: t.assign(attribute=t["attribute"] * t["label"])))
    (check,) = checks(metrics, min_worst_group=0.5)
    assert (check["verdict"], "'cat/outdoors'" in check["reason"]) == ("not judged", True)
    assert verdicts(metrics, min_worst_group=0.5, allow_empty_groups=True) == ["pass"]
    assert verdicts(metrics, "zero_shot", min_worst_group=1) == ["fail"]


def test_a_gap_does_not_pass_while_a_class_or_a_column_is_unmeasured(make_run):
    one_cat = make_run(edit=lambda t: t.assign(attribute=t["attribute"] * t["label"]))
    one_camera = make_run(edit=lambda t: t.assign(camera="old"), report={"audit": ["camera"]})
    for run, lacking in ((one_cat, "'attribute, for cat'"), (one_camera, "'camera'")):
        (check,) = checks(metrics := evaluate(run), max_gap={"recall": 0.5})
        assert (check["verdict"], lacking in check["reason"]) == ("not judged", True)
        assert verdicts(metrics, max_gap={"recall": 0.5}, allow_empty_groups=True) == ["pass"]


def test_a_method_that_is_absent_or_unsaved_does_not_pass(make_run):
    metrics = evaluate(make_run())
    assert verdicts(metrics, "dat", **EASY) == ["not judged"] * 3
    assert verdicts(metrics | {"failures": {"fixer": "unsaved"}}, **EASY) == ["not judged"] * 3


def test_found_groups_are_judged_only_if_there_are_some(make_run):
    run = make_run()
    table = scored(run, "zero_shot")
    index = np.where(table["label"] == 0, table["attribute"], -1)
    found = Found(
        ["cat/in", "cat/out"], index, [0, 0], [[], []], [("in", "out"), ("out", "in")], ""
    )
    metrics = with_found(evaluate(run), run, found)
    (check,) = checks(metrics, "zero_shot", min_worst_found_group=0.5)
    assert (check["verdict"], check["where"]) == ("fail", "cat/out")
    assert check["value"] == pytest.approx(table["right"][index == 1].mean())
    assert verdicts(metrics, min_worst_found_group=0.5) == ["pass"]
    metrics = with_found(evaluate(run), run, Found([], np.full_like(index, -1), [], [], [], ""))
    assert verdicts(metrics, min_worst_found_group=0.5) == ["not judged"]


def test_names_stay_text_and_a_near_miss_shows_as_one(make_run):
    run = make_run(classes=("<i>cat", "<i>dog"))
    metrics = evaluate(run)
    metrics["methods"]["fixer"]["worst_group"] = 0.89996
    metrics["gate"] = judge(GateConfig(methods=["fixer"], min_worst_group=0.9), metrics)
    assert "at least 90%. It is 89.996%" in verdict(metrics).lines[0][1]
    assert "in &lt;i&gt;" in render(run, metrics, images=False).partition('id="gate"')[2][:500]
