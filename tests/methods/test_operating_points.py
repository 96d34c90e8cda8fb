"""A promise fails no more often than its confidence allows, and the images that it rests on."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binom, norm

from benchmarks.serving import promises
from lightning_clip.config.decisions import DecisionsConfig
from lightning_clip.config.run import Config
from lightning_clip.config.task import Task
from lightning_clip.data.more_labels import OWN_LABEL
from lightning_clip.embedding.encoded import Encoded
from lightning_clip.methods.base import Prompts
from lightning_clip.serving.operating_points import (
    ABSTAINS,
    Abstention,
    Recall,
    images_needed,
    mistakes_allowed,
)
from lightning_clip.serving.set_aside import SetAside, with_set_aside
from lightning_clip.utils.errors import UserError

TASK = Task(classes=["cat", "dog"], attributes=["in", "out"])
RECALL = {"recall": {"dog": 0.8}}  # takes 14 images


def at_most(share, trials):
    """A count of failures that chance exceeds once in a thousand times."""
    return binom.ppf(0.999, trials, share)


def as_scores(leads):
    return torch.tensor(np.stack([np.zeros_like(leads), leads], 1))


@pytest.mark.parametrize(
    ("rate", "risk", "needed"),
    [(0.1, 0.05, 29), (0.05, 0.05, 59), (0.5, 0.25, 2), (0.01, 0.01, 459)],
)
def test_the_fewest_images_that_promise_anything(rate, risk, needed):
    assert images_needed(DecisionsConfig(recall={"dog": 1 - rate}, confidence=1 - risk)) == needed
    assert [mistakes_allowed(n, rate, risk) for n in (0, needed - 1, needed)] == [-1, -1, 0]


@pytest.mark.parametrize("means", [[0], [0, 0, 0], [3, 0]])
def test_a_recall_fails_as_seldom_as_stated_in_the_worst_group(means):
    random, failures = np.random.default_rng(0), 0
    for _ in range(1500):
        samples = [as_scores(random.normal(mean, 1, 38)) for mean in means]
        failures += norm.sf(Recall.fit(samples, 1, 0.9, 0.9, "groups").threshold) < 0.9
    assert failures <= at_most(0.1, 1500)
    if means.count(0) == 1:  # and the bound wastes nothing
        assert failures >= binom.ppf(0.001, 1500, 0.095)


@pytest.mark.parametrize("size", [28, 400])
@pytest.mark.parametrize(("start", "slope"), [(0.101, 0), (0.3, -0.3), (0.02, 0.17)])
def test_abstention_fails_as_seldom_as_stated_even_if_sure_answers_are_worse(size, start, slope):
    """Margins are uniform, and the chance of an error is `start` + `slope` * margin."""
    random, failures, promised = np.random.default_rng(0), 0, 0
    for _ in range(400):
        margins = random.random((2, size))
        is_right = random.random((2, size)) >= (start + slope * margins) * [[1], [0]]
        samples = [
            (as_scores(m), torch.tensor(r).long()) for m, r in zip(margins, is_right, strict=True)
        ]
        if point := Abstention.fit(samples, 0.1, 0.9, "groups"):
            promised += 1
            failures += start + slope * (1 + max(point.threshold, 0)) / 2 > 0.1
    assert failures <= at_most(0.1, 400)
    assert promised > 200 or slope >= 0 or size < 100


def test_the_fewest_images_do_for_abstention():
    needed = images_needed(DecisionsConfig(max_error=0.05))
    for size in (needed - 1, needed):
        samples = [(as_scores(np.linspace(1, 2, size)), torch.ones(size).long())]
        assert bool(Abstention.fit(samples, 0.05, 0.95, "classes")) == (size == needed)


def test_a_classifier_that_is_good_enough_never_abstains():
    scores = as_scores(np.linspace(0.1, 1, 500))
    point = Abstention.fit([(scores, torch.ones(500).long())], 0.05, 0.95, "classes")
    assert (point(scores * 0) != ABSTAINS).all()


def test_the_rules_with_several_classes_and_infinite_scores():
    inf = torch.inf
    scores = torch.tensor([[3, 2, 0], [0, 1.9, 3], [-inf, -inf, 0], [-inf, 1, -inf], [inf, 0, inf]])
    assert Recall(0.9, 0.95, "groups", -1, label=1)(scores).tolist() == [1, 2, 2, 1, 0]
    assert Recall(0.9, 0.95, "groups", 2, label=0)(scores).tolist() == [1, 2, 2, 1, 2]
    assert Abstention(0.1, 0.95, "groups", 1)(scores).tolist() == [-1, 2, 2, 1, -1]


@pytest.mark.parametrize(
    ("decisions", "copies"), [({"recall": {"dog": 0.8}}, 3), ({"max_error": 0.25}, 1)]
)
def test_promises_hold_from_the_table_to_the_classifier(decisions, copies):
    population = promises.synthetic([[100, 60], [60, 100]], copies, units=1500)
    decisions = decisions | {"confidence": 0.8}
    trials = [promises.trial(population, "group_weighted", decisions, seed) for seed in range(25)]
    made = [trial for trial in trials if trial]
    assert len(made) > 15
    assert sum(trial["broken"] for trial in made) <= at_most(0.2, 25)


def table_of(sizes, **columns):
    """`sizes` counts the train images of cat/in, cat/out, dog/in and dog/out."""
    cells = np.repeat(np.arange(4), sizes)
    table = {"label": cells // 2, "attribute": cells % 2, "unit": np.arange(len(cells))}
    return pd.DataFrame(table).assign(**{"split": "train"} | columns)


def draw(table, pools=("train", "val"), task=TASK, **decisions):
    return SetAside.draw(table, task, Config(decisions=decisions or RECALL), pools)


def sizes(aside):
    return {name: len(rows) for name, rows in aside.samples.items()}


def test_only_the_promised_groups_are_set_aside_and_never_from_test():
    table = table_of([50, 50, 60, 2000], split=lambda t: np.where(t.index % 2, "train", "test"))
    aside = draw(table)
    assert sizes(aside) == {"dog/in": 15, "dog/out": 420}
    assert set(table.split[aside.withheld.numpy()]) == {"train"}
    by_attribute = TASK.replace(worst_over="attributes")
    assert list(draw(table, task=by_attribute).samples) == ["dog/in", "dog/out"]
    assert list(draw(table, task=by_attribute, max_error=0.2).samples) == ["in", "out"]


def test_a_unit_counts_once_in_a_group_and_leaves_the_pool_whole():
    table = table_of([90] * 4, unit=lambda t: t.index % 30)
    aside = draw(table)
    assert sizes(aside) == {"dog/in": 15, "dog/out": 15}
    assert all(table.unit[rows.numpy()].is_unique for rows in aside.samples.values())
    assert table.unit[aside.withheld.numpy()].value_counts().tolist() == [12] * 15


def test_equal_embeddings_count_as_one_unit():
    table, rows = table_of([0, 0, 60, 60]), torch.eye(60).repeat_interleave(2, 0)
    data = Encoded(table, rows, Prompts(TASK, None), np.zeros(0))
    data, aside = with_set_aside(data, Config(decisions=RECALL), ["train"], rows.split(7))
    assert sizes(aside) == {"dog/in": 15, "dog/out": 15}
    assert (data.withheld // 2).unique(return_counts=True)[1].tolist() == [2] * 30


def test_a_split_that_no_method_fits_on_is_used_first_and_whole():
    table = table_of([0, 0, 40, 40], split=lambda t: np.where(t.index % 40 < 25, "val", "train"))
    assert set(draw(table, ["train"]).withheld.tolist()) == set(table.index[table.split == "val"])


def test_labels_that_may_have_been_picked_are_no_sample():
    table = table_of([0, 0, 60, 60]).assign(
        **{OWN_LABEL: lambda t: t.label.mask(t.index % 2 > 0, -1)}
    )
    assert sizes(draw(table)) == {"dog/in": 30, "dog/out": 30}  # all were labelled in the end
    table.loc[1, "label"] = -1
    assert (draw(table).withheld % 2 == 0).all()


def test_without_attribute_labels_the_promise_is_about_classes():
    for aside in (
        draw(table_of([40] * 4, attribute=-1)),
        draw(table_of([40] * 4), **RECALL, over="classes"),
    ):
        assert (aside.over, sizes(aside)) == ("classes", {"dog": 40})


@pytest.mark.parametrize("count", [0, 26])
def test_too_few_images_say_how_many_it_takes(count):
    with pytest.raises(UserError, match=f"takes 27 labelled images .* 'dog/in' has {count}\\."):
        draw(table_of([99, 99, count, 99]))
    assert sizes(draw(table_of([0, 0, 27, 27])))["dog/in"] == 14
