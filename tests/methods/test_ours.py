"""`balanced`, `balanced_star`, `label_free` and `auto`."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from lightning_clip.methods.balanced import Balanced
from lightning_clip.methods.base import UNKNOWN
from lightning_clip.methods.storage import take_apart

THREE_BY_THREE = [[150, 12, 12], [12, 150, 12], [12, 12, 150]]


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


def test_a_class_with_no_label_is_still_predicted(make_world):
    world = make_world(THREE_BY_THREE, noise=0.1)
    pool = replace(world.pool, labels=world.pool.labels.where(world.pool.labels != 1, UNKNOWN))
    method = world.fit("balanced", pool)
    assert world.worst_group(method) > 0.8
    assert_close(world.scores(method).exp().sum(1), torch.ones(len(world.test)))


def test_an_empty_group_is_inferred_from_the_other_class(make_world):
    world = make_world([[150, 40], [0, 150]], subclasses={"c0": ["x"], "c1": ["y"]}, noise=0.1)
    assert world.worst_group(world.fit("balanced")) > 0.9


@pytest.mark.parametrize("name", ["balanced", "auto"])
@pytest.mark.parametrize(
    "sizes",
    [[[150, 0], [0, 150]], [[150, 1], [1, 150]], [[80, 0], [0, 80], [80, 0], [0, 80]]],
)
def test_where_the_labels_cannot_tell_class_from_cue_the_prompts_do(make_world, name, sizes):
    world = make_world(sizes, noise=0.12)
    assert world.worst_group(world.fit("linear_probe")) < 0.5
    assert world.worst_group(world.fit(name)) > 0.85


def test_blind_prompts_do_not_keep_confounded_classes_from_being_learnt(make_world):
    world = make_world([[150, 0], [0, 150]], subclasses={"c0": ["x"], "c1": ["x"]})
    usual = world.test.labels == world.test.attributes
    predictions = world.scores(world.fit("balanced")).argmax(1)
    assert (predictions == world.test.labels)[usual].float().mean() > 0.95


@pytest.mark.parametrize(
    ("sizes", "named"),
    [
        ([[30, 0], [0, 30]], "'c0/a1', 'c1/a0'"),
        ([[30], [0], [30]], "'c1'"),
        ([[30, 1], [1, 30]], None),
    ],
)
def test_groups_that_were_never_seen_are_named(make_world, caplog, sizes, named):
    make_world(sizes).fit("balanced")
    assert f"no labelled image of {named}," in caplog.text if named else not caplog.text


@pytest.mark.parametrize("name", ["balanced", "auto"])
@pytest.mark.parametrize("held_out", [8000, 300])
def test_wrong_labels_that_fill_the_rare_groups_are_seen_through(
    make_world, monkeypatch, name, held_out
):
    monkeypatch.setattr("lightning_clip.methods.parts.discriminant.HELD_OUT", held_out)
    world = make_world([[400, 20], [20, 400]], noise=0.12)
    wrong = torch.arange(len(world.pool)) % 5 == 0
    pool = replace(world.pool, labels=world.pool.labels ^ wrong)
    assert world.worst_group(world.fit(name, pool)) > 0.9


def test_a_long_tail_of_classes_is_not_drowned(make_world):
    world = make_world([[300, 30], [6, 60], [10, 1], [0, 2], [1, 0]], noise=0.12)
    assert world.worst_group(world.fit("balanced")) > 0.8


def test_one_wrong_label_of_two_does_not_unseat_the_prompts(make_world):
    world = make_world([[100, 100], [100, 100]], noise=0.12)
    pool, labels = world.pool, torch.full_like(world.pool.labels, UNKNOWN)
    for y in (0, 1):  # both are typical images of class 0
        group = (pool.labels == 0) & (pool.attributes == y)
        labels[(pool.embeddings @ pool.embeddings[group].mean(0)).argmax()] = y
    assert world.worst_group(world.fit("balanced", replace(pool, labels=labels))) > 0.75


@pytest.mark.parametrize("seed", range(12))
def test_any_few_rows_give_probabilities(make_world, seed):
    source = torch.Generator().manual_seed(seed)
    sizes = torch.randint(4, (2 + seed % 3, 1 + seed % 4), generator=source) ** 2 // 2
    sizes[0, 0] += 1
    world = make_world(sizes.tolist(), seed)
    assert_close(world.scores(world.fit("balanced")).exp().sum(1), torch.ones(len(world.test)))


def test_held_out_scores_do_not_see_copies_in_the_same_unit(world):
    base = world.pool[torch.arange(30)]
    coin_flips = torch.randint(2, (30,), generator=torch.Generator().manual_seed(0))
    base = replace(base, labels=coin_flips)
    copies = base[torch.arange(30).repeat(5)]
    copies = replace(copies, embeddings=copies.embeddings + 1e-6 * torch.arange(150)[:, None])

    def held_out_accuracy(pool):
        held = Balanced().cross_fit(world.prompts, pool)
        return (held.predictions == held.pool.labels).float().mean()

    assert held_out_accuracy(copies) < 0.8
    assert held_out_accuracy(replace(copies, units=torch.arange(150))) > 0.95


def test_exact_copies_count_once(world):
    rows = torch.arange(60)
    copies = replace(world.pool[rows.repeat(5)], units=torch.arange(300))
    once, often = (world.fit("balanced", pool) for pool in (world.pool[rows], copies))
    assert_close(world.scores(often), world.scores(once))


def test_a_class_that_the_labelled_pool_lacks_is_left_to_the_prompts(make_world):
    world = make_world([[300], [0]], noise=0.3, lean=0, subclasses={})
    predictions = [world.scores(world.fit(name)).argmax(1) for name in ("balanced", "zero_shot")]
    assert torch.equal(*predictions)


def test_the_classifier_does_not_grow_with_the_pool(make_world):
    def size(count):
        method = make_world([[count, 20], [20, count]]).fit("balanced")
        return sum(tensor.numel() for tensor in take_apart(method)[1].values())

    assert size(50) == size(500)


def test_label_free_needs_no_image(world):
    assert world.worst_group(world.fit("label_free", pool=world.pool[torch.arange(0)])) > 0.6


@pytest.mark.parametrize("sizes", [[[300], [300]], [[540], [60]]])
def test_label_free_moves_a_border_that_the_prompts_misplace(make_world, sizes):
    world = make_world(sizes, noise=0.22, lean=0, subclasses={})
    prompts = world.prompts.classes * 0.3
    prompts[0] += 0.02 * world.pool.embeddings.mean(0)  # this one suits every image
    world.prompts.classes = prompts
    assert world.worst_group(world.fit("zero_shot")) < 0.5
    assert world.worst_group(world.fit("label_free")) > 0.8


def test_a_tiny_pool_of_one_class_does_not_spoil_good_prompts(make_world):
    worlds = [make_world([[4], [0]], seed, noise=0.3, lean=0) for seed in range(5)]
    losses = [
        world.worst_group(world.fit("zero_shot")) - world.worst_group(world.fit("label_free"))
        for world in worlds
    ]
    assert sum(losses) / len(losses) < 0.02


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
    assert auto.chosen.sets == [128] * 4
