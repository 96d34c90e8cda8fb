"""`balanced`, `balanced_star`, `label_free` and `auto`, and the parts they are made of."""

from dataclasses import replace

import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.nn.functional import cross_entropy, one_hot
from torch.testing import assert_close

from lightning_clip.methods.balanced import Balanced
from lightning_clip.methods.base import UNKNOWN
from lightning_clip.methods.parts.attributes import with_attributes
from lightning_clip.methods.parts.calibration import blend, equalising_offsets
from lightning_clip.methods.parts.discriminant import GroupDiscriminant
from lightning_clip.methods.parts.effects import SoftModel, linear_discriminant
from lightning_clip.methods.parts.sampling import even_rows, stratified_folds
from lightning_clip.methods.parts.storage import take_apart

THREE_BY_THREE = [[150, 12, 12], [12, 150, 12], [12, 12, 150]]


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("name", ["balanced", "balanced_star", "label_free", "auto"])
@pytest.mark.parametrize("sizes", [[[300, 15], [10, 100]], THREE_BY_THREE])
def test_the_planted_cue_is_undone(make_world, name, sizes):
    world = make_world(sizes, noise=0.12)
    assert world.worst_group(world.fit("zero_shot")) < 0.3
    assert world.worst_group(world.fit(name)) > 0.85


def test_labels_overrule_wrong_prompts(make_world):
    world = make_world(subclasses={"c0": ["c1"], "c1": ["c0"]})
    assert world.worst_group(world.fit("label_free")) < 0.2
    assert world.worst_group(world.fit("balanced")) > 0.9


def test_one_label_per_class_leans_on_the_prompts(world):
    pool = world.pool
    labels = torch.full_like(pool.labels, UNKNOWN)
    for y in (0, 1):
        labels[((pool.labels == y) & (pool.attributes == y)).nonzero()[0]] = y
    assert world.worst_group(world.fit("balanced", replace(pool, labels=labels))) > 0.75


@pytest.mark.parametrize("name", ["balanced", "auto"])
@pytest.mark.parametrize("sizes", [[[1], [1], [1]], [[12], [1]]])
def test_labels_too_few_to_hold_out_do_not_spoil_good_prompts(make_world, name, sizes):
    def mean_worst_group(name):
        worlds = [make_world(sizes, seed, noise=0.22, lean=0) for seed in range(5)]
        return sum(world.worst_group(world.fit(name)) for world in worlds) / len(worlds)

    assert mean_worst_group(name) > mean_worst_group("zero_shot") - 0.05


def test_two_images_that_the_prompts_score_alike_do_not_magnify_them(make_world):
    pool = make_world([[1], [1]]).pool
    pool = replace(pool, attributes=torch.zeros_like(pool.labels))
    weight, *_ = GroupDiscriminant(pool, torch.tensor([[0, 1], [0, 1.001]])).solve()
    assert weight[-2:].abs().max() < 10


def test_a_class_with_no_label_is_still_predicted(make_world):
    world = make_world(THREE_BY_THREE, noise=0.1)
    pool = replace(world.pool, labels=world.pool.labels.where(world.pool.labels != 1, UNKNOWN))
    method = world.fit("balanced", pool)
    assert world.worst_group(method) > 0.8
    assert_close(world.scores(method).exp().sum(1), torch.ones(len(world.test)))


def test_an_empty_group_is_inferred_from_the_other_class(make_world):
    world = make_world([[150, 40], [0, 150]], subclasses={"c0": ["x"], "c1": ["y"]}, noise=0.1)
    assert world.worst_group(world.fit("balanced")) > 0.9


def test_held_out_scores_do_not_see_copies_in_the_same_unit(world):
    base = world.pool[torch.arange(30)]
    base = replace(base, labels=torch.randint(2, (30,), generator=seeded()))
    copies = base[torch.arange(30).repeat(5)]

    def held_out_accuracy(pool):
        held = Balanced().cross_fit(world.prompts, pool)
        return (held.predictions == held.pool.labels).float().mean()

    assert held_out_accuracy(copies) < 0.8
    assert held_out_accuracy(replace(copies, units=torch.arange(150))) > 0.95


def test_reading_the_pool_in_pieces_changes_nothing(world, monkeypatch):
    whole = world.scores(world.fit("balanced"))
    monkeypatch.setattr("lightning_clip.methods.parts.discriminant.CHUNK", 17)
    assert_close(world.scores(world.fit("balanced")), whole, atol=1e-2, rtol=1e-2)


def test_the_classifier_does_not_grow_with_the_pool(make_world):
    def size(count):
        method = make_world([[count, 20], [20, count]]).fit("balanced")
        return sum(tensor.numel() for tensor in take_apart(method)[1].values())

    assert size(50) == size(500)


def test_label_free_needs_no_image(world):
    assert world.worst_group(world.fit("label_free", pool=world.pool[torch.arange(0)])) > 0.6


def test_auto_without_labels_is_label_free(world):
    blank = torch.full_like(world.pool.labels, UNKNOWN)
    auto = world.fit("auto", replace(world.pool, labels=blank, attributes=blank))
    assert auto.choice == "label_free"
    assert torch.equal(world.scores(auto), world.scores(world.fit("label_free")))


def test_auto_keeps_balanced_unless_a_rival_is_clearly_better(make_world):
    world = make_world([[100, 100], [100, 100]], noise=0.1)
    assert world.fit("auto").choice == "balanced"
    # The cue reverses what the class looks like, which no linear rule can follow.
    world.pool, world.test = (
        replace(part, labels=part.labels ^ part.attributes) for part in (world.pool, world.test)
    )
    auto = world.fit("auto")
    assert auto.choice.startswith("dat")
    assert world.worst_group(auto) > 0.8 > world.worst_group(world.fit("balanced"))
    assert len(auto.references()) == 4 * 56


@pytest.mark.parametrize("sizes", [[[200, 24], [18, 120]], THREE_BY_THREE])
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
    effects = SoftModel(points).effects(one_hot(labels).float(), one_hot(attributes).float())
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
    coefficients, loss = blend(logits, labels, torch.ones(400))
    coefficients.requires_grad_()
    exact = cross_entropy(logits @ coefficients, labels, reduction="sum")
    exact = exact + (coefficients - 1).square().sum() / 2
    assert loss == pytest.approx(exact.item(), rel=1e-4)
    assert torch.autograd.grad(exact, coefficients)[0].abs().max() < 0.01


def test_offsets_even_out_the_worst_groups():
    labels, attributes = torch.arange(8000) % 2, torch.arange(8000) // 2 % 2
    means = torch.tensor([[-6.0, -4], [1, 4]])[labels, attributes]  # the best threshold is -1.5
    gaps = means + 2 * torch.randn(8000, generator=seeded())
    offsets = equalising_offsets(torch.stack([0 * gaps, gaps], 1), labels, attributes)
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
