"""The building blocks of our methods, each against an answer known beforehand."""

from dataclasses import replace

import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.nn.functional import cross_entropy, one_hot
from torch.testing import assert_close

from lightning_clip.methods.base import UNKNOWN
from lightning_clip.methods.parts.attributes import with_attributes
from lightning_clip.methods.parts.calibration import (
    Evidence,
    blend,
    equalising_offsets,
    label_noise,
)
from lightning_clip.methods.parts.discriminant import GroupDiscriminant
from lightning_clip.methods.parts.effects import SoftModel, linear_discriminant
from lightning_clip.methods.parts.rows import even_rows, stratified_folds


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def test_two_images_that_the_prompts_score_alike_do_not_magnify_them(make_world):
    pool = make_world([[1], [1]]).pool
    pool = replace(pool, attributes=torch.zeros_like(pool.labels))
    rule = GroupDiscriminant(pool, torch.tensor([[0, 1], [0, 1.001]]).__getitem__).solve()
    assert rule.weight[-2:].abs().max() < 10


@pytest.mark.parametrize(
    "sizes", [[[200, 24], [18, 120]], [[150, 12, 12], [12, 150, 12], [12, 12, 150]]]
)
def test_blank_attributes_are_inferred(make_world, sizes):
    world = make_world(sizes)
    blank = replace(world.pool, attributes=torch.full_like(world.pool.labels, UNKNOWN))
    found = with_attributes(world.prompts, blank).attributes
    assert (found == world.pool.attributes).float().mean() > 0.98


def test_known_attributes_stay_and_overrule_the_prompts(world):
    truth = 1 - world.pool.attributes
    given = truth.where(torch.arange(len(truth)) < 60, UNKNOWN)
    given[0] = 1 - given[0]
    found = with_attributes(world.prompts, replace(world.pool, attributes=given)).attributes
    assert torch.equal(found[:60], given[:60])
    assert (found == truth).float().mean() > 0.97


def test_effects_separate_a_class_from_the_attribute_it_goes_with():
    labels = torch.arange(4000) % 2
    attributes = labels ^ (torch.rand(4000, generator=seeded()) < 0.1)
    points = torch.stack([labels, 3 * attributes], 1) + 0.1 * torch.randn(
        4000, 2, generator=seeded(1)
    )
    effects = SoftModel(points).effects(
        one_hot(labels).float().__getitem__, one_hot(attributes).float()
    )
    assert_close(effects.classes.diff(dim=0), torch.tensor([[1.0, 0]]), atol=0.02, rtol=0)
    assert_close(effects.attributes.diff(dim=0), torch.tensor([[0, 3.0]]), atol=0.02, rtol=0)
    assert_close(effects.noise, 0.01 * torch.eye(2), atol=0.004, rtol=0)


def test_the_discriminant_equals_scikit_learn_s(make_world):
    pool = make_world([[90], [90], [90]]).pool
    points = pool.embeddings.double()
    model = LinearDiscriminantAnalysis(solver="lsqr").fit(points, pool.labels)
    weight, bias = linear_discriminant(
        torch.tensor(model.means_), torch.tensor(model.covariance_), 0
    )
    assert_close(
        (points @ weight + bias).softmax(1), torch.tensor(model.predict_proba(points.numpy()))
    )


def test_blend_finds_the_minimum():
    logits = torch.randn(400, 3, 2, generator=seeded())
    labels = (
        (logits @ torch.tensor([3.0, -0.5])).softmax(1).multinomial(1, generator=seeded())[:, 0]
    )
    found, loss = blend(logits.unbind(2), labels, torch.ones(400), [1.0, 1.0], [1.0, 1.0])
    coefficients = torch.tensor(found, requires_grad=True)
    exact = cross_entropy(logits @ coefficients, labels, reduction="sum")
    exact = exact + (coefficients - 1).square().sum() / 2
    assert loss == pytest.approx(exact.item(), rel=1e-4)
    assert torch.autograd.grad(exact, coefficients)[0].abs().max() < 0.01


def test_blend_gives_nothing_for_repeating_what_is_known():
    known = 3 * torch.randn(2000, 3, generator=seeded())
    labels = known.softmax(1).multinomial(1, generator=seeded(1))[:, 0]
    (alone,), _ = blend([known], labels, torch.ones(2000), [0.5], [1.0])
    (beside,), _ = blend([known], labels, torch.ones(2000), [0.5], [1.0], known)
    assert (alone, beside) == pytest.approx((1, 0), abs=0.1)


@pytest.mark.parametrize(("sharpness", "noise"), [(0.7, 0), (4, 0), (4, 0.1), (4, 0.25)])
def test_wrong_labels_are_told_from_a_hard_task(sharpness, noise):
    logits, attributes = torch.randn(6000, 3, generator=seeded()), torch.arange(6000) % 2
    truth = sharpness * logits + 2 * one_hot(attributes, 3)
    truth = truth.softmax(1).multinomial(1, generator=seeded(1))[:, 0]
    wrong = torch.rand(6000, generator=seeded(2)) < noise
    labels = (truth + wrong * torch.randint(1, 3, (6000,), generator=seeded(3))) % 3
    trust_in = label_noise(logits, Evidence(labels, attributes, torch.ones(6000), (3, 2)))
    if not noise:
        assert trust_in is None
        return
    trust = trust_in(logits, labels, attributes)
    assert 1 - trust.mean().item() == pytest.approx(noise, abs=0.02)
    assert trust[wrong].mean() < 0.45 < 0.85 < trust[~wrong].mean()


def test_offsets_even_out_the_worst_groups():
    labels, attributes = torch.arange(8000) % 2, torch.arange(8000) // 2 % 2
    means = torch.tensor([[-6.0, -4], [1, 4]])[labels, attributes]  # the best threshold is -1.5
    gaps = means + 2 * torch.randn(8000, generator=seeded())
    evidence = Evidence(labels, attributes, torch.ones(8000), (2, 2))
    offsets = equalising_offsets(torch.stack([0 * gaps, gaps], 1), evidence)
    assert offsets.diff().item() == pytest.approx(1.5, abs=0.35)


@pytest.mark.parametrize("seed", range(5))
def test_folds_keep_units_whole_and_groups_even(seed):
    groups = torch.randint(7, (200,), generator=seeded(seed))
    units = 3 * torch.randint(60, (200,), generator=seeded(seed + 9))
    folds = stratified_folds(groups, units, 5, seed)
    assert all(len(folds[units == unit].unique()) == 1 for unit in units.unique())
    counts = one_hot(groups).T @ one_hot(stratified_folds(groups, torch.arange(200), 5, seed))
    assert (counts.amax(1) - counts.amin(1)).max() <= 1


def test_an_even_sample_keeps_small_groups_whole():
    groups = torch.repeat_interleave(torch.tensor([50, 0, 3, 20]))
    rows = even_rows(groups, 23, seed=0)
    assert len(rows.unique()) == 23
    assert groups[rows].bincount().tolist() == [10, 0, 3, 10]
