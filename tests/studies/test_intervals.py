import numpy as np
import pytest
from scipy.stats import binomtest

from lightning_clip.metrics.intervals import Sample

TRIALS = 300
# 95% less two standard errors of 300 trials.
ENOUGH = 0.925

WORLDS = {
    # True accuracies of two classifiers, units in each group, images of each unit in each group
    "one clear worst": ([0.9, 0.55, 0.75, 0.95], [0.9, 0.85, 0.8, 0.92], 200, 1),
    "all tied": ([0.8] * 4, [0.8] * 4, 200, 1),
    "near ties": ([0.8, 0.83, 0.86, 0.9], [0.9, 0.86, 0.83, 0.81], 200, 1),
    "tied against clear": ([0.9] * 40, [0.7] + [0.95] * 39, 42, 1),
    "hardly any errors": ([0.99, 0.98], [0.995, 0.97], 20, 1),
    "patients": ([0.9, 0.7, 0.8], [0.85, 0.8, 0.9], 30, 10),
    "few patients": ([0.9, 0.9], [0.9, 0.8], 8, 25),
}


def simulate(rng, first, second, units, images):
    """Every unit has images in every group. Most share the unit's luck, as do the classifiers."""
    group, unit, _ = np.indices((len(first), units, images)).reshape(3, -1)

    def luck():
        own = rng.random(len(unit))
        shared = (rng.random(len(unit)) < 0.8) & (images > 1)
        return np.where(shared, rng.random(units)[unit], own)

    a = luck()
    b = np.where(rng.random(len(unit)) < 0.7, a, luck())
    sample = Sample(group, unit if images > 1 else np.arange(len(unit)))
    return sample.estimate(a < np.array(first)[group]), sample.estimate(b < np.array(second)[group])


def covers(interval, truth):
    return interval[0] <= truth <= interval[1]


@pytest.mark.parametrize("world", WORLDS)
def test_intervals_cover_the_truth(world):
    first, second, *sizes = WORLDS[world]
    rng, held = np.random.default_rng(0), []
    for _ in range(TRIALS):
        a, b = simulate(rng, first, second, *sizes)
        worst = covers(a.worst_interval(), min(first))
        paired = covers(a.difference_interval(b), min(first) - min(second))
        held.append((worst, paired, np.argmin(first) in a.contenders))
    print(world, np.mean(held, 0).round(3))
    assert np.mean(held, 0).min() >= ENOUGH


def test_many_small_groups_have_no_distinguishable_worst():
    rng = np.random.default_rng(0)
    found = [simulate(rng, [0.9] * 480, [0.9] * 480, 42, 1)[0] for _ in range(30)]
    assert np.mean([a.accuracy.min() for a in found]) == pytest.approx(0.74, abs=0.02)
    assert sum(covers(a.worst_interval(), 0.9) for a in found) >= 28
    assert min(len(a.contenders) for a in found) > 100


@pytest.mark.parametrize("hits", [0, 1, 17, 39, 40])
def test_independent_images_get_the_exact_binomial_interval(hits):
    found = Sample(np.zeros(40, int), np.arange(40)).estimate(np.arange(40) < hits)
    assert found.worst_interval() == pytest.approx(tuple(binomtest(hits, 40).proportion_ci()))


def test_a_clear_worst_group_keeps_its_own_interval():
    groups, places = np.indices((3, 500)).reshape(2, -1)
    found = Sample(groups, np.arange(1500)).estimate(places < np.array([450, 250, 400])[groups])
    assert found.contenders.tolist() == [1]
    assert found.worst_interval() == pytest.approx(tuple(binomtest(250, 500).proportion_ci()))


@pytest.mark.parametrize("hits", [30, 40])
def test_copies_of_an_image_add_no_certainty(hits):
    units = np.arange(40).repeat(10)
    found = Sample(np.zeros(400, int), units).estimate(units < hits)
    assert found.worst_interval() == pytest.approx(tuple(binomtest(hits, 40).proportion_ci()))


def test_pairing_reveals_a_gain_that_separate_intervals_hide():
    images = np.arange(1000)
    sample = Sample(np.zeros(1000, int), images)
    better, worse = sample.estimate(images < 720), sample.estimate(images < 700)
    assert better.worst_interval()[0] < worse.worst_interval()[1]
    low, high = better.difference_interval(worse)
    assert 0.005 < low < 0.02 < high < 0.035
    assert worse.difference_interval(better) == (-high, -low)
