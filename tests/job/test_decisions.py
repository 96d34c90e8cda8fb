"""Probabilities, class shares and operating points, from the config to every way of classifying."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import lightning_clip
from lightning_clip import UserError
from lightning_clip.config.run import Config
from lightning_clip.methods.balanced import Balanced

SAVED = "out/classifiers/balanced"
RECALL = ("--decisions.recall.dog", "0.5", "--decisions.confidence", "0.8")  # 3 images a group
PROBABILITIES = ["probability:cat", "probability:dog"]


def result(name="balanced"):
    return json.loads(Path("out/metrics.json").read_text())["methods"][name]


def served(table, **options):
    """The test images' table, on which `classify` and `Predictor` agree."""
    files = [f"pets/{name}" for name in sorted(table.file[table.split == "test"])]
    options |= {"trainer": {"accelerator": "cpu"}}
    found = lightning_clip.classify(SAVED, files, **options).drop(columns="key")
    pd.testing.assert_frame_equal(
        lightning_clip.Predictor.load(SAVED, **options)(files), found, atol=1e-3, check_exact=False
    )
    return found


@pytest.fixture
def noisy(tiny_clip):
    """Embeddings with a weak class, and a `fit` on the first 1,200."""
    random = np.random.default_rng(0)
    labels, attributes = random.integers(0, 2, (2, 3000))
    rows = random.normal(size=(3000, 16)) + 5
    rows[:, 0] += 2.8 * labels
    task = {"classes": ["cat", "dog"], "attributes": ["in", "out"]}

    def fit(method="balanced", **decisions):
        given = rows[:1200], labels[:1200], attributes[:1200]
        return lightning_clip.fit(
            method, *given, task=task, model={"name": tiny_clip}, decisions=decisions
        )

    return fit, rows[1200:], np.array(task["classes"])[labels[1200:]]


def test_a_plain_run_gives_probabilities_that_agree_with_its_predictions(predict, pets):
    run, table = predict(), served(pets)
    assert list(table)[:5] == ["prediction", *PROBABILITIES, "score:cat", "score:dog"]
    assert list(table.prediction) == list(run.balanced)
    assert list(table[PROBABILITIES].idxmax(axis=1)) == list("probability:" + table.prediction)
    np.testing.assert_allclose(table[PROBABILITIES].sum(axis=1), 1, rtol=1e-5)
    figures, sure = result()["calibration"], table[PROBABILITIES].max(axis=1).to_numpy()
    is_first = ((run.label == "cat") & (run.attribute == "indoors")).to_numpy()
    assert figures["groups"]["cat/indoors"]["probability"] == pytest.approx(
        sure[is_first].mean(), abs=1e-3
    )
    assert result()["decisions"] is result("zero_shot")["calibration"] is None
    assert figures["statement"] in Path("out/report.html").read_text()


def test_a_recall_is_chosen_apart_from_the_fit_saved_and_reported(cli, pets, monkeypatch):
    sizes, fit = [], Balanced.fit
    monkeypatch.setattr(
        Balanced, "fit", lambda s, p, pool: sizes.append(len(pool)) or fit(s, p, pool)
    )
    done = cli("predict", "--config", "pets.yaml", *RECALL)
    figures, table = result()["decisions"], served(pets)
    assert sizes == [32 - 8]
    assert figures["promise"]["set_aside"] == {"dog/indoors": 4, "dog/outdoors": 4}
    leads = table["score:dog"] - table["score:cat"]
    assert list(table.prediction == "dog") == list(leads >= figures["promise"]["threshold"])
    test = pets[pets.split == "test"].sort_values("file").reset_index()
    recalls = (table.prediction == test.label).groupby(test.label + "/" + test.attribute).mean()
    assert {name: cell["accuracy"] for name, cell in figures["groups"].items()} == dict(recalls)
    for text in (" ".join(done.out.split()), Path("out/report.html").read_text()):
        assert "With 80% confidence, the recall of" in text
    assert result("zero_shot")["decisions"] is None


def test_test_labels_do_not_move_the_classifier(predict, pets):
    predict(*RECALL)
    before = json.loads(Path(SAVED, "classifier.json").read_text())["parts"]
    flipped = pets.label.mask(pets.split == "test", pets.label.map({"cat": "dog", "dog": "cat"}))
    pets.assign(label=flipped).to_csv("pets/metadata.csv", index=False)
    predict(*RECALL)
    assert json.loads(Path(SAVED, "classifier.json").read_text())["parts"] == before


def test_without_attributes_no_group_is_promised(cli, pets):
    pets.drop(columns="attribute").to_csv("pets/metadata.csv", index=False)
    cli("predict", "--config", "pets.yaml", *RECALL)
    figures = result()["decisions"]
    assert figures["promise"]["over"] == "classes"
    assert figures["statement"].endswith("50%. A rare group within a class may do worse.")


def test_a_scored_split_without_labels_still_gets_its_operating_point(predict, pets):
    pets.assign(label=pets.label.mask(pets.split == "test")).to_csv(
        "pets/metadata.csv", index=False
    )
    predict(*RECALL)
    figures = result()["decisions"]
    assert (figures["promise"]["class"], figures["groups"]) == ("dog", {})


def test_all_methods_that_read_labels_get_the_operating_point(predict):
    predict("--methods", "all", *RECALL)
    methods = json.loads(Path("out/metrics.json").read_text())["methods"]
    having = {name for name, figures in methods.items() if figures["decisions"]}
    assert {"balanced", "auto", "dfr", "linear_probe"} <= having
    assert not having & {"zero_shot", "label_free", "tie"}


