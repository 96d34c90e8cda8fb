import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as sk

from lightning_clip.config.task import Task
from lightning_clip.metrics.audit import check_audit
from lightning_clip.metrics.breakdown import Groups
from lightning_clip.metrics.evaluate import evaluate
from lightning_clip.utils.errors import UserError


def answers(run, method="zero_shot"):
    table = run.data.table[run.data.table["split"] == "test"].reset_index(drop=True)
    predicted = run.scores[method].argmax(1).numpy()
    return table.assign(predicted=predicted, right=predicted == table["label"])


def blank(column, where):
    return lambda table: table.assign(**{column: table[column].mask(where(table), -1)})


def test_every_figure_matches_scikit_learn(make_run):
    run = make_run(classes="abc")
    run.scores["zero_shot"] = run.scores["zero_shot"].round()  # ties
    found, table = evaluate(run)["methods"]["zero_shot"], answers(run)
    scores = run.scores["zero_shot"].numpy()
    by_group = table.groupby(["label", "attribute"])["right"].mean()
    assert found["worst_group"] == pytest.approx(by_group.min())
    assert found["worst_group_name"] == "a/outdoors"
    assert found["mean"] == pytest.approx(sk.accuracy_score(table["label"], table["predicted"]))
    assert found["mean_of_groups"] == pytest.approx(by_group.mean())
    assert found["train_weighted_mean"] == pytest.approx(np.average(by_group, weights=range(1, 7)))
    assert found["confusion"] == sk.confusion_matrix(table["label"], table["predicted"]).tolist()
    for y, name in enumerate("abc"):
        margin = scores[:, y] - np.delete(scores, y, axis=1).max(1)
        parts = [(found["classes"][name], table)]
        for a, attribute in enumerate(run.data.task.attributes):
            parts.append((found["groups"][f"{name}/{attribute}"], table[table["attribute"] == a]))
        for figures, rows in parts:
            truth, said = rows["label"] == y, rows["predicted"] == y
            assert figures["precision"] == pytest.approx(sk.precision_score(truth, said))
            assert figures["recall"] == pytest.approx(sk.recall_score(truth, said))
            assert figures["auroc"] == pytest.approx(sk.roc_auc_score(truth, margin[rows.index]))


def test_train_weighted_mean_of_a_worked_example():
    task = Task(classes=["a", "b"], attributes=["x", "y"])
    groups = Groups([0, 0, 0, 1, 1], [0, 1, 1, 0, 1], task, [[6, 1], [1, 2]])
    correct = np.array([True, True, False, False, True])
    assert groups.accuracies(correct) == {"a/x": 1, "a/y": 0.5, "b/x": 0, "b/y": 1}
    found = groups.summary(correct)
    assert (found["worst_group"], found["mean"]) == (0, 0.6)
    assert found["train_weighted_mean"] == pytest.approx(0.85)


def test_methods_state_their_labels_and_paired_gains(make_run):
    run = make_run(edit=blank("attribute", lambda t: t.index < 10))
    methods = evaluate(run)["methods"]
    pool = {"splits": ["train"], "images": 40, "class_labels": 40, "attribute_labels": 30}
    assert methods["fixer"]["pool"] == pool
    assert methods["zero_shot"]["pool"]["images"] == 0
    gain, loss = methods["fixer"]["versus"]["zero_shot"], methods["zero_shot"]["versus"]["fixer"]
    low, high = gain["worst_group_interval"]
    assert 0.4 < low < gain["worst_group"] < high
    assert loss["worst_group_interval"] == [-high, -low]
    assert loss["mean"] == methods["zero_shot"]["mean"] - methods["fixer"]["mean"]


def test_blank_labels_are_not_scored_and_blank_attributes_stay_in_view(make_run):
    def edit(table):
        table.loc[100:149, "label"], table.loc[140:199, "attribute"] = -1, -1
        return table

    run = make_run(edit=edit)
    run.scores["fixer"][110:160] *= -1  # the labelled rows without an attribute
    metrics, table = evaluate(run), answers(run, "fixer").query("label >= 0")
    found = metrics["methods"]["fixer"]
    counts = {"read": 600, "scored": 550, "unlabelled": 50, "blank_attribute": 50}
    assert counts.items() <= metrics["samples"].items()
    assert sum(group["count"] for group in found["groups"].values()) == 550
    assert found["mean"] == pytest.approx(table["right"].mean())
    assert found["groups"]["cat/(blank)"]["accuracy"] < 0.2 < 0.9 < found["worst_group"]


def test_a_class_with_only_blank_attributes_can_be_the_worst(make_run):
    run = make_run(edit=blank("attribute", lambda t: t["label"] == 1))
    run.scores["fixer"][:, 1] = -torch.inf
    found = evaluate(run)["methods"]["fixer"]
    assert (found["worst_group"], found["worst_group_name"]) == (0, "dog/(blank)")
    assert found["groups"]["dog/indoors"]["accuracy"] is None
    json.dumps(found, allow_nan=False)


@pytest.mark.parametrize(
    ("options", "column", "names"),
    [
        ({"attributes": ()}, "label", ["cat", "dog"]),
        ({"edit": lambda table: table.assign(attribute=-1)}, "label", ["cat", "dog"]),
        ({"task": {"worst_over": "attributes"}}, "attribute", ["indoors", "outdoors"]),
    ],
)
def test_groups_may_be_classes_or_attributes(make_run, options, column, names):
    run = make_run(**options)
    found, want = (
        evaluate(run)["methods"]["zero_shot"],
        answers(run).groupby(column)["right"].mean(),
    )
    weights = run.data.train_counts.sum(1 if column == "label" else 0)
    assert list(found["groups"]) == names
    assert [group["accuracy"] for group in found["groups"].values()] == pytest.approx(list(want))
    assert found["worst_group"] == pytest.approx(want.min())
    assert found["train_weighted_mean"] == pytest.approx(np.average(want, weights=weights))


