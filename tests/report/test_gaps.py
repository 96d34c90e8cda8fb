"""Gaps between a column's values: their figures, and how often their intervals hold."""

import html

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn.metrics import accuracy_score, multilabel_confusion_matrix

from lightning_clip.metrics.evaluate import evaluate
from lightning_clip.metrics.gaps import ALL, KINDS, largest_gaps, measure_gaps
from lightning_clip.metrics.intervals import Sample
from lightning_clip.report import gaps as shown
from lightning_clip.report.page import render
from lightning_clip.report.results import write_predictions

TRIALS = 200
ENOUGH = 0.92  # 95% less two standard errors of 200 trials


def measure(values, labels, predicted, units=None, classes=None):
    """One column's gaps by kind and class, and the largest."""
    classes = list(map(str, range(classes or labels.max() + 1)))
    units = np.arange(len(labels)) if units is None else units
    column = {"site": (values, list(map(str, range(values.max() + 1))))}
    gaps = measure_gaps(column, labels, units, {"m": predicted}, classes)
    return gaps["site"]["methods"]["m"], largest_gaps(gaps, "m", classes)


def answers(rng, labels, recall, classes, luck=None):
    """A wrong answer is any other class."""
    luck = rng.random(len(labels)) if luck is None else luck
    return np.where(
        luck < recall, labels, (labels + rng.integers(1, classes, len(labels))) % classes
    )


@pytest.mark.parametrize("seed", range(4))
def test_rates_are_those_of_scikit_learn(seed):
    rng, classes = np.random.default_rng(seed), 2 + seed
    values, labels = rng.integers(-1, 4, 900), rng.integers(classes, size=900)
    predicted = answers(rng, labels, 0.5 + 0.1 * values, classes)
    gaps, _ = measure(values, labels, predicted)
    for value in range(4):
        own = values == value
        accuracy = gaps["accuracy"][ALL]["rates"][str(value)]["rate"]
        assert accuracy == pytest.approx(accuracy_score(labels[own], predicted[own]))
        matrices = multilabel_confusion_matrix(labels[own], predicted[own])
        for label, (tn, fp, fn, tp) in enumerate(matrices.reshape(-1, 4)):
            wanted = [(tp, tp + fn), (fp, fp + tn), (tp + fp, own.sum())]
            for kind, (hits, count) in zip(KINDS, wanted, strict=True):
                found = gaps[kind][str(label)]["rates"][str(value)]
                assert (found["rate"], found["count"]) == (pytest.approx(hits / count), count)
                assert found["interval"] == pytest.approx(binomtest(hits, count).proportion_ci())
    for label, gap in gaps["prediction_rate"].items():
        high, low = (values == int(gap[end]["value"]) for end in ("high", "low"))
        for key, said in (("gap", predicted == int(label)), ("label_gap", labels == int(label))):
            assert gap[key] == pytest.approx(said[high].mean() - said[low].mean())


def test_rates_allow_for_units_as_accuracies_do():
    rng = np.random.default_rng(0)
    units, values, labels = (rng.integers(count, size=2000) for count in (60, 3, 4))
    predicted = answers(rng, labels, 0.7, 4, rng.random(60)[units])
    gaps, _ = measure(values, labels, predicted, units)
    for kind, among in zip(KINDS, (labels == 1, labels != 1, labels >= 0), strict=True):
        alone = Sample(values[among], units[among]).estimate(predicted[among] == 1)
        found = [rate["interval"] for rate in gaps[kind]["1"]["rates"].values()]
        np.testing.assert_allclose(found, np.column_stack([alone.lower(), alone.upper()]))


WORLDS = {
    # The true recall for each value, classes, units for each value, images of each unit,
    # and whether a unit has every value, with the same luck (1) or the opposite (-1).
    "no gap": ([0.8, 0.8], 2, 400, 1, 0),
    "one gap": ([0.85, 0.7], 2, 400, 1, 0),
    "many values, no gap": ([0.8] * 50, 3, 40, 1, 0),
    "many classes": ([0.9, 0.8, 0.7], 10, 500, 1, 0),
    "hardly any errors": ([0.99, 0.97], 2, 30, 1, 0),
    "patients": ([0.8, 0.8, 0.7], 2, 30, 10, 0),
    "patients on both sides": ([0.8, 0.7], 2, 60, 6, 1),
    "patients who differ by side": ([0.5, 0.5], 2, 60, 6, -1),
}


def simulate(rng, recalls, classes, count, images, sharing):
    values, units, _ = np.indices((len(recalls), count, images)).reshape(3, -1)
    units = units if sharing else units + count * values
    labels = rng.integers(classes, size=units.max() + 1)[units]
    luck = rng.random(units.max() + 1)[units]
    luck = np.where(values == 1, 1 - luck, luck) if sharing < 0 else luck
    luck = np.where(rng.random(len(luck)) < 0.8, luck, rng.random(len(luck)))
    predicted = answers(rng, labels, np.array(recalls)[values], classes, luck)
    return measure(values, labels, predicted, units, classes)


@pytest.mark.parametrize("world", WORLDS)
def test_all_intervals_hold_at_once(world):
    recalls, classes, *_ = WORLDS[world]
    truth = {
        "recall": np.array(recalls),
        "accuracy": np.array(recalls),
        "false_positive_rate": (1 - np.array(recalls)) / (classes - 1),
        "prediction_rate": np.full(len(recalls), 1 / classes),
    }

    def holds(kind, gap):
        high, low = (truth[kind][int(gap[end]["value"])] for end in ("high", "low"))
        return gap["interval"][0] <= high - low <= gap["interval"][1]

    rng, held, clear = np.random.default_rng(0), [], []
    for _ in range(TRIALS):
        gaps, largest = simulate(rng, *WORLDS[world])
        held.append(all(holds(kind, gap) for kind in gaps for gap in gaps[kind].values() if gap))
        clear.append(largest["largest_gap"]["clear"])
    print(f"{world}: held {np.mean(held):.1%}, clear {np.mean(clear):.1%}")
    assert np.mean(held) >= ENOUGH
    if world == "one gap":
        assert np.mean(clear) > 0.9


