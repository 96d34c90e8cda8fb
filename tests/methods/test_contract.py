"""What every method promises, on ordinary pools and on awkward ones."""

import inspect
import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from lightning_clip.methods.base import UNKNOWN, Stored
from lightning_clip.methods.registry import CATALOG, checked_settings, make_method
from lightning_clip.methods.storage import put_together, take_apart
from lightning_clip.utils.errors import UserError

NAMES = [name for name in CATALOG if not name.startswith("blip")]
OURS = ["balanced", "balanced_star", "label_free", "auto"]
NEED_ATTRIBUTES = ["tie", "tie_star", "orth_cali", "roboshot"]


def assert_scores(world, method):
    scores = world.scores(method)
    assert scores.shape == (len(world.test), len(world.prompts.task.classes))
    assert scores.isfinite().all()


@pytest.mark.parametrize("name", NAMES)
def test_a_fit_repeats_and_survives_saving(world, name):
    method = world.fit(name)
    scores = world.scores(method)
    assert torch.equal(world.scores(world.fit(name)), scores)
    description, tensors = take_apart(method)
    restored = put_together(json.loads(json.dumps(description)), tensors)
    assert torch.equal(world.scores(restored.to(torch.device("cpu"))), scores)


@pytest.mark.parametrize("name", NAMES)
def test_all_that_is_saved_has_a_declared_name(world, name):
    method = world.fit(name)
    members = inspect.getmembers(type(method), lambda member: isinstance(member, Stored))
    assert method.state().keys() == {stored.name for _, stored in members}


def test_a_renamed_attribute_finds_what_was_saved(world, monkeypatch):
    method = world.fit("zero_shot")
    saved = take_apart(method)
    monkeypatch.delattr(type(method), "classes")
    monkeypatch.setattr(type(method), "texts", Stored("classes"), raising=False)
    renamed = put_together(*saved)
    assert torch.equal(renamed.texts, world.prompts.classes)
    renamed.texts = -renamed.texts
    assert torch.equal(take_apart(renamed)[1]["classes"], -world.prompts.classes)


def test_titles_need_no_torch():
    code = (
        "import sys; from lightning_clip.methods.registry import method_title as title; "
        "print(title('dat_star'), title('my.methods.Head'), 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == ["DAT*", "Head", "False"]


@pytest.mark.parametrize("name", NAMES)
def test_a_row_scores_the_same_in_any_batch(world, name):
    method = world.fit(name)
    alone = method.score(world.queries(method, slice(7, 8)))
    assert_close(alone, world.scores(method)[7:8], atol=1e-3, rtol=1e-3)
    assert method.score(world.queries(method, slice(0))).shape == (0, 2)


@pytest.mark.parametrize("name", NAMES)
def test_empty_groups_lone_images_and_a_class_with_no_image(make_world, name):
    world = make_world([[40, 0, 3], [1, 30, 2], [0, 0, 0], [5, 6, 30]])
    assert_scores(world, world.fit(name))


@pytest.mark.parametrize("name", NAMES)
def test_blank_labels_and_attributes(world, name):
    pool, rows = world.pool, torch.arange(len(world.pool))
    labels, attributes = (
        pool.labels.where(rows % 4 > 0, -1),
        pool.attributes.where(rows % 5 > 1, -1),
    )
    assert_scores(world, world.fit(name, replace(pool, labels=labels, attributes=attributes)))


@pytest.mark.parametrize("name", NAMES)
def test_a_task_without_attributes(make_world, name):
    world = make_world([[60], [30], [45]], noise=0.1)
    if name in NEED_ATTRIBUTES:
        with pytest.raises(UserError, match=r"task\.attributes"):
            make_method(name, {}).check(world.prompts.task)
    else:
        method = world.fit(name)
        assert_scores(world, method)
        assert "class" not in method.uses or world.worst_group(method) > 0.7


@pytest.mark.parametrize("name", [*OURS, "dfr"])
@pytest.mark.parametrize("is_val", [False, True])
def test_one_split_is_enough(world, name, is_val):
    pool = replace(world.pool, is_val=torch.full_like(world.pool.is_val, is_val))
    assert world.worst_group(world.fit(name, pool)) > 0.8


@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize("seed", range(12))
def test_our_methods_take_any_tiny_pool(make_world, name, seed):
    source = torch.Generator().manual_seed(seed)
    sizes = torch.randint(3, (2 + seed % 3, 1 + seed % 4), generator=source)
    sizes[0, 0] += 1
    world = make_world(sizes.tolist(), seed)
    pool = replace(world.pool, units=world.pool.units % (1 + seed))
    assert_scores(world, world.fit(name, pool))


@pytest.mark.filterwarnings("ignore:.*duplicate references")
@pytest.mark.parametrize("name", NAMES)
def test_copies_of_one_image(world, name):
    copies = world.pool.embeddings[:1].expand(len(world.pool), -1)
    assert_scores(world, world.fit(name, replace(world.pool, embeddings=copies)))


@pytest.mark.parametrize("name", ["dat", "dat_star", "tie", "tie_star", "linear_probe"])
def test_a_missing_split_names_the_setting(world, name):
    with pytest.raises(UserError, match=rf"settings\.{name}\.pool"):
        world.fit(name, world.pool[world.pool.is_val])


@pytest.mark.parametrize("name", ["dat", "linear_probe", "dfr", "balanced"])
def test_no_class_label_is_refused(world, name):
    blank = torch.full_like(world.pool.labels, UNKNOWN)
    with pytest.raises(UserError, match="needs class labels"):
        world.fit(name, replace(world.pool, labels=blank))


@pytest.mark.parametrize("name", ["dat", "tie", "dfr"])
def test_no_attribute_label_is_refused_with_an_alternative(world, name):
    blank = torch.full_like(world.pool.labels, UNKNOWN)
    with pytest.raises(UserError, match=r"[Uu]se (balanced|tie_star)"):
        world.fit(name, replace(world.pool, attributes=blank))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("dat", {"n": 1}),
        ("dat", {"lambda_": -1}),
        ("dat", {"estimator": "kde"}),
        ("balanced", {"pool": []}),
        ("orth_cali", {"candidates": ["a bird"]}),
        ("roboshot", {"harmful": [["one prompt"]]}),
    ],
)
def test_bad_settings_are_refused(name, settings):
    with pytest.raises(UserError, match=rf"settings\.{name}\.{next(iter(settings))}"):
        checked_settings(name, settings)
