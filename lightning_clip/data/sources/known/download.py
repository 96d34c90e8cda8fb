"""Downloading a known dataset's archive into the cache, once."""

import shutil
from pathlib import Path

from lightning_clip.data.archives import extract
from lightning_clip.data.listing import is_file, name_rows
from lightning_clip.data.locations import public
from lightning_clip.data.remote.transfer import DiskError, fetch
from lightning_clip.data.sources.known.base import KnownDataset
from lightning_clip.utils.console import log
from lightning_clip.utils.digests import digest_json, seal_folder
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.versions import part_folder


def download(name: str, dataset: KnownDataset, url: str | None, cache_dir: Path) -> Path:
    """The dataset's folder, which exists only once it is complete and checked.

    The caller holds the dataset's lock.
    """
    folder = part_folder(cache_dir, "datasets") / name
    if folder.is_dir():
        return folder
    url = url or dataset.url
    if url is None:
        raise UserError(f"{dataset.title} is not downloaded for you. {dataset.how_to_get}")
    workplace = folder.with_name(f"{digest_json(name)}.download")
    sources = [url, dataset.second_urls[url]] if url in dataset.second_urls else [url]
    archives = {source: workplace / f"{digest_json(public(source))}.tar.gz" for source in sources}
    kept = [source for source in sources if archives[source].exists()]
    faults = {}
    for source in kept + sources:  # a kept archive that proves bad is fetched anew
        try:
            if not archives[source].exists():
                log.info(f"Downloading {dataset.title} from {public(source)} into {folder}")
                fetch(source, archives[source])
            _unpack(dataset, archives[source], folder, public(source))
        except DiskError:
            raise
        except UserError as error:
            faults[source] = str(error)
        else:
            shutil.rmtree(workplace)
            return folder
    others = "".join(f" {public(source)} failed too." for source in sources[1:])
    raise UserError(f"{faults[url]}{others} {dataset.how_to_get}")


def _unpack(dataset: KnownDataset, archive: Path, folder: Path, source: str) -> None:
    """The archive is removed only if it is itself at fault."""
    unpacked = archive.with_name("unpacked")
    shutil.rmtree(unpacked, ignore_errors=True)  # a killed run's
    try:
        extract(archive, unpacked, source)
        _check(dataset, unpacked, source)
        seal_folder(unpacked)
        unpacked.rename(folder)
    except UserError:
        archive.unlink()
        raise
    except OSError as error:
        raise DiskError(
            f"Cannot unpack {archive}: {error.strerror}. The download is kept: make room on that "
            "disk, and run the command again."
        ) from error
    finally:
        shutil.rmtree(unpacked, ignore_errors=True)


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