def test_too_few_images_are_refused_before_any_is_encoded(cli, pets, encoded):
    done = cli("predict", "--config", "pets.yaml", "--decisions.max_error", "0.05")
    assert "It takes 137 labelled images of each group" in str(done.error) + done.err
    assert not encoded


def test_a_promise_out_of_reach_keeps_the_results_and_saves_no_classifier(cli, pets):
    coin = np.where(np.arange(len(pets)) // 4 % 2, "cat", "dog")
    pets.assign(label=coin).to_csv("pets/metadata.csv", index=False)
    words = "--decisions.max_error", "0.15", "--decisions.confidence", "0.5"
    done = cli("predict", "--config", "pets.yaml", "--methods", "zero_shot", *words)
    assert "zero_shot cannot promise decisions.max_error 0.15" in str(done.error) + done.err
    assert result("zero_shot")["worst_group"] is not None
    assert not Path("out/classifiers/zero_shot").exists()


def test_abstention_is_a_missing_prediction_and_a_flag(noisy):
    fit, rows, labels = noisy
    fit(max_error=0.1).save("saved")
    table = lightning_clip.classify_embeddings("saved", rows)
    assert list(table.abstained) == list(table.prediction.isna())
    assert 0.05 < table.abstained.mean() < 0.9
    assert (table.prediction != labels)[~table.abstained].mean() < 0.1
    shifted = lightning_clip.classify_embeddings(
        "saved", rows, {"class_shares": {"cat": 99, "dog": 1}}
    )
    assert shifted.prediction.equals(table.prediction)
    assert (shifted["probability:cat"] >= table["probability:cat"]).all()
    assert list(lightning_clip.classify_embeddings("saved", rows[:0])) == list(table)


def test_class_shares_are_the_same_given_early_or_late(noisy):
    fit, rows, labels = noisy
    shares = {"class_shares": {"cat": 9, "dog": 1}}
    fit(**shares).save("saved")
    early, plain = (lightning_clip.classify_embeddings(c, rows) for c in ("saved", fit()))
    pd.testing.assert_frame_equal(lightning_clip.classify_embeddings(fit(), rows, shares), early)
    assert list(early[PROBABILITIES].idxmax(axis=1)) == list("probability:" + early.prediction)
    weights = np.where(labels == "cat", 9, 1)
    assert weights @ (early.prediction == labels) > weights @ (plain.prediction == labels)
    assert np.average(early["probability:dog"], weights=weights) == pytest.approx(0.1, abs=0.02)


def test_class_shares_reach_classify_and_predictor(predict, cli, pets):
    predict()
    table = served(pets, decisions={"class_shares": {"cat": 1, "dog": 1e30}})
    assert set(table.prediction) == {"dog"}
    words = "--classifier", SAVED, "--images", "pets", "--output", "new.parquet"
    done = cli("classify", *words, "--decisions.class_shares", "{cat: 1e30, dog: 1}")
    assert "the classes have the given shares" in done.out
    assert set(pd.read_parquet("new.parquet").prediction) == {"cat"}


@pytest.mark.parametrize(
    ("method", "decisions", "message"),
    [
        ("balanced", {"class_shares": {"cat": 1}}, "lacks 'dog'"),
        ("balanced", {"class_shares": {"cat": 1, "dog": 0}}, "a number above 0"),
        ("balanced", {"recall": {"dogs": 0.9}}, "Did you mean 'dog'"),
        ("balanced", {"recall": {"dog": 90}}, "as 0.9 for 90%"),
        ("balanced", {"recall": 0.9}, "name the class"),
        ("balanced", {"recall": {"dog": 0.9}, "max_error": 0.1}, "one operating point"),
        ("zero_shot", {"class_shares": {"cat": 1, "dog": 2}}, "zero_shot has no probabilities"),
        ("tie", {"max_error": 0.1}, "needs more than an image"),
    ],
)
def test_mistakes_are_one_line(noisy, method, decisions, message):
    with pytest.raises(UserError, match=message):
        noisy[0](method, **decisions)


def test_a_saved_classifier_takes_no_other_operating_point(noisy):
    fit, rows, _ = noisy
    classifier = fit("dat", recall={"dog": 0.9})
    table = lightning_clip.classify_embeddings(classifier, rows, {"recall": {"dog": 0.9}})
    assert not set(table) & {*PROBABILITIES, "abstained"}
    with pytest.raises(UserError, match="fit it again"):
        lightning_clip.classify_embeddings(classifier, rows, {"recall": {"dog": 0.99}})


@pytest.mark.parametrize("point", [{"recall": {"dog": 0.9}}, {"max_error": 0.1}])
def test_dats_threshold_is_on_the_ratio_of_its_scores(noisy, monkeypatch, point):
    """Their size tells how sparse an image is, and not how sure the answer."""
    fit, rows, _ = noisy

    def score(_, queries):
        x = queries.embeddings.double() / queries.embeddings.mean(1, keepdim=True)
        size = 10 ** (3 * (1e3 * x[:, 1:2]).sin())
        return size * (x[:, :1] * x.new_tensor([0, 1]) + x.new_tensor([1.25, 0])).exp()

    monkeypatch.setattr("lightning_clip.methods.dat.Dat.score", score)
    fit("dat", **point).save("saved")
    table = lightning_clip.classify_embeddings("saved", rows)
    lead = np.log(table["score:dog"] / table["score:cat"])
    is_above = table.prediction == "dog" if "recall" in point else ~table.abstained
    lead = lead if "recall" in point else lead.abs()
    assert lead[is_above].min() > lead[~is_above].max()


def test_the_manuals_configs_are_valid():
    page = (Path(__file__).parents[2] / "docs/decisions.md").read_text("utf-8")
    examples = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    assert len(examples) == 3
    assert all(Config(**yaml.safe_load(text)).decisions.model_fields_set for text in examples)
