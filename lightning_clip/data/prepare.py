"""The rows that a job needs, checked, and then in shards."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch
from filelock import FileLock

from lightning_clip.config.method_settings import method_name
from lightning_clip.config.run import Config
from lightning_clip.console import log
from lightning_clip.data.dataset import Dataset
from lightning_clip.data.load import load_dataset
from lightning_clip.data.shards.pack import with_addresses
from lightning_clip.digests import digest_json
from lightning_clip.errors import UserError, some
from lightning_clip.files import check_writable
from lightning_clip.methods.base import Method


def source_lock(source: object, cache_dir: Path) -> FileLock:
    """Whichever rank or run comes first downloads and packs; the others wait, then find it done."""
    check_writable(cache_dir / "locks", "cache_dir")
    (cache_dir / "locks").mkdir(parents=True, exist_ok=True)
    return FileLock(cache_dir / "locks" / f"{digest_json(source)}.lock")


def select(config: Config, methods: Sequence[Method], splits: Iterable[str]) -> Dataset:
    """The rows of `splits` and of the methods' pools."""
    needed = {*splits, *(split for method in methods for split in method.pool)}
    with source_lock(config.data.source, config.cache_dir):
        dataset = load_dataset(config)
    table = dataset.table
    labels = {
        pool: torch.tensor(table["label"][table["split"].isin(pool)].to_numpy())
        for pool in {tuple(method.pool) for method in methods}
    }
    for method in methods:
        method.check(dataset.task)
        if method.pool:
            method.check_pool(labels[tuple(method.pool)])
    return replace(dataset, table=table[table["split"].isin(needed)])


def in_shards(dataset: Dataset, config: Config) -> Dataset:
    """Each row with its address in a shard, and without the copies of scored images."""
    source = config.data.source
    with source_lock(source, config.cache_dir):
        table = with_addresses(dataset.table, source, config.cache_dir)
    return replace(dataset, table=_without_copies(table, config.data.evaluate))


def refuse_leaks(methods: Iterable[Method], evaluated: str) -> None:
    for method in methods:
        if evaluated in method.pool and method.uses & {"class", "attribute"}:
            name = method_name(method)
            raise UserError(
                f"{name} would fit on the labels of {evaluated}, the split that is scored. "
                f"Take {evaluated} out of settings.{name}.pool."
            )


def _without_copies(table: pd.DataFrame, evaluated: str) -> pd.DataFrame:
    """Keep copies of the scored images out of every pool. Public datasets have such copies too."""
    is_scored = table["split"] == evaluated
    is_copy = (
        ~is_scored & (table["_fault"] == "") & table["_digest"].isin(table["_digest"][is_scored])
    )
    if is_copy.any():
        log.warning(
            f"These images also occur in {evaluated}, byte for byte, so no method fits on them: "
            f"{some(table['key'][is_copy])}."
        )
    return table[~is_copy].reset_index(drop=True)
