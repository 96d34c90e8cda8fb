"""The search for cues, on embeddings with planted ones."""

import re
from dataclasses import replace

import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import adjusted_rand_score
from torch.nn.functional import normalize, one_hot
from torch.testing import assert_close

from lightning_clip.methods.base import UNKNOWN
from lightning_clip.methods.parts import cues
from lightning_clip.methods.parts.attributes import with_attributes, with_cues, without_cues
from lightning_clip.methods.parts.cues import find_cues

SKEWED = [[400, 20], [15, 200]]
CONFOUNDED = [[200, 0], [0, 200]]


def search(world, hint=None):
    return find_cues(world.pool.embeddings, world.pool.labels, world.prompts.classes, hint)


def agreement(found, truth):
    return adjusted_rand_score(truth.numpy(), found.values.numpy())


def told(world, attributes):
    """The world as its user knows it: these attribute names, and no attribute label."""
    prompts = replace(world.prompts, task=world.prompts.task.replace(attributes=attributes))
    blank = torch.full_like(world.pool.labels, UNKNOWN)
    return replace(world, prompts=prompts, pool=replace(world.pool, attributes=blank))


def mislabelled(world, share, seed):
    labels, source = world.pool.labels, torch.Generator().manual_seed(seed)
    count = int(labels.max()) + 1
    others = (labels + torch.randint(1, count, labels.shape, generator=source)) % count
    labels = labels.where(torch.rand(len(labels), generator=source) > share, others)
    return replace(world, pool=replace(world.pool, labels=labels))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "sizes",
    [
        SKEWED,
        [[300, 0], [100, 100]],  # one class never has the cue
        [[150, 8, 8], [8, 150, 8], [8, 8, 150]],
        [[150, 9], [9, 100], [40, 4], [2, 10], [1, 0], [0, 0], [0, 1]],  # a long tail
    ],
)
def test_the_planted_values_are_found(make_world, sizes, seed):
    world = make_world(sizes, seed, noise=0.12)
    assert agreement(search(world), world.pool.attributes) > 0.95


def test_a_cue_comes_with_its_direction_and_strength(make_world):
    world = make_world([[4000, 4000], [0, 0]], noise=0.12)
    first, second = (world.pool.embeddings[world.pool.attributes == a] for a in (0, 1))
    step = second.mean(0) - first.mean(0)
    planted = step.norm() / (first @ normalize(step, dim=0)).std()

    world = make_world(SKEWED, noise=0.12)
    (cue,) = search(world).found
    sign = 1 if (cue.sides == world.pool.attributes).float().mean() > 0.5 else -1
    assert sign * cue.direction @ normalize(step, dim=0) > 0.95
    assert cue.strength == pytest.approx(float(planted), rel=0.15)


@pytest.mark.parametrize("seed", range(3))
def test_the_hardest_images_of_well_prompted_classes_are_no_exceptions(seed):
    labels = torch.arange(1200) % 2
    embeddings = 0.08 * torch.randn(1200, 32, generator=torch.Generator().manual_seed(seed))
    embeddings[:, 0] += labels
    embeddings[:60, 0] += 0.8 * (1 - 2 * labels[:60])  # most of the way to the other class
    embeddings[:, 1] += 3
    prompts = torch.zeros(2, 32)
    prompts[1, 0] = 1
    assert not find_cues(normalize(embeddings, dim=1), labels, prompts).found


def test_two_cues_are_both_found(make_world):
    world = make_world([[500, 60], [60, 500]], noise=0.1)
    pool, source = world.pool, torch.Generator().manual_seed(0)
    marked = (torch.rand(len(pool), generator=source) < 0.12 + 0.76 * pool.labels).long()
    mark = 0.4 * normalize(torch.randn(pool.embeddings.shape[1], generator=source), dim=0)
    world.pool = replace(pool, embeddings=pool.embeddings + marked[:, None] * mark)
    found = search(world)
    assert agreement(found, 2 * pool.attributes + marked) > 0.95
    first, *later = found.found
    for cue in later:  # each looked at one side of the first
        assert len(first.sides[cue.sides != UNKNOWN].unique()) == 1


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("sizes", "wrong"),
    [
        ([[300], [150]], 0),
        ([[20], [15]], 0),
        ([[150, 150], [80, 80]], 0),  # an attribute that says nothing of the class
        ([[300], [300]], 0.15),
        ([[120]] * 5, 0.2),
    ],
)
def test_nothing_is_found_where_nothing_misleads(make_world, sizes, wrong, seed):
    found = search(mislabelled(make_world(sizes, seed, noise=0.08), wrong, seed))
    assert not found.found and not found.values.any()


@pytest.mark.parametrize("seed", range(3))
def test_a_cue_is_found_among_wrong_labels(make_world, seed):
    world = mislabelled(make_world([[400, 50], [50, 400]], seed, noise=0.12), 0.1, seed)
    assert agreement(search(world), world.pool.attributes) > 0.95


def test_rows_beyond_the_sample_get_their_values_too(make_world, monkeypatch):
    monkeypatch.setattr(cues, "SAMPLE", 400)
    world = make_world([[1500, 150], [100, 900]], noise=0.12)
    assert agreement(search(world), world.pool.attributes) > 0.98


def test_a_hint_finds_a_cue_that_has_no_exception(make_world):
    world = make_world(CONFOUNDED, noise=0.12)
    assert not search(world).found
    meant, other, plain = world.prompts.embed(["a1", "a7", "a photo"])
    assert agreement(search(world, meant - plain), world.pool.attributes) > 0.95
    step = normalize((2.0 * world.pool.labels - 1) @ world.pool.embeddings, dim=0)
    unrelated = other - plain - ((other - plain) @ step) * step
    assert not search(world, unrelated).found


