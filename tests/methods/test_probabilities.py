"""Held-out scores, the probabilities fitted on them, and their calibration error."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchmetrics.functional.classification import binary_calibration_error

from lightning_clip.config.task import Task
from lightning_clip.methods.base import UNKNOWN, HeldOutScores, Queries
from lightning_clip.methods.registry import CATALOG, make_method
from lightning_clip.metrics.breakdown import Groups
from lightning_clip.metrics.decisions import BINS, calibration_error, mix_weights, noise_floor
from lightning_clip.serving.fitting import has_probabilities
from lightning_clip.serving.probabilities import Probabilities

MIXES = {
    "balanced": "groups",
    "balanced_star": "guessed groups",
    "auto": "groups",
    "linear_probe": "pool",
    "class_weighted": "classes",
    "group_weighted": "groups",
    "jtt": "classes",
    "dfr": "groups",
}


def gaussians(shares, count=20_000, seed=0):
    """Log likelihoods [N, C] of points around the corners of a simplex, and their classes."""
    source = torch.Generator().manual_seed(seed)
    labels = torch.multinomial(torch.tensor(shares), count, True, generator=source)
    means = 1.5 * torch.eye(len(shares))
    points = means[labels] + torch.randn(count, len(shares), generator=source)
    return points @ means, labels


def error(probabilities, labels, weights):
    sure, best = probabilities.double().max(1)
    return calibration_error(sure.numpy(), (best == labels).numpy(), weights)


def fit_on(world, name, pool=None):
    pool = replace(world.pool if pool is None else pool)
    pool = replace(pool, is_val=torch.zeros_like(pool.is_val))
    method = world.fit(name, pool)
    return method, method.held_out_scores(world.prompts, pool)


def test_the_methods_that_have_probabilities():
    assert {name for name in CATALOG if has_probabilities(make_method(name, {}))} == set(MIXES)


@pytest.mark.parametrize("scale", [1e-4, 1, 300])
def test_the_true_sharpness_is_found_at_any_scale(scale):
    logits, labels = gaussians([1.0, 1.0, 1.0])
    fitted = Probabilities.fit(HeldOutScores(logits * scale, labels, labels * 0 + 1.0, "classes"))
    assert fitted.sharpness * scale == pytest.approx(1, rel=0.03)


def test_class_shares_give_the_posterior_of_bayes_rule():
    shares, wanted = torch.tensor([0.6, 0.3, 0.1]), torch.tensor([0.05, 0.15, 0.8])
    logits, labels = gaussians(shares.tolist())
    scores = 2 * (logits + shares.log())
    fitted = Probabilities.fit(HeldOutScores(scores, labels, labels * 0 + 1.0, "pool"))
    found = fitted.with_shares([1, 3, 16])(scores)
    assert_close(found, (logits + wanted.log()).softmax(1), atol=0.03, rtol=0)


def test_flawless_or_useless_images_give_neither_certainty_nor_another_order():
    labels = torch.arange(40) % 2
    scores = torch.eye(2)[labels]
    for sign, sure in ((1, 41 / 42), (-1, 0.5)):
        fitted = Probabilities.fit(HeldOutScores(sign * scores, labels, torch.ones(40), "classes"))
        assert float(fitted(scores)[0, 0]) == pytest.approx(sure, abs=1e-3)
        assert torch.equal(fitted(scores).argmax(1), labels)
    assert not Probabilities.fit(HeldOutScores(scores[:19], labels[:19], torch.ones(19), "pool"))


@pytest.mark.parametrize("name", MIXES)
def test_probabilities_hold_on_new_images_of_the_stated_mix(make_world, name):
    world = make_world([[1500, 400], [400, 900]], noise=0.3)
    pool, new = world.pool[torch.arange(800)], world.pool[torch.arange(800, 3200)]
    method, held = fit_on(world, name, pool)
    fitted = Probabilities.fit(held)
    groups, of_pool = (Groups(p.labels, p.attributes, world.prompts.task) for p in (new, pool))
    weights = mix_weights(groups, fitted.mix, fitted.shares, of_pool)
    assert fitted.mix == MIXES[name]
    assert error(fitted(method.score(Queries(new.embeddings))), new.labels, weights) < 0.05


def test_auto_calibrates_the_rival_that_it_chose(make_world):
    world = make_world([[100, 100], [100, 100]], noise=0.1)
    pool, new = (replace(p, labels=p.labels ^ p.attributes) for p in (world.pool, world.test))
    auto, held = fit_on(world, "auto", pool)
    assert auto.choice.startswith("dat")
    scores = auto.score(Queries(new.embeddings))
    probabilities = Probabilities.fit(held)(scores)
    assert torch.equal(probabilities.argmax(1), scores.argmax(1))
    assert error(probabilities, new.labels, np.ones(len(new))) < 0.04


@pytest.mark.parametrize("name", ["linear_probe", "class_weighted", "jtt", "dfr"])
@pytest.mark.parametrize("link", ["unit", "embedding"])
def test_a_probe_is_not_scored_on_copies_of_what_it_fits_on(world, name, link):
    flips = torch.randint(2, (40,), generator=torch.Generator().manual_seed(0))
    copies = replace(world.pool[torch.arange(40)], labels=flips)[torch.arange(40).repeat(4)]
    if link == "unit":
        copies = replace(copies, embeddings=copies.embeddings + 1e-6 * torch.arange(160)[:, None])
    else:
        copies = replace(copies, units=torch.arange(160))
    _, held = fit_on(world, name, copies)
    assert (held.scores.argmax(1) == held.labels).float().mean() < 0.75


def test_a_probe_is_not_judged_on_picked_labels_blanks_or_a_class_it_cannot_learn(make_world):
    world = make_world([[30, 30], [30, 30], [1, 0]])
    pool, rows = world.pool, torch.arange(121)
    is_common = pool.labels < 2
    labels = pool.labels.masked_fill(is_common & (rows < 10), UNKNOWN)
    is_picked = is_common & (rows >= 100)
    _, held = fit_on(world, "linear_probe", replace(pool, labels=labels, is_picked=is_picked))
    assert len(held.labels) == (is_common & (rows >= 10) & (rows < 100)).sum()
    assert Probabilities.fit(held).with_shares([1, 1, 1])(held.scores).isfinite().all()


def test_the_calibration_error_and_its_floor():
    random = np.random.default_rng(0)
    sure, weights = random.uniform(0.5, 1, 600), random.integers(1, 4, 600)
    correct = random.random(600) < sure**2
    repeated = (torch.tensor(np.repeat(column, weights)) for column in (sure, correct))
    wanted = binary_calibration_error(*repeated, n_bins=BINS)
    assert calibration_error(sure, correct, weights) == pytest.approx(float(wanted))
    by_chance = [calibration_error(sure, random.random(600) < sure, weights) for _ in range(500)]
    assert noise_floor(sure, weights) == pytest.approx(np.mean(by_chance), rel=0.05)


@pytest.mark.parametrize(
    ("mix", "cells"), [("groups", [0.1, 0.1, 0.4, 0.4]), ("pool", [0.15, 0.05, 0, 0.8])]
)
def test_weights_make_the_scored_images_stand_for_the_mix(mix, cells):
    task = Task(classes=["a", "b"], attributes=["x", "y"])
    index = np.repeat([0, 1, 2, 3], [5, 1, 2, 9])
    pool = Groups([0, 0, 0, 0, 1], [0, 0, 0, 1, 1], task)
    weights = mix_weights(Groups(index // 2, index % 2, task), mix, [0.2, 0.8], pool)
    assert np.bincount(index, weights) == pytest.approx(cells)
