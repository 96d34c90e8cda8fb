"""A dataset after encoding, and the share of it that each method may see."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from PIL.Image import Image
from torch import Tensor

from lightning_clip.config.run import Config, Precision
from lightning_clip.config.task import Task
from lightning_clip.data.dataset import Copies, fitting_order, has_patients
from lightning_clip.data.more_labels import ANSWERED, flagged
from lightning_clip.data.predictions import predicted_in
from lightning_clip.methods.base import UNKNOWN, Method, Pool, Prompts, Queries
from lightning_clip.methods.running import score_method

BATCH_SIZE = 8192


@dataclass(frozen=True)
class Captions:
    preambles: list[str]
    texts: list[list[str] | None]  # [N][P]; None where an image needed no caption
    embeddings: Tensor  # [N, P, D]; zeros there
    completions: list[str] = field(default_factory=list)  # of the first preamble, untrimmed


def _no_picture(row: int) -> Image:
    raise LookupError(f"Row {row} came as an embedding, without its image.")


@dataclass(frozen=True)
class Encoded:
    table: pd.DataFrame  # the readable rows of `Dataset.table`, numbered from 0
    embeddings: Tensor  # [N, D], float32 unit rows
    prompts: Prompts
    train_counts: np.ndarray  # [C, max(M, 1)]
    picture: Callable[[int], Image] = _no_picture  # a row's image as the model saw it
    skipped: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=["key", "split"]))
    left_out: dict[str, list[str]] = field(default_factory=dict)  # by reason, the skipped too
    copies: Copies = field(default_factory=list)
    captions: Captions | None = None
    seed: int = 0
    backbone: dict[str, object] = field(default_factory=dict)  # its `identity`
    precision: Precision = "32-true"  # of the image encoder
    audit_bins: dict[str, list[float]] = field(default_factory=dict)
    withheld: Tensor | None = None  # rows that are in no pool, since they choose a threshold

    @property
    def task(self) -> Task:
        return self.prompts.task

    @property
    def has_pictures(self) -> bool:
        return self.picture is not _no_picture

    def rows(self, splits: Iterable[str]) -> Tensor:
        return torch.from_numpy(np.flatnonzero(self.table["split"].isin(list(splits))))

    def rows_to_fit(self, splits: Iterable[str]) -> Tensor:
        """`rows`, in an order that does not depend on the form of the data."""
        order = torch.from_numpy(fitting_order(self.table))
        return order[torch.isin(order, self.rows(splits))]

    def shown_key(self, row: int) -> str:
        """For a page, which is passed on. A DICOM file's name is often made from ids and dates."""
        is_scan = has_patients(self.table.iloc[[row]])
        return "DICOM file" if is_scan else self.table["key"].iat[row]

    def column(self, name: str, rows: Tensor) -> Tensor:
        """label, attribute or unit."""
        return torch.from_numpy(self.table[name].to_numpy()[rows.numpy()])

    def column_scores(self, split: str) -> dict[str, Tensor]:
        """[rows, C] for each prediction column: one-hot, and all zeros where it is blank."""
        rows, classes = self.rows([split]).numpy(), torch.arange(len(self.task.classes))
        return {
            name: (torch.from_numpy(predicted[rows, None]) == classes).float()
            for name, predicted in predicted_in(self.table).items()
        }

    def can_score(self, method: Method, rows: Tensor) -> Tensor:
        """Whether each image has what the method must be told about it."""
        able = torch.ones_like(rows, dtype=torch.bool)
        if "test attribute" in method.uses:
            able &= self.column("attribute", rows) != UNKNOWN
        if "test captions" in method.uses:
            texts = self.captions.texts if self.captions else [None] * len(self.table)
            able &= torch.tensor(
                [texts[row] is not None for row in rows.tolist()], dtype=torch.bool
            )
        return able

    def pool(self, method: Method) -> Pool:
        """The method's splits, without the labels that it did not declare."""
        return self.pool_of(method, self.pool_rows(method))

    def pool_rows(self, method: Method) -> Tensor:
        rows = self.rows_to_fit(method.pool)
        return rows if self.withheld is None else rows[~torch.isin(rows, self.withheld)]

    def pool_of(self, method: Method, rows: Tensor) -> Pool:
        withheld = torch.full_like(rows, UNKNOWN)
        is_answered = torch.tensor(flagged(self.table, ANSWERED))[rows]
        return Pool(
            embeddings=self.embeddings[rows],
            labels=self.column("label", rows) if "class" in method.uses else withheld,
            attributes=self.column("attribute", rows) if "attribute" in method.uses else withheld,
            is_val=torch.isin(rows, self.rows(["val"])),
            units=self.column("unit", rows),
            captions=self._captions(rows) if "captions" in method.uses else None,
            seed=self.seed,
            is_picked=is_answered if "class" in method.uses else None,
        )

    def queries(self, method: Method, split: str) -> Queries:
        return self.queries_of(method, self.rows([split]))

    def batches(self, method: Method, split: str) -> Iterator[Queries]:
        """`queries` in parts, so that the split's embeddings are never copied whole."""
        return (self.queries_of(method, rows) for rows in self.rows([split]).split(BATCH_SIZE))

    def queries_of(self, method: Method, rows: Tensor) -> Queries:
        return Queries(
            embeddings=self.embeddings[rows],
            attributes=self.column("attribute", rows) if "test attribute" in method.uses else None,
            captions=self._captions(rows) if "test captions" in method.uses else None,
        )

    def _captions(self, rows: Tensor) -> Tensor | None:
        return None if self.captions is None else self.captions.embeddings[rows]


@dataclass(frozen=True)
class Run:
    """Fitted methods and their scores on the rows of `config.data.evaluate`."""

    config: Config  # resolved: it reproduces the run
    data: Encoded
    methods: dict[str, Method]
    scores: dict[str, Tensor]  # [evaluated rows, C] for each method, then each prediction column

    @property
    def rows(self) -> Tensor:
        return self.data.rows([self.config.data.evaluate])

    @property
    def shows_images(self) -> bool:
        """On its pages. A scan may have the patient's name burned into its pixels."""
        chosen = self.config.report.images
        is_wanted = not has_patients(self.data.table) if chosen == "auto" else bool(chosen)
        return is_wanted and self.data.has_pictures

    def predictions(self) -> dict[str, np.ndarray]:
        """[evaluated rows] for each method and prediction column: the index of the class."""
        return {name: self._evaluated(name).numpy() for name in self.scores}

    def predict(self, name: str, rows: Tensor) -> Tensor:
        """A method's or a column's classes for any rows of `data`, -1 where it has none.

        A method has seen the images of its pool, so it is right on those too often.
        """
        data = self.data
        if name in (columns := predicted_in(data.table)):
            return torch.from_numpy(columns[name][rows.numpy()])
        predicted = torch.full((len(data.table),), UNKNOWN)
        predicted[self.rows] = self._evaluated(name)
        if (method := self.methods.get(name)) is not None:
            others = rows[(predicted[rows] == UNKNOWN) & data.can_score(method, rows)]
            for part in filter(len, others.split(BATCH_SIZE)):
                queries, classes = data.queries_of(method, part), len(data.task.classes)
                predicted[part] = score_method(method, queries, classes, data.seed).argmax(1)
        return predicted[rows]

    def _evaluated(self, name: str) -> Tensor:
        """A column may be blank for an image without a label."""
        best, classes = self.scores[name].max(1)
        return classes if name in self.methods else classes.masked_fill(best == 0, UNKNOWN)
