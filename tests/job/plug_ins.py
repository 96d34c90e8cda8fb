"""Methods as researchers write them, mistakes included."""

import random
import sys
from collections import defaultdict
from dataclasses import dataclass, field

import lightning
import numpy as np
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from lightning_clip import Method


@dataclass
class Supervised(Method):
    uses = frozenset({"class"})
    pool: tuple[str, ...] = ("train",)

    def fit(self, prompts, pool):
        self.classes = prompts.classes
        return self

    def score(self, queries):
        return queries.embeddings @ self.classes.T


@dataclass
class Mlp(Supervised):
    steps: int = 20

    def network(self, width, classes):
        layers = nn.Linear(width, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3)
        return nn.Sequential(*layers, nn.Linear(8, classes))

    def fit(self, prompts, pool):
        self.net = self.network(pool.embeddings.shape[1], len(prompts.classes))
        self.optimizer = torch.optim.Adam(self.net.parameters(), 0.05)
        self.scale = nn.Parameter(torch.ones(()))
        self.prompts, self.losses = prompts, []
        for _ in range(self.steps):
            logits = self.net(pool.embeddings) + self.scale * pool.embeddings @ prompts.classes.T
            loss = nn.functional.cross_entropy(logits, pool.labels)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.losses.append(loss)
        return self

    def score(self, queries):
        return self.net(queries.embeddings)


class Head(lightning.LightningModule):
    def __init__(self, width, classes, gain):
        super().__init__()
        self.save_hyperparameters()
        self.register_buffer("shift", torch.randn(width), persistent=False)
        self.attention = nn.TransformerEncoderLayer(width, 2, 8, batch_first=True)
        self.recurrent = nn.GRU(width, 4, batch_first=True)
        self.layers = nn.ModuleDict({"last": nn.Linear(4, classes)})
        self.activation = torch.tanh

    def forward(self, rows):
        hidden = self.recurrent(self.attention((rows + self.shift)[:, None]))[0][:, 0]
        return self.hparams.gain * self.layers["last"](self.activation(hidden))


@dataclass
class OwnModule(Mlp):
    steps: int = 2
    net: nn.Module | None = None
    scale: Tensor = field(init=False)
    threshold: float = None

    def network(self, width, classes):
        return Head(width, classes, gain=2.0)


@dataclass
class Sklearn(Supervised):
    def model(self):
        return make_pipeline(StandardScaler(), LogisticRegression())

    def fit(self, prompts, pool):
        names = np.array(prompts.task.classes)[pool.labels.numpy()]
        self.fitted = self.model().fit(pool.embeddings.numpy(), names)
        return self

    def score(self, queries):
        return self.fitted.predict_proba(queries.embeddings.cpu().numpy())


@dataclass
class Collections(Supervised):
    def fit(self, prompts, pool):
        self.members = defaultdict(list)
        for row, label in zip(pool.embeddings, pool.labels.tolist(), strict=True):
            self.members[label, "train"].append(row)
        self.centre, self.gain = pool.embeddings.numpy().mean(0), np.float32(2)
        self.others = [Supervised().fit(prompts, pool), Mlp(steps=1).fit(prompts, pool)]
        self.device, self.dtype = torch.device("cpu"), torch.float64
        return self

    def score(self, queries):
        rows = queries.embeddings - torch.from_numpy(self.gain * self.centre).to(self.device)
        nearest = [(rows @ torch.stack(self.members[y, "train"]).T).amax(1) for y in (0, 1)]
        return torch.stack(nearest, 1).to(self.dtype) + sum(m.score(queries) for m in self.others)


@dataclass
class Dice(Supervised):
    early: Tensor = field(default_factory=lambda: torch.rand(()))

    def fit(self, prompts, pool):
        self.drawn = [float(self.early), random.random(), np.random.rand(), torch.rand(()).item()]
        return self

    def score(self, queries):
        return sum(self.drawn) + torch.rand(len(queries.embeddings), 2)


@dataclass
class Vandal(Supervised):
    uses = frozenset({"class", "attribute", "test attribute"})

    def fit(self, prompts, pool):
        self.classes = prompts.classes.clone()
        for tensor in (prompts.classes, prompts.groups, *list(vars(pool).values())[:5]):
            tensor.zero_()
        prompts.task.classes.reverse()
        torch.set_default_dtype(torch.float64)
        return self

    def score(self, queries):
        scores = super().score(queries)
        queries.embeddings.zero_()
        queries.attributes.zero_()
        return scores


@dataclass
class Faulty(Supervised):
    fault: str = "fit"

    def fit(self, prompts, pool):
        if self.fault == "fit":
            return 1 / 0
        if self.fault == "pool":
            self.pool = pool
        if self.fault == "exit":
            sys.exit(0)
        return super().fit(prompts, pool)

    def score(self, queries):
        scores = super().score(queries)
        return {"width": scores.repeat(1, 2), "nan": scores * torch.nan, "none": None}[self.fault]


@dataclass
class Forest(Sklearn):
    def model(self):
        return RandomForestClassifier(2)


@dataclass
class Private(Supervised):
    def fit(self, prompts, pool):
        self._classes = prompts.classes
        return self

    def score(self, queries):
        return queries.embeddings @ self._classes.T


@dataclass
class Hooked(Mlp):
    def network(self, width, classes):
        layer = nn.Linear(width, classes)
        layer.register_forward_hook(lambda _, inputs, output: -output)
        return layer


@dataclass
class RulesOut(Supervised):
    def score(self, queries):
        scores = super().score(queries)
        return scores.masked_fill(scores < scores.amax(1, keepdim=True), -torch.inf).bfloat16()


@dataclass
class Normed(Mlp):
    def network(self, width, classes):
        first = nn.utils.parametrizations.spectral_norm(nn.Linear(width, 8))
        return nn.Sequential(first, nn.utils.parametrizations.weight_norm(nn.Linear(8, classes)))


@dataclass
class Adapts(Supervised):
    def score(self, queries):
        with torch.enable_grad():
            rows = queries.embeddings.clone().requires_grad_()
            (rows @ self.classes.T).logsumexp(1).sum().backward()
        return (rows + rows.grad) @ self.classes.T
