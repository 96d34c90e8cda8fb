"""Labels that were picked for being odd must not pass for a fair sample."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from lightning_clip.methods.base import UNKNOWN, Queries
from lightning_clip.methods.parts.picked import fair_weights


def picked_pool(world, seed):
    """Four fair labels, 30 drawn ones, and the 12 that the prompts get most wrong. Also logits."""
    pool = world.pool
    logits = 100 * pool.embeddings @ world.prompts.classes.T
    own = logits.log_softmax(1).gather(1, pool.labels[:, None])[:, 0]
    rows = torch.randperm(len(pool), generator=torch.Generator().manual_seed(seed))
    is_picked = torch.isin(torch.arange(len(pool)), torch.cat([rows[4:34], own.argsort()[:12]]))
    labels = pool.labels.where(is_picked.index_fill(0, rows[:4], True), UNKNOWN)
    return replace(pool, labels=labels, is_picked=is_picked), logits


def weights_of(world, pool, logits):
    return fair_weights(world.prompts, pool, pool.labelled().groups(), lambda rows: logits[rows])


def test_weighted_picks_give_the_error_rate_of_the_whole_pool(make_world):
    plain, weighted, true = torch.zeros(3)
    for seed in range(6):
        world = make_world([[380, 20], [20, 380]], seed, noise=0.25, lean=0)
        pool, logits = picked_pool(world, seed)
        errors = (logits.argmax(1) != world.pool.labels).float()
        seen = errors[pool.labels != UNKNOWN]
        plain = plain + seen.mean() / 6
        weighted = weighted + (seen * weights_of(world, pool, logits)).mean() / 6
        true = true + errors.mean() / 6
    assert plain > true + 0.15
    assert abs(weighted - true) < (plain - true) / 2


@pytest.mark.parametrize("seed", range(3))
def test_no_group_gains_weight_and_fair_labels_keep_theirs(make_world, seed):
    world = make_world(seed=seed)
    pool, logits = picked_pool(world, seed)
    weights, labelled = weights_of(world, pool, logits), pool.labelled()
    assert_close(labelled.groups().bincount(weights), labelled.groups().bincount().float())
    assert (weights[~labelled.is_picked] == 1).all()
    assert weights.min() < 1 < weights.max()


def test_only_picks_from_a_partly_labelled_pool_change_balanced(world):
    def scores(pool):
        return world.fit("balanced", pool).score(Queries(world.test.embeddings))

    pool, _ = picked_pool(world, 0)
    assert not torch.allclose(scores(pool), scores(replace(pool, is_picked=None)), atol=1e-3)
    assert_close(scores(replace(world.pool, is_picked=pool.is_picked)), scores(world.pool))


def test_a_few_picks_do_less_harm_to_good_prompts_when_hedged(make_world, monkeypatch):
    def errors():
        total = 0
        for seed in range(4):
            world = make_world([[380, 20], [20, 380]], seed, noise=0.25, lean=0)
            method = world.fit("balanced", picked_pool(world, seed)[0])
            scores = method.score(Queries(world.test.embeddings))
            total += int((scores.argmax(1) != world.test.labels).sum())
        return total

    hedged = errors()
    monkeypatch.setattr("lightning_clip.methods.parts.discriminant.HEDGED_ROWS", 0)
    assert hedged < errors()
