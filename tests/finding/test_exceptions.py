"""Suggestions on drawn embeddings, where each image's class and cue are known."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import normalize, one_hot

from lightning_clip.finding.exceptions import worth_labelling
from lightning_clip.methods.base import UNKNOWN, Pool
from lightning_clip.methods.label_free import LabelFree

WIDTH = 48


def world(seed, classes=2, rare=0.05, size=600, known=4):
    """A pool, the prompts, the true classes, and which images have another class's cue."""
    random = torch.Generator().manual_seed(seed)
    truth = torch.arange(size) % classes
    is_rare = torch.rand(size, generator=random) < rare
    is_rare[: known * classes] &= rare > 0.2
    cues = (truth + is_rare) % classes
    points = 0.15 * torch.randn(size, WIDTH, generator=random)
    points += 0.55 * one_hot(truth, WIDTH) + one_hot(cues + classes, WIDTH)
    labels = truth.masked_fill(torch.arange(size) >= known * classes, UNKNOWN)
    rows = torch.arange(size)
    pool = Pool(normalize(points, dim=1), labels, rows * 0 + UNKNOWN, rows < 0, rows, seed=seed)
    return pool, torch.eye(classes, WIDTH), truth, is_rare


def ask(pool, prompts, count, picked=None):
    prior, classes = LabelFree(), len(prompts)
    prior.weight, prior.bias = 10 * prompts.T, torch.zeros(classes)
    prior.parents, prior.class_count = torch.arange(classes), classes
    pool = replace(pool, is_picked=picked)
    return worth_labelling(pool, prompts, prior, pool.labels == UNKNOWN, count)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("seed", range(3))
def test_the_rare_groups_come_first(seed, classes):
    pool, prompts, truth, is_rare = world(seed, classes)
    rows = ask(pool, prompts, 40)
    assert is_rare[rows].sum() >= 10  # 2 by chance
    assert is_rare[rows[:10]].sum() >= 6
    assert len(truth[rows][is_rare[rows]].unique()) == classes


def test_blind_prompts_still_find_some_and_good_ones_find_more():
    blind = good = 0
    for seed in range(4):
        pool, prompts, _, is_rare = world(seed)
        blind += is_rare[ask(pool, prompts.roll(20, 1), 40)].sum()
        good += is_rare[ask(pool, prompts, 40)].sum()
    assert 2 * 8 < blind < good  # 8 by chance


def test_picks_are_ordinary_where_the_clusters_do_not_follow_the_classes():
    pool, prompts, _, _ = world(0, rare=0.5, known=20)
    assert ask(pool, prompts.roll(20, 1), 40).equal(ask(pool, prompts, 40))


def test_even_data_is_not_made_skewed():
    shares = []
    for seed in range(8):
        pool, prompts, _, is_rare = world(seed, rare=0.5, known=10)
        shares.append((is_rare[ask(pool, prompts, 40)].float().mean() - 0.5).abs())
    assert sum(shares) / len(shares) < 0.15


def test_a_second_round_finds_more():
    pool, prompts, truth, is_rare = world(0, size=1200)
    picked = torch.zeros(len(pool), dtype=torch.bool).index_fill(0, ask(pool, prompts, 20), True)
    pool = replace(pool, labels=truth.where(picked, pool.labels))
    assert is_rare[ask(pool, prompts, 20, picked)].sum() >= 6


def test_a_class_without_a_label_gets_the_first_rows():
    pool, prompts, truth, _ = world(0, classes=6)
    pool = replace(pool, labels=pool.labels.masked_fill(truth > 3, UNKNOWN))
    assert truth[ask(pool, prompts, 10)[:2]].tolist() == [4, 5]


def test_one_image_of_each_unit():
    pool, prompts, _, _ = world(0)
    pool = replace(pool, units=pool.units // 12)
    assert len(pool.units[ask(pool, prompts, 40)].unique()) == 40


@pytest.mark.parametrize("seed", range(30))
def test_any_pool_gives_distinct_open_rows(seed):
    random = torch.Generator().manual_seed(seed)
    size, classes, count = (int(torch.randint(2, top, (), generator=random)) for top in (30, 9, 30))
    pool, prompts, _, _ = world(seed, classes, size=size - 1, known=seed % 3)
    if seed % 5 == 0:  # copies of one picture
        pool = replace(pool, embeddings=pool.embeddings[:1].expand(len(pool), -1))
    rows = ask(pool, prompts, count)
    assert (pool.labels[rows] == UNKNOWN).all()
    assert len(rows.unique()) == len(rows) == min(count, int((pool.labels == UNKNOWN).sum()))
