"""Downloading a known dataset's archive into the cache, once."""

import shutil
import tarfile
import zlib
from pathlib import Path

from lightning_clip.cache_layout import part_folder
from lightning_clip.console import log, progress
from lightning_clip.data.folders import is_file
from lightning_clip.data.known import DATASETS
from lightning_clip.data.known.base import KnownDataset
from lightning_clip.data.listing import name_rows
from lightning_clip.data.remote.transfer import fetch
from lightning_clip.data.remote.urls import public
from lightning_clip.errors import UserError
from lightning_clip.files import building


def download(name: str, url: str | None, cache_dir: Path) -> Path:
    """The dataset's folder, which exists only once it is complete and checked."""
    dataset, folder = DATASETS[name], part_folder(cache_dir, "datasets") / name
    if folder.is_dir():
        return folder
    url = url or dataset.url
    if url is None:
        raise UserError(f"{dataset.title} is not downloaded for you. {dataset.how_to_get}")
    archive = folder.with_name(f"{name}.tar.gz")
    log.info(f"Downloading {dataset.title} from {public(url)} into {folder}")
    try:
        fetch(url, archive)
        with building(folder) as unpacked:
            _extract(archive, unpacked, public(url))
            _check(dataset, unpacked, public(url))
    except UserError as error:
        raise UserError(f"{error} {dataset.how_to_get}") from None
    finally:
        archive.unlink(missing_ok=True)
    return folder


def _extract(archive: Path, folder: Path, source: str) -> None:
    """Plain files alone, so that no link can lead out. Debian 12's tarfile has no filter for it."""
    room, inside = shutil.disk_usage(folder).free, folder.resolve()
    try:
        with tarfile.open(archive, "r|*") as tar:
            for member in progress("Unpacking", None, "file", iterable=tar, delay=1):
                if (room := room - member.size) < 0:
                    raise UserError(f"{source} does not fit on the disk of {folder.parent}.")
                if member.isreg():
                    _save(tar, member, inside)
    except (tarfile.TarError, zlib.error, EOFError, OSError, KeyError) as error:
        raise UserError(f"{source} cannot be unpacked: {error}.") from error


def _save(tar: tarfile.TarFile, member: tarfile.TarInfo, folder: Path) -> None:
    path = (folder / member.name).resolve()
    if not path.is_relative_to(folder):
        raise tarfile.ExtractError(f"{member.name!r} is outside the destination")
    path.parent.mkdir(parents=True, exist_ok=True)
    tar.makefile(member, str(path))


def _check(dataset: KnownDataset, folder: Path, source: str) -> None:
    path = dataset.locate(folder, nested=True)
    if path is None:
        raise UserError(f"{source} does not hold {dataset.layout}.")
    listing = dataset.read(path, path)
    if difference := dataset.difference(listing):
        raise UserError(f"{source} is not the official {dataset.title}: {difference}.")
    missing = listing.table.loc[[not is_file(path) for path in listing.table["_path"]]]
    if len(missing):
        raise UserError(f"{source} lacks the images of {name_rows(missing, 2)}.")
