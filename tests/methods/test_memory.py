"""No method makes a tensor of all rows by all groups or classes, other than its result."""

from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from lightning_clip.methods.base import Queries
from lightning_clip.methods.registry import CATALOG

NAMES = [name for name in CATALOG if not name.startswith("blip")]
SETTINGS = {
    "dat": {"n": 8, "k": 3, "herdings": 2},
    "dat_star": {"n": 8, "k": 3, "herdings": 1},
    "dfr": {"cs": [1], "draws": 1},
}


class Largest(TorchFunctionMode):
    """The most values in any tensor that a torch call returned."""

    size = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


@pytest.fixture
def shrink(monkeypatch):
    """Limits on which a small pool counts as large."""

    def apply(block, sample=None):
        limits = {"parts.rows.BLOCK": block, "label_free.BLOCK": block}
        limits["probes.MAX_LOGITS"] = block
        if sample:
            limits |= {"parts.discriminant.HELD_OUT": sample, "probes.SAMPLE": sample}
        for name, value in limits.items():
            monkeypatch.setattr(f"lightning_clip.methods.{name}", value)

    return apply


@pytest.mark.parametrize("name", [name for name in NAMES if name != "auto"])  # it only delegates
def test_scoring_many_groups_makes_nothing_larger_than_the_embeddings(make_world, shrink, name):
    subclasses = {f"c{y}": [f"c{y} kind {i}" for i in range(60)] for y in range(2)}
    world = make_world([[6] * 60] * 2, subclasses=subclasses)
    method = world.fit(name, **SETTINGS.get(name, {}))
    queries = world.queries(method, slice(1500))
    whole = method.score(queries)
    shrink(2**15)
    with Largest() as largest:
        scores = method.score(queries)
    assert largest.size <= queries.embeddings.numel()
    assert_close(scores, whole, rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize("name", ["label_free", "balanced", "balanced_star", "auto", "dat"])
def test_fitting_many_classes_makes_nothing_larger_than_the_embeddings(make_world, shrink, name):
    world = make_world([[20, 20]] * 100)
    pool = replace(world.pool, is_val=torch.zeros_like(world.pool.is_val))
    shrink(2**16, sample=300)
    with Largest() as largest:
        world.fit(name, pool, **SETTINGS.get(name, {}))
    assert largest.size <= pool.embeddings.numel()


@pytest.mark.parametrize("name", NAMES)
def test_fitting_in_blocks_changes_nothing(make_world, shrink, name):
    world = make_world([[90, 12, 12], [12, 90, 12], [12, 12, 90]], noise=0.3)
    queries = Queries(world.test.embeddings, world.test.attributes)
    whole = world.fit(name, **SETTINGS.get(name, {})).score(queries)
    shrink(600)
    scores = world.fit(name, **SETTINGS.get(name, {})).score(queries)
    assert_close(scores, whole, rtol=1e-2, atol=1e-2 * float(whole.std()))


def test_dfr_s_draws_do_not_grow_with_the_pool(make_world, shrink, monkeypatch):
    sizes = []
    shrink(2**16, sample=40)
    world = make_world([[150, 150], [150, 150]])
    method = world.fit("dfr", **SETTINGS["dfr"])
    standardised = type(method).standardised
    monkeypatch.setattr(
        type(method), "standardised", lambda m, z: sizes.append(len(z)) or standardised(m, z)
    )
    assert world.worst_group(method) > 0.8
    method.fit(world.prompts, world.pool)
    assert sizes[-1] == 40
