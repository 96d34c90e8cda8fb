"""The images of any `data.root`, for a user's own Trainer."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lightning import LightningDataModule, Trainer
from torch.utils.data import DataLoader

from lightning_clip.config.run import Config
from lightning_clip.config.section import SPLITS, Split
from lightning_clip.data.batches import (
    Batch,
    Preprocess,
    as_rows,
    find_faults,
    image_loader,
    skipping_note,
)
from lightning_clip.data.copies import picture_names
from lightning_clip.data.dataset import Dataset, copies_in, is_parted
from lightning_clip.data.frames import load_with_frames
from lightning_clip.data.listing import Listing
from lightning_clip.data.load import as_dataset, index_listing, split_and_packed
from lightning_clip.data.locations import Files, public, shards_in
from lightning_clip.data.sources import read_listing
from lightning_clip.data.sources.opening import open_location
from lightning_clip.data.sources.root import contents_of
from lightning_clip.data.sources.unlabelled import list_unlabelled
from lightning_clip.data.understood import tell_understood
from lightning_clip.data.vectors import refuse_vectors
from lightning_clip.utils.console import log
from lightning_clip.utils.digests import source_lock
from lightning_clip.utils.errors import UserError, some
from lightning_clip.utils.guest import as_guest


class ShardDataModule(LightningDataModule):
    """Batches of `images`, `labels`, `attributes` and `keys`, on any number of ranks.

    `root` is whatever `data.root` takes, and further keywords are the other `data` options. With
    `task`, `seed` and `cache_dir`, they hold over those of `config`. The data is listed, split,
    checked and packed at once, by whichever process comes first.
    """

    @as_guest()
    def __init__(
        self,
        root: str | Path | pd.DataFrame | None = None,
        preprocess: Preprocess | None = None,
        *,
        train_preprocess: Preprocess | None = None,
        config: str | Path | None = None,
        task: dict[str, Any] | None = None,
        seed: int | None = None,
        cache_dir: str | Path | None = None,
        **data: Any,
    ) -> None:
        super().__init__()
        if not callable(preprocess):
            raise UserError("preprocess must take a PIL image, as a ClipEncoder's preprocess does.")
        self.preprocess, self.train_preprocess = preprocess, train_preprocess or preprocess
        data |= {} if root is None else {"root": root}
        given = {"data": data or None, "task": task, "seed": seed, "cache_dir": cache_dir}
        settings = load_with_frames(config, {k: v for k, v in given.items() if v is not None})
        with source_lock(settings.data.source, settings.cache_dir):
            dataset = _readable(_split(settings), settings)

        self.classes, self.attributes = dataset.task.classes, dataset.task.attributes
        self.train_counts = dataset.train_counts  # [C, max(M, 1)]
        self.left_out = dataset.left_out  # a plain reason -> keys
        self.table = dataset.table.loc[:, ~dataset.table.columns.str.startswith("_")]
        self.batch_size, self.num_workers = settings.data.batch_size, settings.data.num_workers
        self.seed = settings.seed
        self._source, self._rows = dataset.source, as_rows(dataset.table)
        self._splits = {split: (dataset.table["split"] == split).to_numpy() for split in SPLITS}
        is_chosen = "evaluate" in settings.data.model_fields_set
        self._predicted = settings.data.evaluate if is_chosen else None
        self._resumed_at: tuple[int, int] | None = None

    def train_dataloader(self) -> DataLoader[Batch]:
        trainer = self._running_trainer()
        start = self._resumed_at or (trainer.current_epoch if trainer else 0, 0)
        self._resumed_at = None
        return self._loader("train", self.train_preprocess, shuffle_seed=self.seed, start=start)

    def val_dataloader(self) -> DataLoader[Batch] | list[DataLoader[Batch]]:
        if not self._splits["val"].any():
            log.warning("%s has no val images, so validation is skipped.", self._source)
            return []
        return self._loader("val", self.preprocess)

    def test_dataloader(self) -> DataLoader[Batch]:
        return self._loader("test", self.preprocess)

    def predict_dataloader(self) -> DataLoader[Batch]:
        """Every image, or one split's if `evaluate` is set."""
        return self._loader(self._predicted, self.preprocess)

    def state_dict(self) -> dict[str, Any]:
        """The epoch and the batch that training would take next."""
        if self.trainer is None:
            return {}
        loop: Any = self.trainer.fit_loop
        epochs, batches = (
            loop.epoch_progress.current.started,
            loop.epoch_loop.batch_progress.current,
        )
        is_within = 0 < batches.processed < self.trainer.num_training_batches
        return {"next": (epochs - 1, batches.processed) if is_within else (epochs, 0)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed_at = state_dict.get("next")

    def teardown(self, stage: str) -> None:
        self._resumed_at = None  # a checkpoint that was only tested has no say in a later fit

    def _running_trainer(self) -> Trainer | None:
        """A finished one stays attached, and after ddp_spawn its ranks are gone."""
        return self.trainer if self.trainer and self.trainer.state.status == "running" else None

    def _loader(
        self, split: Split | None, preprocess: Preprocess, **order: Any
    ) -> DataLoader[Batch]:
        rows = self._rows.filter(self._splits[split]) if split else self._rows
        if not len(rows):
            held = [name for name, chosen in self._splits.items() if chosen.any()]
            raise UserError(f"{self._source} has no {split} images, only {some(held)} ones.")
        trainer = self._running_trainer()
        if trainer and len(rows) < trainer.world_size:
            outcome = "repeat one" if order else "get an empty batch, whose mean loss is NaN"
            log.warning(f"There are more ranks than {split or 'listed'} images, so some {outcome}.")
        return image_loader(rows, preprocess, trainer, self.batch_size, self.num_workers, **order)


def _split(config: Config) -> Dataset:
    """The rows that `predict` would see. Unlike it, this asks for no labels and no test split."""
    refuse_vectors(config.data, "ShardDataModule")
    listing = index_listing(_listing(config), config.task, config.data)
    tell_understood(listing.table, listing.classes, listing.attributes, config)
    if listing.classes:
        listed = as_dataset(listing, config.task)
    else:
        task = config.task.replace(attributes=listing.attributes)
        listed = Dataset(listing.table, task, np.zeros(0), str(listing.source), listing.left_out)
    held = [split for split in SPLITS if (listed.table["split"] == split).any()]
    if held and "evaluate" not in config.data.model_fields_set:
        data = config.data.model_copy(update={"evaluate": held[-1]})
        config = config.model_copy(update={"data": data})
    return split_and_packed(listed, config)


def _listing(config: Config) -> Listing:
    try:
        return read_listing(config)
    except UserError:
        if not _is_images_alone(config):
            raise
    root = str(config.data.root)
    return Listing(list_unlabelled([root], config.cache_dir, config.data), public(root))


def _is_images_alone(config: Config) -> bool:
    """Whether nothing could have given labels: no table, no subfolder and no shard."""
    if (data := config.data).metadata or data.dataset or not data.root:
        return False
    if isinstance(opened := open_location(data.root, config.cache_dir), Files):
        return False
    found = contents_of(opened[0])
    is_flat = bool(found.images) and not any("/" in name for name in found.images)
    return is_flat and not (found.tables or shards_in(found.folder))


def _readable(dataset: Dataset, config: Config) -> Dataset:
    """The readable rows. They are known beforehand, so that ranks can share evenly."""
    pictures = picture_names(dataset.table, config.cache_dir)
    if parted := list(filter(is_parted, copies_in(dataset.table, pictures))):
        log.warning(
            f"{dataset.source}: {len(parted):,} of the pictures have copies in several splits, "
            f"such as {some([key for key, _ in parted[0]])}. All stay where they are."
        )
    table = dataset.table
    suspects = table[(pictures == "") | (table["_fault"] != "")]
    if not (faults := find_faults(suspects, lambda _: None)):
        return replace(dataset, table=table)
    how_to_skip = "Replace them, or pass skip_unreadable=True."
    log.warning(skipping_note(faults, len(table), config.data.skip_unreadable, how_to_skip))
    table = table[~table["key"].isin(list(faults))].reset_index(drop=True)
    return replace(dataset, table=table, left_out=dataset.left_out | {"unreadable": [*faults]})
