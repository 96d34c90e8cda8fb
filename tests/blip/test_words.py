"""Trimming, auto's candidates, and the ways to write preambles in a config."""

import pytest

from lightning_clip.config.load import load_config
from lightning_clip.config.task import Task
from lightning_clip.embedding.captions import Trimmer
from lightning_clip.embedding.preambles import candidates

BIRDS = Task(
    classes=["landbird", "waterbird"],
    attributes=["land", "water"],
    attribute_wordings={"land": ["bamboo forest", "tree"], "water": ["sea"]},
    subclasses={"landbird": ["Tree Swallow", "Black and white Warbler"]},
)


@pytest.mark.parametrize(
    ("completion", "kept"),
    [
        (" pelican standing in the woods", " pelican"),
        (" flying bird over a lake", " bird"),
        (" white - faced bird with pink feet", " white-faced bird"),
        (" yellow and black bird", " yellow black"),
        (" pied pied pied wagtail", " pied wagtail"),
        (" bamboo forest owl", " owl"),
        (" seagull, a water bird", " seagull bird"),
        (" tree swallow on a wire", " tree swallow"),
        ("n owl at night", "n owl"),
        (" in the sea", ""),
        ("", ""),
    ],
)
def test_trimming_keeps_the_subject(completion, kept):
    assert Trimmer(BIRDS, 2)(completion) == kept


def test_a_class_name_is_never_trimmed_away():
    task = Task(classes=["sitting", "under"])
    assert Trimmer(task, 3)(" man sitting under") == " man sitting under"


def test_no_limit_keeps_the_whole_completion():
    assert Trimmer(BIRDS, None)(" pelican in the sea") == " pelican in the sea"


@pytest.mark.parametrize(
    ("classes", "prompt", "first", "opening"),
    [
        (["landbird", "waterbird"], "A {class}.", "this type of bird is called a", "a"),
        (["small cat", "big cat"], "my {class}, asleep", "this type of cat is called a", "my"),
        (["dark", "blond"], "one with {class} hair", "this type of hair is called a", "one with"),
        (["running", "sitting"], "a dog is {class}", "a dog is", "a dog is"),
    ],
)
def test_candidates_come_from_the_tasks_words(classes, prompt, first, opening):
    found = candidates(Task(classes=classes, class_prompts=[prompt]))
    assert found[0] == first
    assert opening in found


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"preamble": "auto"}, "auto"),
        ({"preambles": ["auto"]}, "auto"),
        ({"preamble": "a bird "}, ["a bird"]),
        ({"preambles": ["a", "the"]}, ["a", "the"]),
    ],
)
def test_ways_to_override_the_shipped_preamble(options, expected):
    assert load_config("waterbirds_blip.yaml", {"blip": options}).blip.preambles == expected
