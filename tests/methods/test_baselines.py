"""The published baselines, each against its definition."""

from dataclasses import replace
from itertools import combinations

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.nn.functional import normalize
from torch.testing import assert_close

from lightning_clip.methods.base import Queries
from lightning_clip.utils.errors import UserError


def test_group_prompts_take_each_class_s_best_group(world):
    z = world.test.embeddings
    texts = [[f"a photo of a {y}, {a}." for a in ("a0", "a1")] for y in ("c0", "c1")]
    expected = torch.stack([(z @ world.prompts.embed(own).T).amax(1) for own in texts], 1)
    assert_close(world.scores(world.fit("group_prompts")), expected)


def test_fine_grained_maps_the_best_subclass_to_its_class(make_world):
    world = make_world(subclasses={"c0": ["c5", "c6", "c7"]})
    texts = [f"a photo of a {name}." for name in ("c5", "c6", "c7", "c1")]
    cosines = world.test.embeddings @ world.prompts.embed(texts).T
    expected = torch.stack([cosines[:, :3].amax(1), cosines[:, 3]], 1)
    assert_close(world.scores(world.fit("fine_grained")), expected)
    with pytest.raises(UserError, match=r"task\.subclasses"):
        make_world(subclasses={}).fit("fine_grained")


@pytest.mark.parametrize("name", ["tie", "tie_star"])
def test_tie_shifts_along_the_attribute_prompt(world, name):
    train, test, prompts = world.pool[~world.pool.is_val], world.test, world.prompts.attributes
    in_train, in_test = (
        part.attributes if name == "tie" else (part.embeddings @ prompts.T).argmax(1)
        for part in (train, test)
    )
    moved = test.embeddings.clone()
    for a, prompt in enumerate(prompts):
        moved[in_test == a] -= (train.embeddings[in_train == a] @ prompt).mean() * prompt
    assert_close(world.scores(world.fit(name)), moved @ world.prompts.classes.T)


def test_tie_without_an_image_s_attribute(world):
    tie, z = world.fit("tie"), world.test.embeddings[:3]
    assert_close(tie.score(Queries(z, torch.full((3,), -1))), z @ world.prompts.classes.T)
    with pytest.raises(UserError, match="tie_star"):
        tie.score(Queries(z))


def test_orth_cali_equals_its_formula(world):
    embed, spurious = world.prompts.embed, ["a0 here", "a1 there", "a2"]
    candidates = ["{class} in a0", "{class} in a1", "a {class}"]
    a, eye = embed(spurious).double().T, torch.eye(48).double()
    gaps = [
        p - q
        for y in ("c0", "c1")
        for p, q in combinations(embed([t.replace("{class}", y) for t in candidates]).double(), 2)
    ]
    q = torch.stack([gap.outer(gap) for gap in gaps]).mean(0)
    projection = (eye - a @ (a.T @ a).inverse() @ a.T) @ (eye + 1000 * q).inverse()
    expected = normalize(embed(["one c0", "one c1"]).double() @ projection.T, dim=1)
    method = world.fit(
        "orth_cali",
        spurious=[*spurious, "a2"],  # a repeat adds no direction
        candidates=candidates,
        class_prompts=["one {class}"],
    )
    assert_close(
        world.scores(method), world.test.embeddings @ expected.float().T, atol=1e-4, rtol=0
    )


def test_roboshot_equals_its_steps(world):
    harmful, helpful = [("a0", "a1"), ("a0", "a2")], [("c0", "c1"), ("c0", "c3")]
    z = world.test.embeddings
    for pairs, sign in ((harmful, -1), (helpful, 1)):
        gaps = torch.stack([torch.sub(*world.prompts.embed(pair)) for pair in pairs])
        for q in torch.linalg.qr(gaps.T).Q.T:
            z = normalize(z + sign * (z @ q)[:, None] * q, dim=1)
    method = world.fit("roboshot", harmful=harmful, helpful=helpful)
    assert_close(world.scores(method), z @ world.prompts.classes.T)


@pytest.mark.parametrize("name", ["orth_cali", "roboshot"])
def test_the_task_s_own_prompts_are_the_default(world, name):
    assert world.worst_group(world.fit(name)) > world.worst_group(world.fit("zero_shot")) + 0.3


@pytest.mark.parametrize("sizes", [[[50, 9], [9, 50]], [[30, 9], [0, 0], [9, 30], [20, 20]]])
def test_linear_probe_equals_scikit_learn(make_world, sizes):
    world = make_world(sizes)
    train = world.pool[~world.pool.is_val]
    model = make_pipeline(StandardScaler(), LogisticRegression())
    model.fit(train.embeddings.numpy(), train.labels.numpy())
    expected = torch.tensor(model.predict_proba(world.test.embeddings.numpy())).float()
    found = world.scores(world.fit("linear_probe")).softmax(1)[:, model.classes_]
    assert_close(found, expected, atol=0.01, rtol=0)


def test_dfr_on_a_balanced_val_is_one_sparse_fit_with_train_s_scaling(make_world):
    train, world = make_world().pool, make_world([[20, 20], [20, 20]], seed=1)
    val = world.pool
    pool = replace(
        train,
        **{
            name: torch.cat([getattr(train, name), getattr(val, name)])
            for name in ("embeddings", "labels", "attributes")
        },
        is_val=torch.arange(len(train) + len(val)) >= len(train),
        units=torch.arange(len(train) + len(val)),
    )
    scale = StandardScaler().fit(train.embeddings.numpy()).transform
    model = LogisticRegression(C=0.3, l1_ratio=1, solver="liblinear", random_state=0)
    model.fit(scale(val.embeddings.numpy()), val.labels.numpy())
    expected = torch.tensor(model.decision_function(scale(world.test.embeddings.numpy())))
    scores = world.scores(world.fit("dfr", pool, cs=[1e-4, 0.3], draws=2))
    assert_close(scores[:, 1] - scores[:, 0], expected.float(), atol=0.02, rtol=0)


def test_dfr_learns_three_classes(make_world):
    world = make_world([[120, 45], [45, 120], [60, 60]], noise=0.1)
    assert world.worst_group(world.fit("dfr")) > 0.85


def test_dfr_chooses_its_penalty_on_other_units_than_it_fits(world, monkeypatch):
    pool = world.pool[torch.arange(60).repeat(3)]
    method, drawn_from = world.fit("dfr", pool, draws=1), []
    draw = type(method)._draw
    monkeypatch.setattr(
        type(method), "_draw", lambda m, *a, **k: drawn_from.append(a[1]) or draw(m, *a, **k)
    )
    method.fit(world.prompts, pool)
    half, whole = drawn_from[0], drawn_from[-1]
    held = whole[~torch.isin(whole, half)]
    assert len(held)
    assert not torch.isin(pool.units[held], pool.units[half]).any()
