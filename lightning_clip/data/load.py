"""From a config to the table of images: listed and checked first, then split and sampled."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pydantic import ValidationError

from lightning_clip.config.run import Config, DataConfig
from lightning_clip.config.section import SPLITS
from lightning_clip.config.task import Task
from lightning_clip.data.attributes import index_attributes
from lightning_clip.data.audited import audit_bins
from lightning_clip.data.copies import Sketcher, picture_names
from lightning_clip.data.dataset import (
    OWN_COLUMNS,
    PATIENT,
    UNDRAWN,
    Copies,
    Dataset,
    copies_in,
    further_columns,
    has_patients,
)
from lightning_clip.data.labels import label_indices
from lightning_clip.data.listing import Listing, check_images, is_file
from lightning_clip.data.more_labels import (
    ANSWERED,
    OWN_LABEL,
    SPARE,
    flagged,
    warn_if_scored,
    with_more_labels,
    with_own_labels,
)
from lightning_clip.data.one_hot import with_one_hot_labels
from lightning_clip.data.patients import renumbered
from lightning_clip.data.predictions import index_predictions
from lightning_clip.data.shards.packing import with_addresses
from lightning_clip.data.sources import read_listing
from lightning_clip.data.splits import (
    draw_splits,
    given_splits,
    join_units,
    number_units,
    sample_groups,
    unit_names,
)
from lightning_clip.data.understood import tell_understood
from lightning_clip.data.vectors import refuse_vectors, with_vectors
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError, some, suggest

CODE = re.compile(r"(class|label|category|[cn])?[-_ ]?\d+", re.IGNORECASE)  # n01440764 is WordNet's
ARGUMENTS = "The input of fit"


def list_dataset(config: Config) -> Dataset:
    """Every row, checked. No image is read, so a split that the data does not give is `UNDRAWN`."""
    listing = with_vectors(read_listing(config), config.data)
    indexed = index_listing(listing, config.task, config.data)
    dataset = as_dataset(indexed, config.task)
    dataset = replace(dataset, audit_bins=audit_bins(dataset, config))
    if names := config.data.prediction_columns:
        dataset = replace(dataset, table=index_predictions(listing, indexed, names))
    if dataset.has_splits:
        _check_evaluated(dataset.table, dataset.source, config.data)
    return dataset


def split_dataset(listed: Dataset, config: Config) -> Dataset:
    """With a split for every row, and at most `data.max_per_group` rows of each group."""
    table, copies = _with_splits(listed.table, listed.source, config)
    _check_evaluated(table, listed.source, config.data)
    warn_if_scored(table, config.data.evaluate)
    counts = _train_counts(table, listed.task)
    return replace(listed, table=_sampled(table, config), train_counts=counts, copies=copies)


def rows_needed(listed: Dataset, config: Config, splits: Collection[str]) -> pd.DataFrame | None:
    """The listed rows that will be in `splits`, or None if that depends on which are copies."""
    if listed.has_splits:
        table = _sampled(listed.table, config)
        return table[table["split"].isin(splits)]
    return listed.table if _needs_all(config, splits) else None


def split_without_looking(listed: Dataset, rows: pd.DataFrame, config: Config) -> Dataset:
    """The `rows_needed`, as they would be split if no image were a copy. None is read."""
    if not listed.has_splits:
        rows = _drawn(rows, pd.Series("", rows.index, dtype="str"), listed.source, config)
        _check_evaluated(rows, listed.source, config.data)
    return replace(listed, table=rows.reset_index(drop=True))


def _needs_all(config: Config, splits: Collection[str]) -> bool:
    return not config.data.max_per_group and set(SPLITS) <= set(splits)


def split_and_packed(listed: Dataset, config: Config, splits: Collection[str] = SPLITS) -> Dataset:
    """The rows of `split_dataset` that are in `splits`, with addresses if they are to be read.

    Where it is known which files are needed, they are packed before the search for copies, which
    then need not read them.
    """

    def packed(dataset: Dataset, is_searched: bool) -> Dataset:
        if config.data.embeddings:
            return dataset
        with Sketcher(config.cache_dir) as sketcher:
            on_read = None if is_searched else sketcher.add
            table = with_addresses(dataset.table, config.data.source, config.cache_dir, on_read)
        return replace(dataset, table=table)

    if not listed.has_splits and _needs_all(config, splits):
        return split_dataset(packed(listed, is_searched=False), config)
    dataset = split_dataset(listed, config)
    table = dataset.table[dataset.table["split"].isin(splits)].reset_index(drop=True)
    return packed(replace(dataset, table=table), is_searched=not listed.has_splits)


def listing_to_pack(config: Config) -> Listing:
    """The rows that `split_dataset` would give, for packing, which needs no task.

    `label` and `attribute` are names, "" where blank: the task's where it lists any, and else the
    data's own. `classes` and `attributes` list them. There is no `unit` column.
    """
    refuse_vectors(config.data, "pack")
    listing = index_listing(read_listing(config), config.task, config.data)
    tell_understood(listing.table, listing.classes, listing.attributes, config)
    table, _ = _with_splits(listing.table, listing.source, config)
    table = _sampled(table, config)
    table = table.drop(columns=["unit", OWN_LABEL, ANSWERED, SPARE], errors="ignore")
    if has_patients(table):
        table[PATIENT] = renumbered(table[PATIENT])
    for role, names in (("label", listing.classes), ("attribute", listing.attributes)):
        table[role] = pd.array([*names, ""], dtype="str")[table[role].to_numpy()]
    return replace(listing, table=table)


def dataset_of(count: int, columns: Mapping[str, ArrayLike | None], task: Task) -> Dataset:
    """`columns` has label, attribute, split and unit: each None, or one value for each row."""
    table = pd.DataFrame({"key": [f"row {row}" for row in range(count)], "split": "train"})
    for name, values in columns.items():
        if values is None:
            continue
        if np.shape(values) != (count,):
            raise UserError(
                f"There are {count:,} embeddings, and {name}s of shape {np.shape(values)}."
            )
        table["group" if name == "unit" else name] = _as_text(values)
    if (table["split"] == "").all():
        table["split"] = "train"
    data = DataConfig(unit="group" if "group" in table else None)
    return as_dataset(index_listing(Listing(table, ARGUMENTS), task, data), task)


def index_listing(listing: Listing, task: Task, data: DataConfig) -> Listing:
    """All rows in the form of `Dataset.table`, with the names that their indices refer to."""
    listing = replace(listing, table=listing.table.reset_index(drop=True))
    check_images(listing, "Set data.root to the folder that these paths start from.")
    listing = with_one_hot_labels(listing, task.classes, data)
    labels, classes = label_indices(listing, "label", task.classes)
    listing = index_attributes(listing, task, data)
    units = unit_names(listing.table, listing.source, data)
    table = listing.table.assign(
        label=labels,
        split=given_splits(listing, units, data),
        unit=number_units(units, listing.table["key"]),
    ).drop(columns="_row", errors="ignore")
    table = table[[*OWN_COLUMNS, *table.columns.drop(list(OWN_COLUMNS))]]
    return replace(listing, table=with_more_labels(table, classes, data), classes=classes)


def as_dataset(indexed: Listing, task: Task) -> Dataset:
    """The result of `index_listing`, with the task that its names complete."""
    task = _complete_task(task, indexed)
    counts = _train_counts(indexed.table, task)
    return Dataset(indexed.table, task, counts, str(indexed.source), indexed.left_out)


def _as_text(values: ArrayLike) -> pd.Series:
    series = pd.Series(values.tolist() if hasattr(values, "tolist") else values, dtype=object)
    return series.mask(series.isna(), "").astype("str")


def _complete_task(task: Task, listing: Listing) -> Task:
    if len(listing.classes) < 2:
        found = f"only the class {some(listing.classes)}" if listing.classes else "no labels"
        columns = further_columns(listing.table)
        raise UserError(
            f"{listing.source} has {found}. List at least two names in task.classes, "
            f"or set data.label_column{f' to one of {some(columns, 10)}' if columns else ''}."
        )
    if not task.classes and all(CODE.fullmatch(task.phrase(c)) for c in listing.classes):
        log.warning(
            f"The prompts will name the classes {some(listing.classes)}. "
            "If these are indices, list the names in task.classes. If they are other codes, give "
            "each its words in task.phrases."
        )
    for role, names in (("label", listing.classes), ("attribute", listing.attributes)):
        if names and (listing.table[role] < 0).all() and listing.source != ARGUMENTS:
            log.warning(f"{listing.source} has no {role}s. If it should, set data.{role}_column.")
    changes: dict[str, object] = {"classes": listing.classes, "attributes": listing.attributes}
    if listing.bins or task.bins:
        changes["bins"] = listing.bins
    if listing.phrases:
        changes["phrases"] = listing.phrases | task.phrases
    if listing.class_prompts and "class_prompts" not in task.model_fields_set:
        changes["class_prompts"] = listing.class_prompts
    names = list(chain(listing.classes, listing.attributes, *task.finer_names()))
    if unknown := [name for name in task.phrases if name not in names]:
        raise UserError(
            f"task.phrases rewords {unknown[0]!r}, which is no name. {suggest(unknown[0], names)}"
        )
    try:
        return task.replace(**changes).worded()
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise UserError(f"The task does not fit {listing.source}: task.{cause}") from error


def _with_splits(
    table: pd.DataFrame, source: Path | str, config: Config
) -> tuple[pd.DataFrame, Copies]:
    """The table as it is, or with a drawn split in which copies of one picture stay together."""
    if (table["split"] != UNDRAWN).all():
        return table, []
    pictures = picture_names(table, config.cache_dir)
    table = _drawn(table, pictures, source, config)
    counts = ", ".join(f"{(table['split'] == split).sum():,} {split}" for split in SPLITS)
    log.info(
        f"{source} gives no split, so one was drawn with seed {config.seed}: {counts}. "
        "Images without a label go to test."
    )
    return table, copies_in(table, pictures)


def _drawn(
    table: pd.DataFrame, pictures: pd.Series, source: Path | str, config: Config
) -> pd.DataFrame:
    units = unit_names(table, source, config.data)
    # A unit's name comes first in order, so that a patient stays put when a scan is added.
    names = ("2:" + pictures).where(pictures != "", "3:" + _relative_keys(table, config))
    names = ("1:" + units).where(units != "", names)
    table = table.assign(unit=join_units(pd.factorize(names, sort=True)[0], pictures))
    own = with_own_labels(table)
    splits = draw_splits(own, names, config.data.split_fractions, config.seed)
    # Images that were picked for labelling are no fair sample, so they are never scored.
    was_blank, is_blank = (
        part.groupby("unit")["label"].transform("max") < 0 for part in (own, table)
    )
    splits = splits.mask(was_blank & ~is_blank, "train")
    return table.assign(split=splits, **{SPARE: is_blank})


def _sampled(table: pd.DataFrame, config: Config) -> pd.DataFrame:
    if not (limit := config.data.max_per_group):
        return table
    sample = sample_groups(
        with_own_labels(table), _relative_keys(table, config), limit, config.seed
    )
    return table[table.index.isin(sample.index) | flagged(table, ANSWERED)].reset_index(drop=True)


def _relative_keys(table: pd.DataFrame, config: Config) -> pd.Series:
    """The same whether a table gives its paths in full or from the root."""
    root = Path(config.data.root or config.data.metadata or "")
    folder = root.parent if is_file(str(root)) else root
    return table["key"].str.removeprefix(f"{folder.as_posix()}/")


def _check_evaluated(table: pd.DataFrame, source: str, data: DataConfig) -> None:
    if data.evaluate not in (splits := table["split"].unique()):
        raise UserError(
            f"{source} has no {data.evaluate} images to score. "
            f"Set data.evaluate to one of {some(splits)}."
        )


def _train_counts(table: pd.DataFrame, task: Task) -> np.ndarray:
    """[C, max(M, 1)]. Rows with a blank label or attribute belong to no group."""
    train = table[table["split"] == "train"]
    labels = train["label"].to_numpy()
    attributes = train["attribute"].to_numpy() if task.attributes else np.zeros_like(labels)
    known = (labels >= 0) & (attributes >= 0)
    counts = np.zeros((len(task.classes), max(len(task.attributes), 1)), dtype=np.int64)
    np.add.at(counts, (labels[known], attributes[known]), 1)
    return counts
