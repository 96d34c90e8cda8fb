"""A made-up embedding space in which each class prompt leans towards one attribute."""

import re
import zlib
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from torch.nn.functional import normalize

from lightning_clip.config.task import Task
from lightning_clip.methods.base import UNKNOWN, Pool, Prompts, Queries
from lightning_clip.methods.registry import make_method

DIM = 48


def direction(word):
    source = torch.Generator().manual_seed(zlib.crc32(word.encode()))
    return normalize(torch.randn(DIM, generator=source), dim=0)


def embed(texts, lean=0.15):
    """Words such as c0 and a1 point where that class's and that attribute's images do."""

    def one(text):
        vector = direction("any") + 0.01 * direction(text)
        for kind, index in re.findall(r"\b([ca])(\d+)\b", text):
            vector = vector + 0.15 * direction(kind + index)
            if kind == "c":
                vector = vector + lean * direction("a" + index)
        return vector

    return normalize(torch.stack([one(text) for text in texts]), dim=1)


@dataclass
class World:
    prompts: Prompts
    pool: Pool
    test: Pool

    def fit(self, name, pool=None, **settings):
        """As a run does it: on the method's splits, and without the labels it did not declare."""
        method = make_method(name, settings)
        method.check(self.prompts.task)
        pool = self.pool if pool is None else pool
        pool = pool[torch.where(pool.is_val, "val" in method.pool, "train" in method.pool)]
        blank = torch.full_like(pool.labels, UNKNOWN)
        labels = pool.labels if "class" in method.uses else blank
        attributes = pool.attributes if "attribute" in method.uses else blank
        return method.fit(self.prompts, replace(pool, labels=labels, attributes=attributes))

    def queries(self, method, rows=slice(None)):
        told = self.test.attributes[rows] if "test attribute" in method.uses else None
        return Queries(self.test.embeddings[rows], told)

    def scores(self, method):
        return method.score(self.queries(method))

    def worst_group(self, method):
        correct = (self.scores(method).argmax(1) == self.test.labels).float()
        groups = self.test.labels * 100 + self.test.attributes
        return min(correct[groups == group].mean().item() for group in groups.unique())


def draw(sizes, source, noise):
    sizes = torch.tensor(sizes)
    groups = torch.repeat_interleave(sizes.flatten())
    groups = groups[torch.randperm(len(groups), generator=source)]
    labels, attributes = groups // sizes.shape[1], groups % sizes.shape[1]
    of_class = torch.stack([direction(f"c{y}") for y in range(sizes.shape[0])])
    of_attribute = torch.stack([direction(f"a{a}") for a in range(sizes.shape[1])])
    points = 2 * direction("any") + 0.5 * of_class[labels] + 0.8 * of_attribute[attributes]
    points += noise * torch.randn(points.shape, generator=source)
    rows = torch.arange(len(points))
    return Pool(normalize(points, dim=1), labels, attributes, rows % 3 == 0, rows)


@pytest.fixture(scope="session")
def make_world():
    """`sizes` is [C][M]; with M = 1 the task has no attributes."""

    def make(sizes=((200, 24), (18, 120)), seed=0, noise=0.15, lean=0.15, **options):
        source = torch.Generator().manual_seed(seed)
        classes = [f"c{y}" for y in range(len(sizes))]
        attributes = [f"a{a}" for a in range(len(sizes[0]))] if len(sizes[0]) > 1 else []
        options = {"subclasses": {y: [f"{y} small", f"{y} large"] for y in classes}} | options
        pool = draw(sizes, source, noise)
        test = draw([[80] * len(row) for row in sizes], source, noise)
        if not attributes:
            pool = replace(pool, attributes=torch.full_like(pool.labels, UNKNOWN))
        task = Task(classes=classes, attributes=attributes, **options)
        return World(Prompts(task, partial(embed, lean=lean)), pool, test)

    return make


@pytest.fixture(scope="session")
def world(make_world):
    return make_world()


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """The matrices are tiny, and threads only wait for one another."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
