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


def test_held_out_scores_do_not_see_copies_in_the_same_unit(world):
    base = world.pool[torch.arange(30)]
    coin_flips = torch.randint(2, (30,), generator=torch.Generator().manual_seed(0))
    base = replace(base, labels=coin_flips)
    copies = base[torch.arange(30).repeat(5)]

    def held_out_accuracy(pool):
        held = Balanced().cross_fit(world.prompts, pool)
        return (held.predictions == held.pool.labels).float().mean()

    assert held_out_accuracy(copies) < 0.8
    assert held_out_accuracy(replace(copies, units=torch.arange(150))) > 0.95


def test_the_classifier_does_not_grow_with_the_pool(make_world):
    def size(count):
        method = make_world([[count, 20], [20, count]]).fit("balanced")
        return sum(tensor.numel() for tensor in take_apart(method)[1].values())

    assert size(50) == size(500)


def test_label_free_needs_no_image(world):
    assert world.worst_group(world.fit("label_free", pool=world.pool[torch.arange(0)])) > 0.6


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
