"""Unfamiliar images, and how a batch compares with training."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import fisher_exact
from torch.nn.functional import normalize

import lightning_clip
from lightning_clip import Classifier
from lightning_clip.serving import drift, unfamiliar
from lightning_clip.serving.drift import TrainingMix, drift_lines
from lightning_clip.serving.unfamiliar import Unfamiliar
from sphere_knn import reference

AXES = torch.eye(64)


def cloud(axis, count, noise=0.03, seed=0):
    scatter = torch.randn(count, 64, generator=torch.Generator().manual_seed(1000 * seed + axis))
    return normalize(AXES[axis] + noise * scatter, dim=1)


def fitted(*parts, units=None):
    points = torch.cat(parts)
    rows = torch.arange(len(points))
    return Unfamiliar.fit(points, rows if units is None else units, rows, seed=0)


def flagged(part, points):
    return float(part(points).float().mean())


def closest(part, points):
    return float(torch.cdist(normalize(part.centres.float()), points).min())


@pytest.mark.parametrize("count", [25, 100, 1000])
def test_images_like_the_pool_pass_and_others_are_flagged(count):
    part = fitted(cloud(0, count))
    assert flagged(part, cloud(0, 2000, seed=1)) < 0.05
    assert flagged(part, cloud(0, 200, noise=0.08)) == flagged(part, cloud(1, 200)) == 1


def test_the_flag_is_the_kernels_knn_density_against_a_limit():
    part, points = fitted(cloud(0, 300)), cloud(0, 500, noise=0.04, seed=1)
    density = reference.score(points, [part.centres], 1, "chord", "knn")[:, 0]
    assert len(part.limits.unique()) == 1
    assert 0.1 < flagged(part, points) < 0.9
    assert torch.equal(part(points), density > part.limits[0])


@pytest.mark.parametrize("noise", [0.02, 0.08], ids=["tight", "varied"])
@pytest.mark.parametrize("pool", [2000, 30_000])
def test_a_rare_group_is_familiar_without_any_label(noise, pool, monkeypatch):
    monkeypatch.setattr(unfamiliar, "SAMPLE", 2048)
    part = fitted(cloud(0, pool), cloud(1, 15, noise))
    assert flagged(part, cloud(1, 500, noise, seed=1)) < 0.1
    assert flagged(part, cloud(2, 200)) == flagged(part, cloud(0, 200, 0.07, seed=1)) == 1


def test_a_stray_training_image_does_not_make_everything_familiar():
    assert flagged(fitted(cloud(0, 100), cloud(1, 1)), cloud(2, 100)) == 1


def test_the_limit_holds_for_new_units_and_not_only_for_new_images_of_known_ones():
    scans = cloud(0, 60, 0.05).repeat_interleave(10, 0) + cloud(1, 600, 0.02) - AXES[1]
    part = fitted(normalize(scans), units=torch.arange(600) // 10)
    others = cloud(0, 500, 0.05, seed=1) + cloud(1, 500, 0.02, seed=1) - AXES[1]
    assert flagged(part, normalize(others)) < 0.05
    assert flagged(fitted(normalize(scans)), normalize(others)) > 0.9


@pytest.mark.parametrize("jitter", [0, 0.002], ids=["equal", "nearly equal"])
@pytest.mark.parametrize("seed", range(3))
def test_no_centre_gives_away_an_image_with_copies_or_a_lone_one(jitter, seed):
    pictures = torch.cat([cloud(0, 60, seed=seed), cloud(1, 1), cloud(2, 2)])
    copies = pictures[[0, 1, 61]].repeat_interleave(40, 0)
    copies = normalize(copies + cloud(3, len(copies), jitter) - AXES[3])
    usual = float(torch.pdist(pictures[:60]).min())
    assert closest(fitted(pictures, copies), pictures) > usual / 2


def test_no_centre_falls_on_a_frame_of_a_video():
    angles = torch.linspace(0, 1.5, 300)[:, None]
    frames = angles.cos() * AXES[1] + angles.sin() * AXES[2]
    assert closest(fitted(cloud(0, 200, 0.06), frames), frames) > 0.05


def test_the_pools_mean_less_all_centres_is_no_picture():
    pictures = cloud(0, 31, noise=0.1)
    centres = fitted(pictures).centres.float()
    across = torch.eye(64) - torch.linalg.pinv(centres) @ centres
    left = normalize(pictures.mean(0) @ across, dim=0)
    assert (normalize(pictures @ across) @ left).max() < 0.8


def test_too_few_pictures_give_no_references():
    assert fitted(cloud(0, 24)) is None
    assert fitted(cloud(0, 3).repeat(50, 1)) is None
    assert fitted(AXES[:1].repeat(50, 1)) is None


def test_a_run_fits_once_for_each_pool_and_never_on_scored_images(predict, monkeypatch):
    seen, fit = [], Unfamiliar.fit
    monkeypatch.setattr(Unfamiliar, "fit", lambda *a: seen.append(len(a[2])) or fit(*a))
    methods = ["zero_shot", "balanced", "balanced_star", "dat"]
    predict("--methods", str(methods))
    assert seen == [32, 24]
    predict("--data.evaluate", "val", "--settings.balanced.pool", "[train]")
    assert seen[2:] == [24]


def test_classify_and_predictor_flag_alike(cli, predict, varied_pets, tiny_clip):
    predict()
    options = ("--output", "new.parquet", "--images", "pets", "--classifier")
    assert "%), against " in cli("classify", *options, "out/classifiers/zero_shot").out

    classifier = Classifier.load("out/classifiers/balanced")
    part = classifier.part(Unfamiliar)
    keys, embeddings = lightning_clip.embed("pets", model={"name": tiny_clip})
    distances = torch.cdist(embeddings, normalize(part.centres.float())).amin(1)
    middle = distances.quantile(0.5)
    classifier.with_parts(replace(part, limits=0 * part.limits + middle)).save("strict")
    printed = cli("classify", *options, "strict").out
    assert "Unfamiliar: 24 of 48 (50.0%), clearly more than the" in printed
    table = lightning_clip.classify("strict", "pets")
    assert table.attrs["drift"] == pd.read_parquet("new.parquet").attrs["drift"]
    assert "\n".join(drift_lines(table.attrs["drift"])) in printed
    predictor = lightning_clip.Predictor.load("strict")
    flags = predictor([f"pets/{key}" for key in keys])["unfamiliar"].tolist()
    assert flags == table["unfamiliar"].tolist() == (distances > middle).tolist()
    assert predictor([])["unfamiliar"].tolist() == []


def test_a_classifier_without_references_does_not_call_images_familiar(cli, predict):
    predict("--methods", "[zero_shot]")
    options = ("--classifier", "out/classifiers/zero_shot", "--output", "new.parquet")
    assert "Unfamiliar: not checked" in cli("classify", *options, "--images", "pets").out
    assert "unfamiliar" not in pd.read_parquet("new.parquet")


def groups(sizes, seed):
    """For the tiny model: embeddings of cat/indoors, cat/outdoors, dog/indoors and so on."""
    labels, attributes = np.divmod(np.repeat(np.arange(4), sizes), 2)
    points = np.random.default_rng(seed).normal(0, 0.1, (len(labels), 16))
    points[:, :3] += np.stack([2 + 0 * labels, labels, attributes], 1)
    return points, labels, attributes


@pytest.fixture
def fit(tiny_clip):
    def fit(method, *columns, **more):
        task = {"classes": ["cat", "dog"], "attributes": ["indoors", "outdoors"]}
        return lightning_clip.fit(method, *columns, task=task, model={"name": tiny_clip}, **more)

    return fit


def compared(classifier, sizes, seed=1):
    return lightning_clip.classify_embeddings(classifier, groups(sizes, seed)[0]).attrs["drift"]


def test_a_changed_mix_is_named_and_a_like_or_small_one_is_not(fit):
    fit("linear_probe", *groups([400, 40, 40, 320], 0)).save("saved")
    classifier = Classifier.load("saved")
    alike = compared(classifier, [200, 20, 20, 160])
    assert [alike[key]["differs"] for key in ("unfamiliar", "classes", "groups")] == [False, [], []]
    assert alike["classes"]["training"] == pytest.approx({"cat": 0.55, "dog": 0.45}, abs=0.01)

    moved = compared(classifier, [60, 160, 20, 160])
    assert moved["classes"]["differs"] == []
    assert set(moved["groups"]["differs"]) == {"cat/indoors", "cat/outdoors"}
    assert "cat/outdoors 40% (5% in training)" in list(drift_lines(moved))[2]

    few = compared(classifier, [0, 0, 29, 0])
    assert [few[key]["differs"] for key in ("unfamiliar", "classes", "groups")] == [None] * 3
    assert "not compared" in list(drift_lines(few))[1]


def test_a_classifier_can_be_saved_after_it_was_used(fit):
    classifier = fit("linear_probe", *groups([20] * 4, 0))
    before = compared(classifier, [20] * 4)
    classifier.save("saved")
    assert compared("saved", [20] * 4) == before


def test_predictions_are_compared_with_predictions_and_not_with_labels(fit):
    points, labels, attributes = groups([200] * 4, 0)
    classifier = fit("zero_shot", points, 0 * labels, attributes)
    assert compared(classifier, [100] * 4)["classes"]["differs"] == []


def test_test_rows_leave_no_trace(fit):
    points, labels, attributes = groups([50] * 4, 0)
    splits = ["train", "test"] * 100
    other = np.where(np.arange(200)[:, None] % 2, -points, points)
    first, second = (fit("zero_shot", x, labels, attributes, splits) for x in (points, other))
    for kind in (Unfamiliar, TrainingMix):
        torch.testing.assert_close(first.part(kind).tensors(), second.part(kind).tensors())


def test_an_attribute_with_one_picture_is_not_stored_as_its_mean(fit):
    points, labels, attributes = groups([60, 10, 60, 0], 0)
    points[attributes == 1] = points[60]
    guides = fit("linear_probe", points, labels, attributes).part(TrainingMix).attributes
    assert (normalize(guides) @ normalize(torch.tensor(points).float()).T).max() < 0.99


def test_a_classifier_of_an_earlier_release_is_compared_with_nothing(fit):
    earlier = replace(fit("linear_probe", *groups([20] * 4, 0)), parts=())
    nothing = {"unfamiliar": None, "classes": None, "groups": None}
    assert compared(earlier, [20] * 4) == {"images": 80} | nothing


@pytest.mark.parametrize("seed", range(5))
def test_a_share_differs_where_fishers_test_says_so(seed):
    random = np.random.default_rng(seed)
    for _ in range(20):
        now, then = random.integers(20, 90, (2, 2))
        tails = [fisher_exact([now, then], side).pvalue for side in ("less", "greater")]
        wanted = ["a", "b"] if 4 * min(tails) < drift.CHANCE else []
        assert sorted(drift._of_mix(["a", "b"], now, then)["differs"]) == wanted