def test_held_out_scores_equal_fits_without_the_row():
    source = torch.Generator().manual_seed(0)
    points, targets = torch.randn(20, 5, generator=source), torch.randn(20, 1, generator=source)
    strata = torch.arange(20) % 2
    members = one_hot(strata).float()
    x, y = (v - members @ torch.linalg.lstsq(members, v).solution for v in (points, targets))
    ridge = Ridge(cues.RIDGE * float(x.square().sum()), fit_intercept=False)
    offsets = (points - x).numpy() @ ridge.fit(x, y[:, 0]).coef_
    rests = [torch.arange(20) != row for row in range(20)]
    own = [ridge.fit(x[rest], y[rest, 0]).predict(x[~rest])[0] for rest in rests]
    expected = (torch.tensor(own) + torch.tensor(offsets)).float()
    assert_close(cues._Reader(points, strata).held_out(targets)[:, 0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["balanced", "auto"])
@pytest.mark.parametrize("attributes", [[], ["a1"]])
def test_class_labels_alone_do_as_well_as_groups(make_world, monkeypatch, name, attributes):
    world = make_world(SKEWED, noise=0.15, subclasses={})
    with_groups = world.worst_group(world.fit(name))
    world = told(world, attributes)
    found = world.worst_group(world.fit(name))
    monkeypatch.setattr(cues, "MAX_VALUES", 1)
    assert found > with_groups - 0.03
    assert found > world.worst_group(world.fit(name)) + 0.05


def balanced_on(world):
    return with_cues(world.prompts, with_attributes(world.prompts, world.pool))


def test_one_word_steers_the_search(make_world):
    world = make_world([[200, 1], [1, 200]], noise=0.12)
    assert not balanced_on(told(world, [])).attributes.any()
    found = balanced_on(told(world, ["a1"])).attributes
    assert adjusted_rand_score(world.pool.attributes.numpy(), found.numpy()) > 0.9


@pytest.mark.parametrize("name", ["balanced", "auto"])
def test_an_attribute_that_is_not_the_cue_does_not_hide_it(make_world, name):
    world = make_world(SKEWED, noise=0.15, subclasses={})
    other = told(world, ["morning", "noon", "evening"])
    other.pool = replace(other.pool, attributes=torch.arange(len(world.pool)) % 3)
    crossed = balanced_on(other)
    truth = 3 * world.pool.attributes + other.pool.attributes
    assert adjusted_rand_score(truth.numpy(), crossed.attributes.numpy()) > 0.95
    assert torch.equal(without_cues(other.prompts, crossed).attributes, other.pool.attributes)
    assert other.worst_group(other.fit(name)) > world.worst_group(world.fit(name)) - 0.05


def test_an_attribute_that_is_the_cue_is_left_as_given(make_world):
    world = make_world(SKEWED, noise=0.15)
    slips = world.pool.attributes ^ (torch.arange(len(world.pool)) % 30 == 0)
    world.pool = replace(world.pool, attributes=slips)
    assert torch.equal(balanced_on(world).attributes, slips)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([[5], [5]], "needs 30 labelled images"),
        ([[50], [50]], "Found no clear cue"),
        (SKEWED, r"'c0: (400 \+ 20|20 \+ 400)'"),
        ([[300, 0], [100, 100]], "No labelled image shows 'c0' with"),
    ],
)
def test_the_outcome_is_logged(make_world, caplog, sizes, message):
    with caplog.at_level("INFO", "lightning_clip"):
        balanced_on(told(make_world(sizes, noise=0.1), []))
    assert re.search(message, caplog.text)


def with_odd_kind(world):
    """A tenth of the second class differs from the rest, in a way that is not the cue."""
    pool, images = world.pool, world.pool.embeddings.clone()
    odd = (pool.labels == 1).nonzero()[: int(pool.labels.sum()) // 10, 0]
    meant, plain = world.prompts.embed(["a1", "a photo"])
    hint, step = normalize(meant - plain, dim=0), (2.0 * pool.labels - 1) @ images / len(images)
    images[odd] -= 2 * (step - (step @ hint) * hint) - 0.4 * images.new_ones(1, 48) / 48**0.5
    return replace(world, pool=replace(pool, embeddings=normalize(images, dim=1))), hint


@pytest.mark.parametrize("seed", range(3))
def test_an_odd_kind_of_one_class_is_no_exception_to_a_named_cue(make_world, seed):
    world, hint = with_odd_kind(make_world(CONFOUNDED, seed, noise=0.1))
    assert agreement(search(world, hint), world.pool.attributes) == 1


def test_flawless_prompts_are_kept_where_only_one_class_is_split(make_world):
    world = make_world(CONFOUNDED, noise=0.1, lean=0, subclasses={})
    kinds = world.pool.labels * (torch.arange(len(world.pool)) % 4 == 0)
    other = told(world, ["plain", "odd"])
    other.pool = replace(other.pool, attributes=kinds)
    assert other.worst_group(other.fit("balanced")) > 0.9


def test_one_word_saves_a_pool_with_no_exception(make_world):
    world = make_world(CONFOUNDED, noise=0.15, subclasses={})
    blind, steered = (told(world, names) for names in ([], ["a1"]))
    with_groups = world.worst_group(world.fit("balanced"))
    assert blind.worst_group(blind.fit("balanced")) < 0.2
    assert steered.worst_group(steered.fit("balanced")) > with_groups / 2
