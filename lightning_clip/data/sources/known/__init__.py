"""Published datasets, read in the layouts that they are distributed in, and the demo.

To add one, describe it in a file here, list it in `DATASETS`, and give it a file in configs/.
"""

from dataclasses import replace
from pathlib import Path

from lightning_clip.config.run import DataConfig
from lightning_clip.data.listing import Listing
from lightning_clip.data.sources.known import cats, celeba, covid, fmow, waterbirds
from lightning_clip.data.sources.known.base import KnownDataset
from lightning_clip.data.sources.known.demo import draw_demo
from lightning_clip.data.sources.root import DEMO, Root
from lightning_clip.data.tables import find_column, mentions_column, need_column
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError, some

DATASETS = {
    "waterbirds": waterbirds.WATERBIRDS,
    "celeba": celeba.CELEBA,
    "cats": cats.CATS,
    "covid": covid.COVID,
    "fmow": fmow.FMOW,
}


def check_name(name: str | None) -> None:
    if name not in (None, DEMO, *DATASETS):
        raise UserError(f"data.dataset: got {name!r}; expected {some([DEMO, *DATASETS], 30)}.")


def folder_of(name: str, url: str | None, cache_dir: Path) -> Path:
    """The dataset's folder in the cache, which the first call fills."""
    if name == DEMO:
        return draw_demo(cache_dir)
    from lightning_clip.data.sources.known.download import download  # imports aiohttp

    return download(name, DATASETS[name], url, cache_dir)


def read_official(root: Root) -> Listing | None:
    """The dataset that the config names or that the folder evidently is, if it is there."""
    folder, metadata, data = root.folder, root.given_table, root.data
    for dataset in _possible_datasets(root):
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


def _possible_datasets(root: Root) -> list[KnownDataset]:
    """Unless a dataset is named, a table that has the config's file column is the user's own."""
    if name := root.data.dataset:
        return [DATASETS[name]] if root.is_published else []
    table, column = root.main_table, root.data.file_column
    is_users = root.given_table or (table and mentions_column(table, column))
    return [
        dataset
        for dataset in DATASETS.values()
        if dataset.is_recognised and (not is_users or column == dataset.columns.get("file"))
    ]


def _with_chosen_columns(listing: Listing, dataset: KnownDataset, data: DataConfig) -> Listing:
    """Let the config study another column, such as CelebA's Young in place of Male."""
    table, parts = listing.table, {}
    for part, name in data.attribute_parts.items():
        if find_column(["attribute", dataset.columns.get("attribute", "")], name):
            parts[part] = table["attribute"].map(dict(enumerate(listing.attributes))).fillna("")
        else:
            fix = "Set data.attribute_column."
            parts[part] = table[need_column(table, name, listing.source, fix)]
    listing = replace(listing, table=table.assign(**parts))
    for role, name in data.columns.items():
        if name not in (role, dataset.columns.get(role)):
            column = need_column(listing.table, name, listing.source, f"Set data.{role}_column.")
            listing = replace(
                listing,
                table=listing.table.assign(**{role: listing.table[column]}),
                classes=[] if role == "label" else listing.classes,
                attributes=[] if role == "attribute" else listing.attributes,
            )
    return listing
