"""DAT against its formulas, written out in float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from lightning_clip.errors import UserError
from lightning_clip.methods.base import Queries
from lightning_clip.methods.parts.herding import herd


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


def literal_scores(dat, z):
    references = iter(dat.bank.double().split(dat.sizes))
    scores = []
    for class_prompt, group_prompts in zip(dat.classes.double(), dat.groups.double(), strict=True):
        rescaled = []
        for prompt in group_prompts.numpy():
            if len(group := next(references).numpy()):
                factor = (slof(group, z, dat.k, dat.metric) + 1e-6) ** dat.lambda_
                rescaled.append(prompt @ z / factor if prompt @ z >= 0 else prompt @ z * factor)
        average = (sum(rescaled) + class_prompt.numpy() @ z) / (len(group_prompts) + 1)
        rule = {"max": rescaled, "average": [average], "full": [*rescaled, average]}
        scores.append(max(rule[dat.aggregation]))
    return scores


@pytest.mark.parametrize("aggregation", ["full", "max", "average"])
@pytest.mark.parametrize("metric", ["tangent", "chord"])
def test_scores_equal_the_formulas(make_world, aggregation, metric):
    world = make_world([[60, 9], [1, 45], [20, 30]])
    dat = world.fit("dat", n=24, aggregation=aggregation, metric=metric)
    assert {0, 24} < set(dat.sizes)
    dat.groups = dat.groups * torch.tensor([1.0, -1.0])[:, None]  # negative cosines too
    queries = world.test.embeddings[:12]
    expected = torch.tensor([literal_scores(dat, z) for z in queries.double().numpy()])
    assert_close(dat.score(Queries(queries)), expected, rtol=1e-3, atol=1e-5)


def test_herding_follows_its_definition(world):
    points, chosen = world.pool.embeddings[:50].double(), []
    for step in range(1, 51):
        gaps = (points.mean(0) - (points + points[chosen].sum(0)) / step).norm(dim=1)
        gaps[chosen] = torch.inf
        chosen.append(int(gaps.argmin()))
    assert herd(points.float(), 20).tolist() == chosen[:20]
    assert herd(points.float(), 99).tolist() == chosen


@pytest.mark.parametrize("name", ["dat", "dat_ensemble"])
@pytest.mark.parametrize("estimator", ["slof", "lof", "knn"])
def test_a_variant_equals_a_new_fit(world, name, estimator):
    settings = {"n": 14, "k": 4, "lambda_": 2, "estimator": estimator}
    wide, fresh = world.fit(name), world.fit(name, **settings)
    narrow = wide.variant(**settings)
    assert_close(world.scores(narrow), world.scores(fresh))
    neighbors = wide.variant(n=14).neighbors(world.test.embeddings)
    assert_close(narrow.density_of(neighbors), fresh.density(world.test.embeddings))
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
    assert torch.equal(world.fit("dat_star").references(), dat.references())


def test_dat_star_can_keep_some_of_the_wordings(make_world):
    world = make_world(attribute_wordings={"a0": ["a0", "a1 too", "a1 again"], "a1": ["a1"]})
    plain = make_world(attribute_wordings={"a0": ["a0"], "a1": ["a1"]}).fit("dat_star")
    assert torch.equal(world.fit("dat_star", wordings=["a0"]).bank, plain.bank)
    assert not torch.equal(world.fit("dat_star").bank, plain.bank)
    with pytest.raises(UserError, match="Did you mean 'a1 too'"):
        world.fit("dat_star", wordings=["a1 to"])


def test_the_ensemble_takes_the_geometric_mean_over_its_sets(world):
    ensemble = world.fit("dat_ensemble", n=12, k=3, sets=5)
    sets = [rows.double().numpy() for rows in ensemble.reference_sets()]
    z = world.test.embeddings[:1]
    each = np.array([slof(rows, z[0].double().numpy(), 3, "tangent") for rows in sets])
    expected = torch.tensor(each.reshape(1, 2, 2, 5).prod(3) ** (1 / 5))
    assert_close(ensemble.density(z).double(), expected, rtol=1e-4, atol=0)
    assert len(set(each[:5])) == 5


def test_the_ensemble_ignores_rounding_in_the_pool(world):
    noise = torch.randn(world.pool.embeddings.shape, generator=torch.Generator().manual_seed(0))
    noisy = replace(world.pool, embeddings=normalize(world.pool.embeddings + 1e-3 * noise, dim=1))
    before, after = (world.scores(world.fit("dat_ensemble", p)) for p in (world.pool, noisy))
    assert (before.argmax(1) != after.argmax(1)).float().mean() < 0.01


def test_a_group_that_is_left_out_is_named(make_world, monkeypatch):
    warnings = []
    monkeypatch.setattr("lightning_clip.console.log.warning", warnings.append)
    make_world([[30, 1], [30, 30]]).fit("dat")
    assert len(warnings) == 1
    assert "c0/a1" in warnings[0]
