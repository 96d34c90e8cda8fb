from dataclasses import replace

import pytest
import torch
from torch.nn.functional import normalize

from lightning_clip.config.run import Config
from lightning_clip.embedding.encoded import Captions
from lightning_clip.finding.naming import UNNAMED, Namer, difference
from lightning_clip.finding.vocabulary import built_in, caption_phrases
from lightning_clip.methods.base import Prompts

WIDTH = 512
AXES = torch.eye(WIDTH)
CLASS, CUE, KIND, IMAGE, TEXT = AXES[:5]


@pytest.fixture
def world(make_data):
    """Two classes on two sides of a cue, and a model that knows only the given words."""

    def make(meanings, size=100, **task):
        def embed(texts):
            rows = []
            for text in texts:
                seed = torch.Generator().manual_seed(int.from_bytes(text.encode(), "big") % 999331)
                own = normalize(torch.randn(WIDTH, generator=seed) * (1 - AXES[:5].sum(0)), dim=0)
                known = [vector for word, vector in meanings.items() if word in text]
                rows.append(2 * TEXT + 0.5 * own + sum(known))
            return normalize(torch.stack(rows), dim=1)

        data = make_data({"test": size})
        label, side = (torch.tensor(data.table[c].to_numpy()) for c in ("label", "attribute"))
        images = 2 * IMAGE + (2 * label[:, None] - 1) * CLASS + (side[:, None] - 0.5) * CUE
        images += 0.05 * torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
        prompts = Prompts(data.task.replace(**{"attributes": []} | task), embed)
        data = replace(data, embeddings=normalize(images, dim=1), prompts=prompts)
        return data, side.nonzero().flatten(), (side == 0).nonzero().flatten()

    return make


def ends(data, first, second, **options):
    return Namer(data, Config(diagnose=options)).ends(first, second)


def test_each_end_gets_its_word_and_words_of_one_topic_are_preferred(world):
    data, wet, dry = world({"on water": 2 * CUE, "a forest": -0.5 * CUE, "purple": -CUE})
    assert ends(data, wet, dry) == ("on water", "in a forest")
    assert ends(data, dry, wet) == ("in a forest", "on water")


def test_an_end_without_a_word_is_the_opposite_of_the_other(world):
    assert ends(*world({"a beard": CUE})) == ("with a beard", "without a beard")
    assert ends(*world({"a sketch": -CUE})) == ("not a sketch", "a sketch")
    assert ends(*world({})) == UNNAMED


def test_a_name_says_only_what_a_person_looks_like(world):
    data, one, other = world({"a woman": CUE, "a man": -CUE})
    assert ends(data, one, other) == ("looking like a woman", "looking like a man")
    assert Namer(data, Config()).words(one, other) == ("a woman", "a man")  # as prompts need them
    assert ends(*world({"a child": CUE})) == ("looking like a child", "not looking like a child")


def test_classes_are_compared_within_themselves(world):
    data, wet, dry = world({"on water": CUE, "in snow": CLASS})
    skewed = torch.cat([wet[:5], wet[100:]]), torch.cat([dry[:100], dry[-5:]])
    assert ends(data, *skewed) == ("on water", "not on water")


@pytest.mark.parametrize(("size", "most"), [(0, 0), (30, 10), (399, 40), (400, 0)])
def test_a_random_split_is_seldom_named(world, size, most):
    data, *_ = world({"on water": CUE, "a forest": -CUE})
    namer, named = Namer(data, Config()), 0
    for seed in range(40):
        rows = torch.randperm(400, generator=torch.Generator().manual_seed(seed))
        assert difference(data, rows[:size], rows[size:]).isfinite().all()
        named += namer.ends(rows[:size], rows[size:]) != UNNAMED
    assert named <= most


def test_no_class_synonym_or_subclass_is_a_name(world):
    """Each of these words fits the cue too, as if it went with the class in the captions."""
    meanings = {"puppy": 2 * CLASS + CUE, "a dog": 2 * CLASS + CUE, "on grass": 0.15 * CUE}
    meanings |= {"mare": 2 * KIND + CUE, "a horse": 2 * KIND + CUE, "kitten": -CLASS}
    task = {"classes": ["kitten", "puppy"], "subclasses": {"kitten": ["mare"]}}
    own = ["two Puppy_faces", "a mare"]
    assert ends(*world(meanings, **task), words=own)[0] == "on grass"
    assert ends(*world(meanings, classes=["x", "y"]))[0] in ("with a horse", "with a dog")


def test_the_users_words_lead_where_they_fit(world, tmp_path):
    meanings = {"on water": CUE, "afloat": 0.6 * CUE, "ashore": -0.6 * CUE}
    (tmp_path / "words.txt").write_text("# mine\nashore\n")
    options = {"words": ["afloat"], "words_file": tmp_path / "words.txt"}
    assert ends(*world(meanings), **options) == ("afloat", "ashore")
    assert ends(*world(meanings, attributes=["ashore", "afloat"])) == ("afloat", "ashore")
    assert ends(*world(meanings), words=["unrelated"])[0] == "on water"


def test_captions_give_the_surroundings_but_not_the_subject_or_people(world):
    data, wet, dry = world({"lagoon": CUE, "gull": CUE})
    texts = [" gull flying over a lagoon with a buoy", " gull next to a tall man"] * 3 + [" on ice"]
    data = replace(data, captions=Captions([], [], torch.empty(0), texts))
    assert caption_phrases(data) == ["over a lagoon", "with a buoy"]
    assert ends(data, wet, dry)[0] == "over a lagoon"


def test_the_built_in_words_stay_few_enough_to_embed_quickly():
    words = built_in()
    assert 300 < len(words) < 450
    assert not any(word.startswith("#") or word != word.strip() for word in words)
