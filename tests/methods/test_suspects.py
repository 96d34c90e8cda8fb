"""The usual suspects, in a space where "the ocean" and "a forest" name the planted attribute."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import normalize

from lightning_clip.config.task import Task
from lightning_clip.methods.balanced import Balanced
from lightning_clip.methods.base import UNKNOWN, Pool, Prompts
from lightning_clip.methods.parts import attributes
from lightning_clip.methods.parts.suspects import Suspect, with_suspect

PLACES = ["a forest", "the ocean"]
CONFOUNDED = [[200, 0], [0, 200]]


def unnamed(world, names=(), meanings=None):
    """Without attribute labels. `meanings` says what the model takes some words for."""
    meanings = {"a forest": "a0", "the ocean": "a1"} if meanings is None else meanings
    embed = world.prompts.embed

    def knowing(texts):
        for word, meaning in meanings.items():
            texts = [text.replace(word, meaning) for text in texts]
        return embed(texts)

    task = world.prompts.task.replace(attributes=list(names), subclasses={})
    blank = torch.full_like(world.pool.labels, UNKNOWN)
    prompts = replace(world.prompts, task=task, embed=knowing)
    return replace(world, prompts=prompts, pool=replace(world.pool, attributes=blank))


def suspected(world):
    return with_suspect(world.prompts, world.pool).task


@pytest.fixture(autouse=True)
def two_suspects(monkeypatch):
    """In 48 dimensions, a long list of words would overlap any prompts by chance."""
    short = [Suspect("{attribute}", "a man, a woman"), Suspect("{attribute}", ", ".join(PLACES))]
    monkeypatch.setattr("lightning_clip.methods.parts.suspects.SUSPECTS", short)


def plain(make_world, sizes, seed=0):
    return make_world(sizes, seed, noise=0.13, lean=0.05)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sizes", [CONFOUNDED, [[200, 1], [1, 200]], [[12, 0], [0, 12]]])
def test_a_cue_that_the_labels_cannot_show_is_not_learnt(make_world, caplog, sizes, seed):
    world = plain(make_world, sizes, seed)
    knowing = unnamed(world)
    assert knowing.worst_group(knowing.fit("linear_probe")) < 0.5
    with caplog.at_level("INFO", "lightning_clip"):
        assert knowing.worst_group(knowing.fit("balanced")) > 0.8
    assert "look like 'a forest', 'the ocean'. That is a guess" in caplog.text
    assert "no labelled image of" not in caplog.text


@pytest.mark.parametrize(
    ("name", "has_labels"),
    [("label_free", False), ("balanced", True), ("auto", True), ("auto", False)],
)
def test_suspects_can_be_turned_off(make_world, monkeypatch, name, has_labels):
    world = unnamed(plain(make_world, CONFOUNDED))
    if not has_labels:
        world.pool = replace(world.pool, labels=world.pool.attributes)
    with_them, without = (world.scores(world.fit(name, suspects=on)) for on in (True, False))
    monkeypatch.setattr("lightning_clip.methods.parts.suspects.SUSPECTS", [])
    assert torch.equal(without, world.scores(world.fit(name)))
    assert not torch.equal(without, with_them)


@pytest.mark.parametrize("seed", range(3))
def test_codes_that_match_the_labels_by_luck_cost_nothing(make_world, seed):
    """The prompts lean the right way, but so faintly that they describe no image."""
    world = unnamed(plain(make_world, CONFOUNDED, seed))
    embed, classes = world.prompts.embed, world.prompts.task.classes

    def faint(texts):
        is_class = torch.tensor([any(name in text for name in classes) for text in texts])
        return normalize(embed(texts).lerp(embed(["a photo"]), 0.9 * is_class[:, None]), dim=1)

    assert suspected(world).attributes == PLACES
    assert not with_suspect(replace(world.prompts, embed=faint), world.pool).task.attributes


def test_unlabelled_images_are_enough_to_find_it(make_world):
    world = unnamed(plain(make_world, [[300, 15], [15, 300]]))
    world.pool = replace(world.pool, labels=world.pool.attributes)
    assert suspected(world).attributes == PLACES


@pytest.mark.parametrize("seed", range(3))
def test_no_suspect_is_found_in_one_cluster(make_world, seed):
    assert not suspected(unnamed(plain(make_world, [[200, 0], [200, 0]], seed))).attributes


@pytest.mark.parametrize(
    "meanings",
    [
        {"c0": "a0", "c1": "a1"},  # the classes are the places
        {"c0": "x", "c1": "y"},  # the prompts know nothing, so they may be
    ],
)
def test_a_suspect_that_may_be_the_class_is_left_alone(make_world, meanings):
    world = plain(make_world, CONFOUNDED)
    world = unnamed(world, meanings=meanings | {"a forest": "a0", "the ocean": "a1"})
    assert not suspected(world).attributes


@pytest.mark.parametrize(("fit", "is_taken"), [(0.03, False), (0.06, True)])
def test_prompts_that_plainly_fit_may_speak_a_little_of_a_suspect(fit, is_taken):
    anything, bird, place, *_ = torch.eye(8)
    signs = torch.tensor([-1.0, 1.0]).repeat(50)[:, None]
    noise = 0.02 * torch.randn(100, 8, generator=torch.Generator().manual_seed(0))
    images = 0.3 * anything + signs * (0.3 * bird + 0.3 * place) + noise
    step = fit / 0.4 * (0.89 * bird + 0.45 * place)  # it overlaps the places by 0.45
    meanings = {"c0": -step, "c1": step, "forest": -place, "ocean": place}

    def embed(texts):
        return torch.stack(
            [anything + sum(v for w, v in meanings.items() if w in t) for t in texts]
        )

    labels, rows = (signs[:, 0] > 0).long(), torch.arange(100)
    pool = Pool(images, labels, torch.full_like(labels, UNKNOWN), rows < 0, rows)
    task = with_suspect(Prompts(Task(classes=["c0", "c1"]), embed), pool).task
    assert task.attributes == PLACES * is_taken


def test_only_a_suspect_of_its_own_kind_rewords_an_attribute(make_world):
    world = plain(make_world, CONFOUNDED)
    task = suspected(unnamed(world, ["a1 a5", "a0 a6"]))
    assert [texts[1:] for texts in task.attribute_wordings.values()] == [[p] for p in PLACES[::-1]]
    other = unnamed(world, ["a5", "a6"])
    assert suspected(other) is other.prompts.task


@pytest.mark.parametrize("exceptions", [0, 8])
def test_only_real_exceptions_are_inferred(make_world, exceptions):
    world = plain(make_world, [[300, exceptions], [exceptions, 300]])
    pool, images = world.pool, world.pool.embeddings.clone()
    odd = (pool.attributes + pool.labels == 0).nonzero()[: 0 if exceptions else 16, 0]
    other, own = (images[pool.attributes == a].mean(0) for a in (1, 0))
    images[odd] += 0.5 * (other - own)  # halfway, so some would be taken for exceptions
    blank = replace(pool, embeddings=images, attributes=torch.full_like(pool.labels, UNKNOWN))
    inferred = attributes.with_attributes(world.prompts, blank).attributes
    assert (inferred != pool.attributes).sum() <= 2


def test_prompts_that_get_every_label_right_are_kept(make_world):
    world = unnamed(make_world(CONFOUNDED, noise=0.1, lean=0), meanings={})
    assert world.worst_group(world.fit("linear_probe")) < 0.5
    assert world.worst_group(world.fit("balanced")) > 0.9


@pytest.mark.parametrize(("sizes", "warns"), [(CONFOUNDED, True), ([[200, 0], [200, 0]], False)])
def test_a_cue_with_no_word_and_no_exception_draws_a_warning(make_world, caplog, sizes, warns):
    unnamed(make_world(sizes, noise=0.22, lean=-0.02), meanings={}).fit("balanced")
    assert ("it may have learnt that" in caplog.text) == warns


def test_a_suspect_does_not_hide_a_second_cue(make_world):
    world = unnamed(make_world([[500, 60], [60, 500]], noise=0.1, lean=0.05))
    pool, source = world.pool, torch.Generator().manual_seed(0)
    marked = (torch.rand(len(pool), generator=source) < 0.12 + 0.76 * pool.labels).float()
    mark = 0.4 * normalize(torch.randn(pool.embeddings.shape[1], generator=source), dim=0)
    pool = replace(pool, embeddings=pool.embeddings + marked[:, None] * mark)
    assert with_suspect(world.prompts, pool).task.attributes == PLACES
    assert len(Balanced().cross_fit(world.prompts, pool).pool.attributes.unique()) == 4


def test_labels_that_were_picked_for_defying_the_prompts_do_not_clear_it(make_world):
    world = unnamed(make_world([[1500, 0], [0, 1500]], noise=0.16, lean=0))
    pool, rows = world.pool, torch.arange(len(world.pool))
    own, other = (world.prompts.classes[labels] for labels in (pool.labels, 1 - pool.labels))
    is_picked = torch.isin(rows, (pool.embeddings * (own - other)).sum(1).argsort()[:40])
    world.pool = replace(pool, labels=pool.labels.where(is_picked | (rows < 8), UNKNOWN))
    assert not suspected(world).attributes
    world.pool = replace(world.pool, is_picked=is_picked)
    assert suspected(world).attributes == PLACES
