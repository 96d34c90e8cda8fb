"""Methods on an attribute whose names are bins."""

import pytest
import torch
from torch.nn.functional import normalize

from lightning_clip.config.task import Task
from lightning_clip.methods.base import UNKNOWN, Pool, Prompts
from lightning_clip.methods.dat import DatStar
from lightning_clip.methods.label_free import LabelFree
from lightning_clip.methods.parts.attributes import with_attributes
from lightning_clip.methods.roboshot import RoboShot
from lightning_clip.methods.tie import Tie
from lightning_clip.utils.errors import UserError

PLAIN = Task(classes=["cat", "dog"])
BINNED = PLAIN.replace(
    attributes=["x under 1", "x 1 to under 2", "x 2 and over"], bins={"x": [1, 2]}
)
ROWS = torch.arange(120)
LABELS, ATTRIBUTES = ROWS % 2, ROWS // 2 % 2  # the third bin has no image


def embed(texts):
    assert not any(name in text for name in BINNED.attributes for text in texts)
    return torch.eye(16)[[0 if "cat" in text else 1 if "dog" in text else 9 for text in texts]]


def pool_with(attributes):
    noise = 0.1 * torch.randn(120, 16, generator=torch.Generator().manual_seed(0))
    embeddings = normalize(torch.eye(16)[LABELS] + torch.eye(16)[2 + ATTRIBUTES] + noise, dim=1)
    return Pool(embeddings, LABELS, attributes, ROWS < 0, ROWS)


def test_label_free_is_as_without_an_attribute():
    pool = pool_with(torch.full_like(ROWS, UNKNOWN))
    binned, plain = (LabelFree().fit(Prompts(task, embed), pool) for task in (BINNED, PLAIN))
    assert torch.equal(binned.weight, plain.weight)


def test_blanks_are_inferred_from_the_known_rows():
    pool = pool_with(ATTRIBUTES.where(ROWS < 40, UNKNOWN))
    assert torch.equal(with_attributes(Prompts(BINNED, embed), pool).attributes, ATTRIBUTES)


@pytest.mark.parametrize("method", [Tie, DatStar, RoboShot])
def test_methods_that_rest_on_words_ask_for_them(method):
    with pytest.raises(UserError, match=r"task\.phrases"):
        method().check(BINNED)
    method().check(BINNED.replace(phrases=dict(zip(BINNED.attributes, "abc", strict=True))))
