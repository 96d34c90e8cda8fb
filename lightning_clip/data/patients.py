"""What DICOM headers add to a listing: who each patient is, as a hash, and how a scan was taken.

Ids and names go no further than `_header`. No column, cache entry or message holds them.
"""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd

from lightning_clip.config.run import Config, DataConfig
from lightning_clip.data.dataset import NO_ID, PATIENT
from lightning_clip.data.decoding import (
    HEIF_SUFFIXES,
    IMAGE_SUFFIXES,
    UnreadableImageError,
    heif_library,
)
from lightning_clip.data.listing import Listing, is_file
from lightning_clip.data.pixels import dicom
from lightning_clip.data.shards.in_place import file_key
from lightning_clip.data.shards.index import Address, Source, addresses, read_image
from lightning_clip.data.tables import find_column, need_column
from lightning_clip.utils.cache import Cache
from lightning_clip.utils.console import log, progress
from lightning_clip.utils.digests import digest_json
from lightning_clip.utils.errors import UserError, some
from lightning_clip.utils.versions import HEADERS_VERSION

FIELDS = [PATIENT, "_telling", "_syntax", *dicom.COLUMNS]
PLACEHOLDER = re.compile(r"anon(ym(ous|i[sz]ed))?|unknown|none|null|na|noid|removed|0*")
PROBED = 8  # rows, where no name says DICOM
CHUNK = 8192  # headers per cache file


def with_headers(listing: Listing, config: Config) -> Listing:
    """With `PATIENT` and the attribute's columns, and without DICOM files that hold no image."""
    may_skip = config.data.skip_unreadable or config.data.embeddings is not None
    table, left_out = only_images(listing.table, listing.source, config.cache_dir, may_skip)
    _refuse_patients_as_classes(table, listing)
    table = _with_attribute(table.drop(columns="_telling", errors="ignore"), config.data, listing)
    return replace(listing, table=table, left_out=listing.left_out | left_out)


def only_images(
    table: pd.DataFrame, source: Path | str, cache_dir: Path, may_skip: bool
) -> tuple[pd.DataFrame, dict[str, list[str]]]:
    """The rows that are images, with their headers' columns, and the keys of the others.

    A missing library is named now, before any image is encoded.
    """
    suffixes = table["key"].str.lower().str.extract(r"(\.\w+)$")[0].fillna("")
    if len(photos := table["key"][suffixes.isin(HEIF_SUFFIXES)]):
        _is_installed(heif_library, source, photos, may_skip)
    scans = _perhaps_dicom(table, suffixes)
    if scans.empty or not _is_installed(dicom.library, source, scans["key"], may_skip):
        return table, {}
    headers = _headers(scans, cache_dir).reindex(table.index, fill_value="")
    syntaxes = headers.pop("_syntax")
    for syntax in sorted(set(syntaxes) - {"", dicom.NO_IMAGE}):
        keys = table["key"][syntaxes == syntax]
        _is_installed(partial(dicom.check_decoder, syntax), source, keys, may_skip)
    if count := int((headers["_telling"] != "").sum()):
        log.warning(
            f"{source}: the paths of {count:,} DICOM files hold a patient's id, name or birth "
            "date. Pages and W&B get no path, but the tables of images and packed shards name "
            "each file. Rename the files before you share those."
        )
    is_image = (syntaxes != dicom.NO_IMAGE) | ("_row" in table)  # what a table lists must be one
    if not is_image.any():
        raise UserError(f"{source} holds DICOM files, but no image. Check the path.")
    own = [name for name in headers if find_column(table.columns, name)]  # the user's hold
    table = pd.concat([table, headers.drop(columns=own)], axis=1)
    return table[is_image], {dicom.NO_IMAGE: table["key"][~is_image].tolist()}


def _is_installed(
    load: Callable[[], object], source: Path | str, keys: pd.Series, may_skip: bool
) -> bool:
    try:
        load()
    except UserError as error:
        if may_skip:  # each is named when it is skipped
            return False
        raise UserError(f"{source}: {some(keys, 1)} cannot be read: {error}") from error
    return True


