"""The caller's embeddings are not copied more than needed."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lightning_clip
from lightning_clip import Method, UserError, api
from lightning_clip.embedding.encoded import BATCH_SIZE

ROWS = 2 * BATCH_SIZE + 5


@dataclass
class FirstTwo(Method):
    pool: tuple = ("train",)

    def fit(self, prompts, pool):
        self.seen = pool.embeddings
        return self

    def score(self, queries):
        return queries.embeddings[:, None].repeat(1, 10, 1)[:, 0, :2].double()  # 10 groups


class Storages(TorchDispatchMode):
    """Each piece of memory that torch touches. All are kept, so that no address is reused."""

    def __init__(self):
        super().__init__()
        self.found = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.found[result.untyped_storage().data_ptr()] = result.untyped_storage()
        return result

    def sizes(self):
        return [storage.nbytes() for storage in self.found.values()]


@pytest.fixture
def fit(pets, monkeypatch):
    monkeypatch.setattr(api, "make_method", lambda *_: FirstTwo())
    return lambda *given, **more: lightning_clip.fit(
        "zero_shot", *given, config="pets.yaml", **more
    )


@pytest.fixture
def rows():
    return np.random.default_rng(0).normal(size=(ROWS, 16))


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def test_fit_copies_only_the_pools_rows_and_only_once(fit, rows, monkeypatch):
    monkeypatch.setattr("lightning_clip.serving.training.MIX_SAMPLE", 100)  # scored, and so copied
    splits = np.where(np.arange(ROWS) % 3, "train", "test")
    fit(rows[:4])  # caches the prompts
    with Storages() as storages:
        pool = fit(rows, splits=splits).method.seen
    np.testing.assert_allclose(pool, unit(rows)[splits == "train"], atol=1e-6)
    copies = [size for size in storages.sizes() if pool.nbytes <= size <= rows.nbytes]
    assert copies == [pool.nbytes]


def test_classify_embeddings_scores_batches_into_one_result(fit, rows):
    classifier = fit(rows[:4])
    with Storages() as storages:
        table = lightning_clip.classify_embeddings(classifier, rows)
    assert max(storages.sizes()) == BATCH_SIZE * 10 * 16 * 4
    assert table["score:cat"].dtype == np.float64
    assert table["score:cat"].to_numpy().ctypes.data in storages.found
    np.testing.assert_allclose(table.iloc[:, 1:], unit(rows)[:, :2], atol=1e-6)
    assert list(table["prediction"]) == list(np.where(rows[:, 0] >= rows[:, 1], "cat", "dog"))


def test_embeddings_may_come_in_any_form_and_stay_as_they_are(fit, rows):
    rows = rows.astype(np.float16).astype(np.float32)
    classifier, before = fit(rows[:4]), rows.copy()
    np.save("rows.npy", rows)
    forms = [np.load("rows.npy", mmap_mode="r"), rows.astype(">f2"), np.asfortranarray(rows)]
    forms += [pd.DataFrame(rows), rows.tolist(), torch.from_numpy(rows).requires_grad_()]
    expected = lightning_clip.classify_embeddings(classifier, rows)
    for form in forms:
        pd.testing.assert_frame_equal(
            lightning_clip.classify_embeddings(classifier, form), expected
        )
    assert (rows == before).all()
    assert lightning_clip.classify_embeddings(classifier, rows[:0]).shape == (0, 3)
    rows[-1] = np.nan
    with pytest.raises(UserError, match=f"Row {ROWS - 1} "):
        lightning_clip.classify_embeddings(classifier, rows)
