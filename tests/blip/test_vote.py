import pytest
import torch
from torch.nn.functional import normalize, one_hot

from lightning_clip.config.task import Task
from lightning_clip.methods.base import UNKNOWN, Pool, Prompts, Queries
from lightning_clip.methods.blip_clip import BlipClipCaption, BlipClipImage
from lightning_clip.utils.errors import UserError

AXES = torch.eye(8)


def units(*shape, seed=0):
    return normalize(torch.randn(*shape, 8, generator=torch.Generator().manual_seed(seed)), dim=-1)


def fit(method, captions, labels, classes="abc", attributes=()):
    """The prompts of the attributes are the last axes."""
    task = Task(classes=list(classes), attributes=list(attributes))
    labels = torch.as_tensor(labels)
    blank = torch.full_like(labels, UNKNOWN)
    pool = Pool(captions[:, 0], labels, blank, blank > 0, torch.arange(len(labels)), captions)
    return method.fit(Prompts(task, lambda texts: AXES[-len(texts) :]), pool)


def paper(queries, captions, labels, k):
    nearest = (queries.double() @ captions.double().T).argsort(descending=True)[:, : k or 11]
    return one_hot(labels[nearest], 3).float().mean(1)


@pytest.mark.parametrize("k", [1, None, 100])
def test_plain_vote_is_the_papers_rule(k):
    captions, labels = units(40, 2), torch.arange(40) % 3
    queries = Queries(units(30, seed=1), captions=units(30, 2, seed=2))

    def scores(kind, **settings):
        method = kind(k=k, vote="plain", **settings)
        return fit(method, captions, labels, attributes="xy").score(queries)

    by_image = [paper(queries.embeddings, captions[:, p], labels, k) for p in (0, 1)]
    by_caption = [paper(queries.captions[:, p], captions[:, p], labels, k) for p in (0, 1)]
    merged = paper(queries.captions.sum(1), normalize(captions.sum(1)), labels, k)
    torch.testing.assert_close(scores(BlipClipImage), sum(by_image) / 2)
    torch.testing.assert_close(scores(BlipClipCaption), sum(by_caption) / 2)
    torch.testing.assert_close(scores(BlipClipCaption, merge="embeddings"), merged)


def test_equal_captions_share_the_last_places():
    method = fit(BlipClipImage(k=3, vote="plain"), AXES[[0, 1, 1, 1, 1], None], [0, 1, 1, 1, 2])
    shares = method.score(Queries(normalize(2 * AXES[:1] + AXES[1])))
    torch.testing.assert_close(shares, torch.tensor([[1, 1.5, 0.5]]) / 3)


def test_balanced_vote_by_hand():
    captions = torch.stack([AXES[0], AXES[0], AXES[1], -AXES[0]])[:, None]
    method = fit(BlipClipImage(k=2), captions, [0, 1, 1, 1], classes="ab")
    votes = torch.tensor([[2, (2 + 2 - 2**0.5) / 3]])  # distances 0, sqrt 2 and 2
    torch.testing.assert_close(method.score(Queries(AXES[:1])), votes / votes.sum())


@pytest.mark.parametrize("seed", range(3))
def test_balanced_vote_ignores_class_sizes_order_and_blanks(seed):
    captions, labels = units(30, 1, seed=seed), torch.arange(30) % 3
    queries = Queries(units(20, seed=9))
    rows = torch.cat([torch.arange(30), torch.arange(0, 30, 3).repeat(5)]).flip(0)
    more = torch.cat([captions[rows], queries.embeddings[:, None]])
    skewed = fit(BlipClipImage(), more, [*labels[rows], *[UNKNOWN] * 20])
    expected = fit(BlipClipImage(), captions, labels).score(queries)
    torch.testing.assert_close(skewed.score(queries), expected)


def test_balanced_vote_looks_past_the_attribute():
    scene = AXES[-1] - AXES[-2]
    captions = normalize(torch.stack([AXES[0] + scene, AXES[1] - scene]))[:, None]
    rare = Queries(normalize(AXES[:1] - scene))
    for vote, expected in (("plain", 1), ("balanced", 0)):
        method = fit(BlipClipImage(k=1, vote=vote), captions, [0, 1], "ab", attributes="xy")
        assert method.score(rare).argmax() == expected


def test_one_caption_for_all_is_a_tie_among_the_classes_that_have_images(caplog):
    method = fit(BlipClipImage(), AXES[[0, 0, 0], None], [0, 1, 1])
    assert method.score(Queries(units(1))).tolist() == [[0.5, 0.5, 0]]
    assert "no image of 'c'" in caplog.text


def test_a_pool_without_labels_is_refused():
    with pytest.raises(UserError, match="blip_clip_image needs class labels"):
        fit(BlipClipImage(), units(2, 1), [UNKNOWN, UNKNOWN])