def _perhaps_dicom(table: pd.DataFrame, suffixes: pd.Series) -> pd.DataFrame:
    """Scanners name their files in any way, and a shard's keys have no suffix at all."""
    if table.columns.intersection(["_path", "_shard"]).empty:  # rows of embeddings
        return table.iloc[:0]
    is_named = suffixes.isin(dicom.SUFFIXES)
    is_open = is_named | ~suffixes.isin(IMAGE_SUFFIXES)
    for rows in (table[~is_open], table[is_open]):
        probed = rows.iloc[:: len(rows) // PROBED + 1]
        if len(rows) and any(map(_is_dicom, _sources(probed))):
            return table[is_open | table.index.isin(rows.index)]
    return table[is_open & is_named.any()]


def _sources(rows: pd.DataFrame) -> Iterator[Source]:
    for start in range(0, len(rows), CHUNK):
        part = rows.iloc[start : start + CHUNK]
        paths = part["_path"] if "_path" in part else pd.Series(None, part.index, dtype="str")
        placed = iter(addresses(part[paths.isna()]) if paths.isna().any() else [])
        for path in paths.tolist():
            yield Path(path) if isinstance(path, str) else _whole_numbers(next(placed))


def _whole_numbers(address: Address) -> Address:
    """Among files, whose rows have none, pandas keeps them as floats."""
    return address._replace(start=int(address.start), end=int(address.end))


def _open(source: Source) -> IO[bytes]:
    if isinstance(source, Address):
        return io.BytesIO(read_image(source))
    if not is_file(str(source)):  # a pipe would never open
        raise FileNotFoundError(source)
    return source.open("rb")


def _is_dicom(source: Source) -> bool:
    with suppress(OSError, UnreadableImageError), _open(source) as file:
        return dicom.is_dicom(file.read(dicom.START))
    return False


def _headers(rows: pd.DataFrame, cache_dir: Path) -> pd.DataFrame:
    """`FIELDS` as text. An unchanged file is read only once."""
    known = Cache(cache_dir, "digests", {"of": "DICOM headers", "version": HEADERS_VERSION})
    stamps = (s.digest if isinstance(s, Address) else file_key(s) for s in _sources(rows))
    keys = np.array([*map(digest_json, zip(stamps, rows["key"], strict=True))], object)
    new = np.flatnonzero(known.missing(keys.tolist()))
    with progress("Reading headers", len(new), delay=1) as bar:
        for start in range(0, len(new), CHUNK):
            part = rows.iloc[chosen := new[start : start + CHUNK]]
            headers = map(_header, _sources(part), part["key"])
            known.append(keys[chosen].tolist(), [*map(json.dumps, headers)])
            bar.update(len(part))
    texts = known.read_texts(keys.tolist())
    return pd.concat(
        pd.DataFrame(map(json.loads, texts[start : start + CHUNK]), None, FIELDS, dtype="str")
        for start in range(0, len(texts), CHUNK)
    ).set_axis(rows.index)


def _header(source: Source, key: str) -> list[str]:
    """`FIELDS`. Those of a damaged file are blank, and encoding names it."""
    found: dict[str, str] = {}
    with suppress(OSError, UnreadableImageError, dicom.DicomError), _open(source) as file:
        if dicom.is_dicom(file.read(dicom.START)):
            file.seek(0)
            found[PATIENT] = NO_ID
            header = dicom.read_header(file)
            if not PLACEHOLDER.fullmatch(_plain(header.patient_id)):
                found[PATIENT] = sha256(header.patient_id.encode()).hexdigest()[:20]
            telling = [part for part in key.split("/") if _tells(part, header)]
            found |= {"_telling": "/".join(telling), "_syntax": header.syntax, **header.columns}
    return [found.get(name, "") for name in FIELDS]


def _plain(text: str) -> str:
    return re.sub(r"[\W_]", "", text.casefold())


def _tells(name: str, header: dicom.Header) -> bool:
    """Whether a file's or folder's name has the patient in it. Short ids match by chance."""
    whole_name = header.patient_name.split("=")[0].split("^")[:2]  # family and given
    for detail in ([header.patient_id], [header.birth_date], whole_name):
        words = [*map(_plain, detail)]
        is_real = len("".join(words)) >= 4 and not PLACEHOLDER.fullmatch("".join(words))
        if is_real and all(word in _plain(name) for word in words):
            return True
    return False


def _refuse_patients_as_classes(table: pd.DataFrame, listing: Listing) -> None:
    """Scans come in a folder for each patient, and class names reach every output."""
    if "_telling" not in table or "label" not in table or "_row" in table:
        return
    pairs = zip(table["label"], table["_telling"], strict=True)
    if 2 * sum(bool(label) and label in parts.split("/") for label, parts in pairs) > len(table):
        raise UserError(
            f"{listing.source}: its folders are named after patients, so they are no classes. "
            "Add a metadata.csv with the columns file and label, or use classify."
        )


def _with_attribute(table: pd.DataFrame, data: DataConfig, listing: Listing) -> pd.DataFrame:
    """`with_roles` has left open those of its columns that a header may have."""
    for part, name in (data.attribute_parts or {"attribute": data.columns["attribute"]}).items():
        if part not in table and find_column(dicom.COLUMN_NAMES, name):
            column = need_column(table, name, listing.source, "Set data.attribute_column.")
            table = table.assign(**{part: table[column]})
    return table


def renumbered(patients: pd.Series) -> pd.Series:
    """For shards that are passed on, since a short id can be guessed from its hash.

    The numbers keep the order, so units and folds stay. The prefix keeps two packs' apart.
    """
    hashes = sorted(set(patients) - {"", NO_ID})
    prefix = digest_json(hashes)[:8]
    return patients.map({old: f"{prefix}-{at:09d}" for at, old in enumerate(hashes)}).fillna(
        patients
    )
