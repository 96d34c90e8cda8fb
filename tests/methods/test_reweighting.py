"""The weighted logistic regressions, against scikit-learn's own weighting."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight
from torch.testing import assert_close

from lightning_clip.methods.base import UNKNOWN
from lightning_clip.utils.errors import UserError

SIZES = [[[200, 12], [8, 60]], [[90, 9], [0, 0], [9, 30], [20, 20]]]


def features(world):
    scaler = StandardScaler().fit(world.pool.embeddings.numpy())
    return (scaler.transform(part.embeddings.numpy()) for part in (world.pool, world.test))


def assert_same(world, method, model, test):
    found = world.scores(method).softmax(1)[:, model.classes_]
    assert_close(found, torch.tensor(model.predict_proba(test)).float(), atol=0.01, rtol=0)


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("name", ["class_weighted", "group_weighted"])
def test_classes_or_groups_weigh_alike(make_world, name, sizes):
    world = make_world(sizes)
    (train, test), pool = features(world), world.pool
    groups = pool.labels if name == "class_weighted" else 10 * pool.labels + pool.attributes
    weights = compute_sample_weight("balanced", groups.numpy())
    model = LogisticRegression(C=0.01).fit(train, pool.labels.numpy(), weights)
    assert_same(world, world.fit(name, cs=[0.01]), model, test)


@pytest.mark.parametrize("cs", [[1e-5, 1], [1, 1e-5]])
def test_cross_validation_takes_the_better_penalty(make_world, cs):
    world = make_world([[300, 40], [40, 300]], noise=0.1)  # a strong penalty follows the cue
    assert world.fit("class_weighted", cs=cs).chosen_c == 1


@pytest.mark.parametrize("sizes", SIZES)
def test_jtt_equals_a_second_fit_on_repeated_errors(make_world, sizes):
    world = make_world(sizes)
    (train, test), labels = features(world), world.pool.labels.numpy()
    first = LogisticRegression(C=1e-4, class_weight="balanced").fit(train, labels)
    rows = np.repeat(np.arange(len(labels)), np.where(first.predict(train) == labels, 1, 5))
    assert len(rows) > len(labels)
    second = LogisticRegression(C=0.01 * len(labels) / len(rows), class_weight="balanced")
    method = world.fit("jtt", first_c=1e-4, c=0.01, upweight=5)
    assert_same(world, method, second.fit(train[rows], labels[rows]), test)


def test_group_weights_need_an_attribute_label(world):
    blank = torch.full_like(world.pool.labels, UNKNOWN)
    with pytest.raises(UserError, match="use balanced"):
        world.fit("group_weighted", replace(world.pool, attributes=blank))
