"""Embeddings that the user already has, as a .npy file: opening it, and each image's row in it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_clip.config.run import DataConfig
from lightning_clip.data.listing import Listing, mostly_missing, name_rows, unreserved
from lightning_clip.data.locations import suffix_of
from lightning_clip.data.shards.index import ADDRESS_COLUMNS
from lightning_clip.data.tables import TABLE_SUFFIXES, as_numbers, find_column, need_column
from lightning_clip.utils.digests import digest
from lightning_clip.utils.errors import UserError, some

VECTOR = "_vector"  # a column of `Dataset.table`
BATCH = 4096
HOW_TO_SAVE = "Write one array of numbers, [images, width], with numpy.save."
HOW_TO_SKIP = "Compute them again, or pass --data.skip_unreadable true."


def open_vectors(path: Path) -> np.ndarray:
    """[N, D], mapped and not read. Nothing is ever unpickled."""
    try:
        vectors = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except Exception as error:  # a damaged header raises whatever Python's parser does
        cause = "is no .npy file, or a damaged one"
        if "objects" in str(error):
            cause = "holds pickled objects, which are not read"
        raise UserError(f"{path} {cause}. {HOW_TO_SAVE}") from error
    if vectors.ndim != 2 or vectors.dtype.kind not in "fi" or not vectors.size:
        raise UserError(f"{path} holds {vectors.dtype} of shape {[*vectors.shape]}. {HOW_TO_SAVE}")
    return vectors


def read_vectors(path: Path, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """In batches and in the file's order: positions in `rows`, and their `unit_rows`."""
    order = np.argsort(rows, kind="stable")
    for start in range(0, len(rows), BATCH):
        positions = order[start : start + BATCH]
        # Mapped anew, since pages that were read count as our memory until they are unmapped.
        yield positions, unit_rows(open_vectors(path)[rows[positions]])


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """[N, D] float32. A row that is zero, or has a NaN or an infinity, becomes all NaN."""
    wide = np.array(rows, np.float64, order="C")  # squares of large float32 numbers would overflow
    with np.errstate(all="ignore"):
        lengths = np.sqrt(np.einsum("nd,nd->n", wide, wide))
        wide /= np.where(np.isfinite(lengths) & (lengths > 0), lengths, np.nan)[:, None]
    return wide.astype(np.float32)


def with_vectors(listing: Listing, data: DataConfig) -> Listing:
    """With each image's row of `data.embeddings`, and that row's hash as its `_digest`.

    The hash is "" for a row that cannot be used. `_path` stays only if the files are there to show.
    """
    if (path := data.embeddings) is None or listing.table.empty:
        return listing
    table, count = listing.table, len(open_vectors(path))
    if data.row_column:
        rows = _named_rows(listing, data.row_column, path, count)
    else:
        rows = _rows_in_order(listing, path, count)
    digests = np.empty(len(rows), object)
    for positions, vectors in read_vectors(path, rows):
        digests[positions] = ["" if np.isnan(row[0]) else digest(row.data) for row in vectors]
    has_files = "_path" in table and not len(mostly_missing(table))
    table = table.drop(columns=ADDRESS_COLUMNS + ["_path"] * (not has_files), errors="ignore")
    table = table.assign(**{VECTOR: rows}, _digest=pd.array(digests, dtype="str"))
    if len(broken := rows[digests == ""]) and not data.skip_unreadable:
        raise UserError(f"{name_broken(broken, path)} {HOW_TO_SKIP}")
    return replace(listing, table=table)


def name_broken(rows: np.ndarray, path: Path) -> str:
    return (
        f"{path}: {len(rows):,} of the embeddings are zero, or have a NaN or an infinity. "
        f"Counted from 0, their rows are {some(np.sort(rows))}."
    )


def refuse_vectors(data: DataConfig, job: str) -> None:
    if data.embeddings:
        raise UserError(f"{job} needs the images themselves. Set data.embeddings to null.")


def _rows_in_order(listing: Listing, path: Path, count: int) -> np.ndarray:
    """Folders, shards and several tables have an order too, but one that we chose."""
    table, fix = listing.table, "set data.row_column to a column with each image's row, from 0"
    if "_row" in table:
        is_ordered = (np.diff(table["_row"], prepend=0) > 0).all()
    else:
        is_ordered = suffix_of(str(listing.source)) in TABLE_SUFFIXES
    if not is_ordered:
        raise UserError(
            f"{listing.source} is not one table, so nothing tells which image each row of {path} "
            f"belongs to. Give a table in the order of the rows as data.root, or {fix}."
        )
    if likely := find_column(table.columns, "row"):
        fix += f", such as {likely!r}"
    if len(table) != count:
        raise UserError(
            f"{path} has {count:,} rows, and {listing.source} lists {len(table):,} images. Give "
            f"one row for each, in the same order, or {fix}."
        )
    rows, own = np.arange(count), as_numbers(table[likely]) if likely else None
    if own is not None and (np.sort(own) == rows).all() and (own != rows).any():
        raise UserError(
            f"{listing.source} is not in the order of its column {likely!r}, and {path} may follow "
            f"either. Set data.row_column to {likely}, or rename that column."
        )
    return rows


def _named_rows(listing: Listing, name: str, path: Path, count: int) -> np.ndarray:
    table, source = listing.table, listing.source
    cells = table[need_column(table, unreserved(name), source, "Set data.row_column.")]
    numbers = as_numbers(cells)
    if (is_outside := ~np.isin(numbers, np.arange(count))).any():
        raise UserError(
            f"{source}: {name_rows(table[is_outside].head(1))} has {cells[is_outside].iloc[0]!r} "
            f"as its {name}, and {path} has the rows 0 to {count - 1}. Correct the column."
        )
    rows = numbers.astype(np.int64)
    if (is_shared := pd.Series(rows).duplicated(keep=False).to_numpy()).any():
        first = rows[is_shared][0]
        raise UserError(
            f"{source}: {name_rows(table[rows == first], 2)} all have {first} as their {name}. "
            f"Give each image its own row of {path}."
        )
    return rows