def test_names_with_slashes_do_not_merge_groups(make_run):
    groups = evaluate(make_run(classes=["a", "a/b"], attributes=["b/c", "c"]))["groups"]
    assert (len(groups), sum(group["count"] for group in groups.values())) == (4, 600)


def test_units_widen_intervals_and_make_groups_small(make_run):
    plain = evaluate(make_run())
    units = evaluate(make_run(edit=lambda table: table.assign(unit=table.index // 80)))
    widths = [np.ptp(m["methods"]["zero_shot"]["worst_group_interval"]) for m in (plain, units)]
    assert widths[1] > 1.5 * widths[0]
    assert [m["groups"]["cat/indoors"]["small"] for m in (plain, units)] == [False, True]


def test_audit_matches_a_recount(make_run):
    run = make_run(report={"audit": ["site", "camera"]})
    audit, table = evaluate(run)["audit"], answers(run)
    table["site"] = table["site"].replace("", "(blank)")
    table["label"] = np.array(run.data.task.classes)[table["label"]]
    table["attribute"] = np.array(run.data.task.attributes)[table["attribute"]]
    crossings = [entry["columns"] for entry in audit]
    assert all(c in crossings for c in (["site"], ["site", "camera"], ["label", "camera"]))
    for entry in audit:
        want = table["right"].groupby(table[entry["columns"]].agg("/".join, axis=1)).mean()
        found = entry["methods"]["zero_shot"]
        assert {k: v["accuracy"] for k, v in found["groups"].items()} == pytest.approx(dict(want))
        assert found["worst_group"] == pytest.approx(want.min())


@pytest.mark.parametrize(("column", "message"), [("sight", "mean 'site'"), ("id", "2,100 values")])
def test_audit_refuses_a_column_that_it_cannot_use(make_run, column, message):
    run = make_run(size=2100, edit=lambda t: t.assign(id=t["key"]), report={"audit": [column]})
    with pytest.raises(UserError, match=message):
        check_audit(run.config, run.data.table, {})


def test_only_the_evaluated_split_counts_as_skipped(make_run):
    run = make_run()
    skipped = pd.DataFrame({"key": ["a", "b", "c"], "split": ["test", "train", "test"]})
    run = replace(run, data=replace(run.data, skipped=skipped))
    assert evaluate(run)["samples"]["skipped"] == 2


def test_fine_grained_accuracies_match_a_recount(make_run):
    species = {"cat": [f"Cat {i}" for i in range(4)], "dog": [f"Dog {i}" for i in range(4)]}
    places = {"indoors": ["hall", "den"]}

    def edit(table):
        subclass = np.where(table["label"], "dog_", "cat_") + (table.index % 4).astype(str)
        table = table.assign(
            subclass=subclass, subattribute=np.where(table["attribute"], "", "den")
        )
        table.loc[100:102, "subclass"] = ["", "wolf", "wolf"]
        return table

    words = {"subclasses": species, "subattributes": places, "attribute_prompts": ["{attribute}"]}
    run = make_run(edit=edit, task=words)
    found, table, prompts = evaluate(run)["fine_grained"], answers(run), run.data.prompts
    images = run.data.embeddings[40:]
    scores = (images @ prompts.subclasses.embeddings.T).numpy()
    listed = ~table["subclass"].isin(["", "wolf"])
    truth = (table["label"] * 4 + table.index % 4)[listed]
    for k in (1, 5):
        hits = sk.top_k_accuracy_score(truth, scores[listed], k=k, normalize=False)
        assert found[f"subclass_top{k}"]["mean"] == pytest.approx(hits / 599)
    assert found["subclass_top1"]["unlisted"] == 2

    place = (images @ prompts.subattributes.embeddings.T).argmax(1).numpy()  # hall, den, outdoors
    right = {
        "subclass_binarized": scores.argmax(1) // 4 == table["label"],
        "attribute": (images @ prompts.attributes.T).argmax(1).numpy() == table["attribute"],
        "subattribute_top1": place == table["attribute"] + 1,
        "subattribute_binarized": place // 2 == table["attribute"],
    }
    for name, hits in right.items():
        worst = hits.groupby([table["label"], table["attribute"]]).mean().min()
        assert found[name]["worst_group"] == pytest.approx(worst)
        assert found[name]["mean"] == pytest.approx(hits.mean())


def test_prompt_sets_are_scored_with_their_spread(make_run):
    sets = {"bare": ["{class}"], "own": {"cat": ["a kitten"], "dog": ["a puppy"]}}
    run = make_run(task={"prompt_sets": sets})
    found, table, want = evaluate(run)["prompt_sets"], answers(run), {}
    for name, texts in {
        "class_prompts": ["a photo of a cat.", "a photo of a dog."],
        "bare": ["cat", "dog"],
        "own": ["a kitten", "a puppy"],
    }.items():
        said = (run.data.embeddings[40:] @ run.data.prompts.embed(texts).T).argmax(1).numpy()
        right = said == table["label"]
        want[name] = right.groupby([table["label"], table["attribute"]]).mean().min()
    assert {name: s["worst_group"] for name, s in found["sets"].items()} == pytest.approx(want)
    assert found["spread"]["worst_group"] == pytest.approx(np.ptp(list(want.values())))


def test_audit_finds_a_column_in_any_case(make_run):
    lower, upper = (make_run(report={"audit": [name]}) for name in ("site", "SITE"))
    check_audit(upper.config, upper.data.table, {})
    assert evaluate(upper)["audit"][0]["methods"] == evaluate(lower)["audit"][0]["methods"]
