"""Published datasets, read in the layouts that they are distributed in."""

from dataclasses import replace
from pathlib import Path

from lightning_clip.config.run import DataConfig
from lightning_clip.data.dataset import ROLES, Listing
from lightning_clip.data.folders import default_table
from lightning_clip.data.known import cats, celeba, covid, fmow, waterbirds
from lightning_clip.data.known.base import KnownDataset
from lightning_clip.data.tables import mentions_column, need_column
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError

DATASETS = {
    "waterbirds": waterbirds.WATERBIRDS,
    "celeba": celeba.CELEBA,
    "cats": cats.CATS,
    "covid": covid.COVID,
    "fmow": fmow.FMOW,
}
CHOSEN_BY_NAME_ONLY = {"cats"}  # an ImageNet folder may be meant for any other task


def read_official(folder: Path, metadata: Path | None, data: DataConfig) -> Listing | None:
    """The dataset that the config names or that the folder evidently is, if it is there."""
    for dataset in _candidates(folder, metadata, data):
        marker = dataset.locate(folder, nested=data.dataset is not None)
        if metadata and dataset.marker_columns:  # the table may lie elsewhere, or be the user's own
            in_form = dataset.has_own_form(metadata)
            marker = (marker or folder / dataset.markers[0]) if in_form else None
        if marker:
            listing = dataset.read(marker, metadata or marker)
            if difference := dataset.difference(listing):
                log.warning(
                    f"{folder} differs from the official {dataset.title}, so results cannot be "
                    f"compared with published ones: {difference}."
                )
            return _with_chosen_columns(listing, dataset, data)
    return None


def not_found(folder: Path, data: DataConfig) -> UserError | None:
    """The error for a folder that is not the dataset which the config names."""
    if data.dataset not in DATASETS:
        return None
    dataset = DATASETS[data.dataset]
    return UserError(f"{folder} does not hold {dataset.layout}. {dataset.how_to_get}")


def _candidates(folder: Path, metadata: Path | None, data: DataConfig) -> list[KnownDataset]:
    """Unless a dataset is named, a table that has the config's file column is the user's own."""
    if data.dataset is not None:
        return [DATASETS[data.dataset]] if data.dataset in DATASETS else []
    table = metadata or default_table(folder)
    is_own = metadata or (table and mentions_column(table, data.file_column))
    return [
        dataset
        for name, dataset in DATASETS.items()
        if name not in CHOSEN_BY_NAME_ONLY
        and (not is_own or data.file_column == dataset.columns.get("file"))
    ]


def _with_chosen_columns(listing: Listing, dataset: KnownDataset, data: DataConfig) -> Listing:
    """Let the config study another column, such as CelebA's Young in place of Male."""
    for role in ROLES:
        name = getattr(data, f"{role}_column")
        if name not in (role, dataset.columns.get(role)):
            column = need_column(listing.table, name, listing.source, f"Set data.{role}_column.")
            listing = replace(
                listing,
                table=listing.table.assign(**{role: listing.table[column]}),
                classes=[] if role == "label" else listing.classes,
                attributes=[] if role == "attribute" else listing.attributes,
            )
    return listing
