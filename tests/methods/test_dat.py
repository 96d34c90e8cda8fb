"""DAT against its formulas, written out in float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from lightning_clip.config.load import load_config
from lightning_clip.methods.base import Queries
from lightning_clip.methods.parts.references import herd, herd_from
from lightning_clip.methods.registry import check_methods, method_class
from lightning_clip.methods.storage import put_together, take_apart
from lightning_clip.utils.errors import UserError


def log_map(mean, z):
    rest = z - (mean @ z) * mean
    return np.arctan2(np.linalg.norm(rest), mean @ z) * rest / np.linalg.norm(rest)


def slof(references, z, k, metric):
    if metric == "tangent":
        mean = references.mean(0) / np.linalg.norm(references.mean(0))
        references, z = np.stack([log_map(mean, r) for r in references]), log_map(mean, z)
    k = min(k, len(references) - 1)
    distances = np.linalg.norm(references - z, axis=1)
    nearest = np.argsort(distances)[:k]
    own = [np.sort(np.linalg.norm(references - references[o], axis=1))[k] for o in nearest]
    return np.mean(distances[nearest[-1]] / np.array(own))


def literal_scores(dat, sets_of_groups, queries):
    """`dat` gives the prompts and settings. A group that is left out has no sets."""

    def scores(z):
        groups = iter(sets_of_groups)
        for class_prompt, prompts in zip(dat.classes.double(), dat.groups.double(), strict=True):
            rescaled = []
            for prompt in prompts.numpy():
                if sets := next(groups):
                    each = [slof(rows.double().numpy(), z, dat.k, dat.metric) for rows in sets]
                    factor = (np.prod(each) ** (1 / len(each)) + 1e-6) ** dat.lambda_
                    rescaled.append(prompt @ z / factor if prompt @ z >= 0 else prompt @ z * factor)
            average = (sum(rescaled) + class_prompt.numpy() @ z) / (len(prompts) + 1)
            rule = {"max": rescaled, "average": [average], "full": [*rescaled, average]}
            yield max(rule[dat.aggregation])

    return torch.tensor([list(scores(z)) for z in queries.double().numpy()])


def literal_herding(points, n, chosen=()):
    points, chosen = points.double(), list(chosen)
    for step in range(len(chosen) + 1, min(n, len(points)) + 1):
        gaps = (points.mean(0) - (points + points[chosen].sum(0)) / step).norm(dim=1)
        gaps[chosen] = torch.inf
        chosen.append(int(gaps.argmin()))
    return chosen


def train_groups(world):
    pool = world.pool[~world.pool.is_val]
    count = world.prompts.groups.shape[:2].numel()
    return [pool.embeddings[pool.groups() == group] for group in range(count)]


def sets_by_group(dat):
    sets = iter(dat.reference_sets())
    return [[next(sets) for _ in range(count)] for count in dat.sets]


def flips(before, after):
    return (before.argmax(1) != after.argmax(1)).float().mean()


@pytest.mark.parametrize("aggregation", ["full", "max", "average"])
@pytest.mark.parametrize("metric", ["tangent", "chord"])
def test_one_herding_is_the_paper_s_method(make_world, aggregation, metric):
    world = make_world([[60, 9], [1, 45], [20, 30]])
    dat = world.fit("dat", n=24, herdings=1, shortlist=2, aggregation=aggregation, metric=metric)
    sets = [[z[literal_herding(z, 24)]] if len(z) > 1 else [] for z in train_groups(world)]
    assert [] in sets
    dat.groups = dat.groups * torch.tensor([1.0, -1.0])[:, None]  # negative cosines too
    queries = world.test.embeddings[:12]
    expected = literal_scores(dat, sets, queries)
    assert_close(dat.score(Queries(queries)), expected, rtol=1e-3, atol=1e-5)


def test_herding_follows_its_definition(world):
    points = world.pool.embeddings[:50]
    assert herd(points, 20).tolist() == literal_herding(points, 20)
    assert herd(points, 99).tolist() == literal_herding(points, 50)


@pytest.mark.parametrize("starts", [[[7, 3], [0, 9]], [[3], [4], [5], [6], [49]]])
def test_herdings_go_on_from_their_own_first_images(world, starts):
    """Two are too few to share a Gram matrix, and five are enough."""
    points = world.pool.embeddings[:50]
    expected = [literal_herding(points, 12, start) for start in starts]
    assert herd_from(points, 12, torch.tensor(starts)).tolist() == expected


def test_the_density_is_the_geometric_mean_over_different_herdings(make_world):
    world = make_world([[60, 40], [30, 45]])
    dat = world.fit("dat", n=12, k=3, herdings=5)
    for points, sets in zip(train_groups(world), sets_by_group(dat), strict=True):
        found = [(rows @ points.T).argmax(1).tolist() for rows in sets]
        assert len({rows[0] for rows in found}) > 2
        assert found == [literal_herding(points, 12, rows[:1]) for rows in found]
    queries = world.test.embeddings[:4]
    expected = literal_scores(dat, sets_by_group(dat), queries)
    assert_close(dat.score(Queries(queries)), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["dat", "dat_star"])
def test_rounding_flips_few_predictions(make_world, name):
    world = make_world([[600, 150], [150, 400]], noise=0.3)
    noise = torch.randn(world.pool.embeddings.shape, generator=torch.Generator().manual_seed(0))
    noisy = replace(world.pool, embeddings=normalize(world.pool.embeddings + 3e-3 * noise, dim=1))

    def flipped(**settings):
        return flips(*(world.scores(world.fit(name, p, **settings)) for p in (world.pool, noisy)))

    assert flipped() <= 0.025 < flipped(herdings=1)


def test_an_image_that_changes_group_leaves_the_other_draws_alone(make_world):
    world = make_world([[200, 90], [9, 120]])
    pool = world.pool[~world.pool.is_val]
    moved = pool.attributes.clone()
    moved[(pool.groups() == 0).nonzero()[0]] = 1
    before, after = (
        sets_by_group(world.fit("dat", p, n=20, herdings=16))
        for p in (pool, replace(pool, attributes=moved))
    )
    for old, new in zip(before[:2], after[:2], strict=True):
        assert sum(torch.equal(a[:2], b[:2]) for a, b in zip(old, new, strict=True)) >= 14
    for old, new in zip(before[2], after[2], strict=True):  # the group that borrows
        assert ((old @ new.T).amax(1) > 0.999).sum() >= 19


@pytest.mark.parametrize("size", [0, 1, 3, 6])
def test_small_groups_neither_take_over_nor_vanish(make_world, size):
    def worst_group(name, **settings):
        worlds = [make_world([[200, size], [size, 200]], seed, lean=0.02) for seed in range(3)]
        return np.mean([world.worst_group(world.fit(name, **settings)) for world in worlds])

    borrowing = worst_group("dat", herdings=8)
    assert borrowing > (0.3 if size == 1 else 0.7)
    assert borrowing > worst_group("dat", herdings=1) + 0.1


def test_a_small_group_keeps_its_images_and_borrows_those_of_its_attribute(make_world):
    world = make_world([[90, 90], [6, 90]], noise=0.05)
    groups = train_groups(world)
    for rows in sets_by_group(world.fit("dat", n=20))[2]:
        assert len(rows) == 20
        assert_close(rows[: len(groups[2])], groups[2], atol=1e-3, rtol=0)
        nearest = torch.cdist(rows, torch.stack([z.mean(0) for z in groups])).argmin(1)
        assert (nearest % 2 == 0).all()


@pytest.mark.parametrize("estimator", ["slof", "lof", "knn"])
def test_a_shortlist_predicts_what_measuring_every_group_does(make_world, estimator):
    world = make_world([[60, 30, 4]] * 4 + [[0, 1, 50]], noise=0.2)
    dat = world.fit("dat", n=16, k=5, herdings=6, estimator=estimator)
    whole, queries = dat.variant(shortlist=15), world.test.embeddings[::4]
    assert dat.uses_shortlist
    assert not whole.uses_shortlist
    short, full = (method.score(Queries(queries)) for method in (dat, whole))
    assert flips(short, full) < 0.03
    assert (short / full).amax(1).median() < 1.5
    assert_close(dat.score(Queries(queries[7:8])), short[7:8], rtol=1e-3, atol=1e-6)
    assert dat.score(Queries(queries[:0])).shape == (0, 5)
    groups = torch.randint(15, (len(queries), 3), generator=torch.Generator().manual_seed(0))
    ratios = dat.density_in(queries, groups) / whole.density(queries).flatten(1).gather(1, groups)
    assert ((ratios - 1).abs() < 1e-4).float().mean() > 0.99  # but where two neighbours tie


@pytest.mark.parametrize("herdings", [1, 4])
@pytest.mark.parametrize("estimator", ["slof", "lof", "knn"])
def test_a_variant_equals_a_new_fit(world, herdings, estimator):
    settings = {"k": 4, "lambda_": 2, "estimator": estimator}
    wide, fresh = (world.fit("dat", herdings=herdings, **given) for given in ({}, settings))
    assert_close(world.scores(wide.variant(**settings)), world.scores(fresh))
    densities = wide.densities(world.test.embeddings, [(4, estimator)])
    assert_close(densities[:, 0], fresh.density(world.test.embeddings))
    with pytest.raises(ValueError, match="new fit"):
        fresh.variant(n=15)


def test_a_second_fit_forgets_the_first(world):
    dat, other = world.fit("dat"), world.pool[~world.pool.is_val][torch.arange(150)]
    world.scores(dat)
    refitted = dat.fit(world.prompts, other)
    assert torch.equal(world.scores(refitted), world.scores(world.fit("dat", other)))


def test_a_large_power_does_not_overflow(world):
    dat = world.fit("dat", estimator="knn", lambda_=150, aggregation="max")
    scores = world.scores(dat)
    assert scores.max() > torch.finfo(torch.float32).max
    assert (scores[:, 0] != scores[:, 1]).all()


def test_dat_star_is_dat_on_zero_shot_attributes(world):
    guessed = (world.pool.embeddings @ world.prompts.attributes.T).argmax(1)
    dat = world.fit("dat", replace(world.pool, attributes=guessed))
    assert torch.equal(world.scores(world.fit("dat_star")), world.scores(dat))


def test_dat_star_prefers_the_further_wordings(make_world):
    world = make_world(noise=0.05, attribute_wordings={"a0": ["a1", "big a1"], "a1": ["a0"]})
    dat = world.fit("dat", replace(world.pool, attributes=1 - world.pool.attributes))
    assert torch.equal(world.scores(world.fit("dat_star")), world.scores(dat))


def test_dat_star_can_keep_some_of_the_wordings(make_world):
    world = make_world(attribute_wordings={"a0": ["a0", "a1 too", "a1 again"], "a1": ["a1"]})
    plain = make_world(attribute_wordings={"a0": ["a0"], "a1": ["a1"]}).fit("dat_star")
    assert torch.equal(world.fit("dat_star", wordings=["a0"]).owners, plain.owners)
    assert not torch.equal(world.fit("dat_star").owners, plain.owners)
    with pytest.raises(UserError, match="Did you mean 'a1 too'"):
        world.fit("dat_star", wordings=["a1 to"])


@pytest.mark.parametrize(("herdings", "note"), [(1, "leaves out"), (2, "guesses")])
def test_a_group_with_under_two_images_is_named(make_world, monkeypatch, herdings, note):
    warnings = []
    monkeypatch.setattr("lightning_clip.utils.console.log.warning", warnings.append)
    make_world([[30, 1], [30, 30]]).fit("dat", herdings=herdings)
    assert len(warnings) == 1
    assert "c0/a1" in warnings[0]
    assert note in warnings[0]


@pytest.mark.parametrize(
    "options",
    [
        {"methods": ["dat_ensemble"]},
        {"settings": {"dat_ensemble": {"sets": 4}}},
        {"sweep": {"method": "dat_ensemble", "grid": {"k": [3]}}},
    ],
)
def test_a_config_that_names_dat_ensemble_is_told_what_to_write(options):
    with pytest.raises(UserError, match=r"Write dat in its place.*herdings"):
        config = load_config(None, options)
        check_methods(config)
        method_class(config.sweep.method)


@pytest.mark.parametrize("name", ["dat", "dat_star", "dat_ensemble", "auto"])
def test_a_classifier_of_release_0_2_0_scores_as_it_did(make_world, name):
    """Ten groups, of which one is small and one left out: none borrows, and all are measured."""
    world = make_world([[30, 30]] * 4 + [[6, 0]])
    count = 3 if name == "dat_ensemble" else 1
    sets = [[z[i : i + 8] for i in range(count)] if len(z) else [] for z in train_groups(world)]
    sets[8] = sets[8][:1] * count
    rows = torch.cat([rows for group in sets for rows in group])
    tensors = {"bank": rows, "classes": world.prompts.classes, "groups": world.prompts.groups}
    settings = {"n": 8, "k": 5, "lambda_": 10.0, "estimator": "slof", "pool": ["train"]}
    if name == "dat_ensemble":
        settings["sets"] = count
        tensors["bank"], tensors["picks"] = rows.unique(dim=0, return_inverse=True)
    sizes = [sum(map(len, group)) for group in sets]
    saved = {"name": name, "settings": settings, "values": {"sizes": sizes}, "parts": {}}
    if name == "auto":
        parts, values = {"chosen": saved | {"name": "dat"}}, {"choice": "dat with lambda 10"}
        saved = {"name": name, "settings": {}, "values": values, "parts": parts}
        tensors = {f"chosen.{key}": tensor for key, tensor in tensors.items()}
    method, queries = put_together(saved, tensors), Queries(world.test.embeddings[:6])
    expected = literal_scores(getattr(method, "chosen", method), sets, queries.embeddings)
    assert_close(method.score(queries), expected, rtol=1e-3, atol=1e-5)
    assert torch.equal(put_together(*take_apart(method)).score(queries), method.score(queries))


def test_a_classifier_of_a_later_format_is_refused(world):
    description, tensors = take_apart(world.fit("zero_shot"))
    with pytest.raises(UserError, match="Upgrade"):
        put_together(description | {"version": 99}, tensors)