def test_units_on_both_sides_sharpen_a_gap():
    values, units = np.indices((2, 1000)).reshape(2, -1)
    labels = np.zeros(2000, int)
    predicted = (units >= np.array([730, 700])[values]).astype(int)
    assert measure(values, labels, predicted, units, 2)[1]["largest_gap"]["clear"]
    assert not measure(values, labels, predicted, None, 2)[1]["largest_gap"]["clear"]


@pytest.mark.parametrize("seed", range(5))
def test_tiny_values_do_not_win_by_chance(seed):
    rng = np.random.default_rng(seed)
    values = np.repeat(np.arange(2000), [4000, 4000] + [4] * 1998)
    labels = rng.integers(2, size=len(values))
    predicted = answers(rng, labels, np.where(values == 1, 0.65, 0.85), 2)
    gap = measure(values, labels, predicted)[1]["largest_gap"]
    assert (gap["high"]["value"], gap["low"]["value"], gap["clear"]) == ("1", "0", True)
    assert gap["gap"] == pytest.approx(0.2, abs=0.04)


def test_a_perfect_model_has_no_gap_in_errors_where_the_labels_differ():
    values = np.arange(1000) % 2
    labels = (np.arange(1000) < np.array([800, 200])[values]).astype(int)
    _, largest = measure(values, labels, labels)
    assert (largest["largest_gap"]["gap"], largest["largest_gap"]["clear"]) == (0, False)
    rate = largest["largest_gaps"]["prediction_rate"]
    assert rate["clear"]
    assert rate["gap"] == rate["label_gap"] == pytest.approx(0.6)


def test_a_class_that_one_value_has_alone_has_no_gap_in_recall():
    labels = np.arange(100) % 2
    gaps, largest = measure(labels, labels, labels[::-1])
    assert gaps["recall"] == {"0": None, "1": None}
    assert largest["largest_gap"] is None


@pytest.mark.parametrize("size", [1, 2, 4, 10])
def test_tiny_values_do_not_lead_where_there_is_no_gap(size):
    rng = np.random.default_rng(size)
    values = np.repeat(np.arange(2000), [4000, 4000] + [size] * 1998)
    labels = rng.integers(20, size=len(values))
    _, largest = measure(values, labels, answers(rng, labels, 0.8, 20))
    for gap in largest["largest_gaps"].values():
        assert {gap["high"]["value"], gap["low"]["value"]} == {"0", "1"}


def test_a_gap_that_is_spread_over_many_classes_shows_in_accuracy():
    rng = np.random.default_rng(0)
    values, labels = rng.integers(2, size=4000), rng.integers(200, size=4000)
    _, largest = measure(values, labels, answers(rng, labels, 0.85 - 0.15 * values, 200))
    assert not largest["largest_gaps"]["recall"]["clear"]
    assert (largest["largest_gap"]["kind"], largest["largest_gap"]["clear"]) == ("accuracy", True)


def test_the_page_states_the_largest_gap_and_colours_only_clear_ones(make_run):
    run = make_run(data={"attribute_column": "place"}, report={"audit": ["site"]})
    metrics, test = evaluate(run), run.data.table[40:]
    called_dog = pd.Series(run.predictions()["zero_shot"], test.index)
    indoors, outdoors = 100 * called_dog[test["label"] == 0].groupby(test["attribute"]).mean()
    (sentence,) = shown.findings(metrics, "zero_shot")
    assert sentence.startswith(
        f"zero_shot calls 'cat' images 'dog' {outdoors - indoors:.1f} points more often where "
        f"place is 'outdoors' ({outdoors:.1f}%) than where it is 'indoors' ({indoors:.1f}%)"
    )
    assert shown.sentence(metrics, "fixer").startswith("fixer has no clear gap")
    assert metrics["gaps"]["site"]["blank"] == (test["site"] == "").sum()

    section = html.unescape(render(run, metrics, False)).partition('id="gaps"')[2]
    assert sentence in section
    assert "Gaps by place and site" in section
    by_site = section.partition("<summary>fixer by site")[2].partition("</details>")[0]
    assert 'class="level"' in by_site
    assert 'class="bad"' not in by_site

    gap = metrics["methods"]["zero_shot"]["largest_gaps"]["recall"]
    assert shown.summary(metrics)["zero_shot/largest_gaps/recall_low"] == gap["interval"][0]
    assert gap["gap"] in shown.tables(metrics)["gaps"]["gap"].tolist()


def test_audited_columns_stay_in_the_predictions_but_not_in_the_anonymous_copy(make_run, tmp_path):
    run = make_run(edit=lambda t: t.assign(fixer="x"), report={"audit": ["site", "fixer"]})
    for anonymous in (False, True):
        write_predictions(run, tmp_path / f"{anonymous}.parquet", anonymous)
    own = pd.read_parquet(tmp_path / "False.parquet")
    assert own["site"].fillna("").tolist() == run.data.table["site"][40:].tolist()
    assert (set(own["fixer"]), set(own["fixer_original"])) == ({"cat", "dog"}, {"x"})
    assert not {"site", "fixer_original"} & set(pd.read_parquet(tmp_path / "True.parquet"))
