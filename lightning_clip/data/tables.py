"""Metadata tables, read as text so that "NA", "007" and "1e3" stay what they are."""

import io
import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from bs4 import UnicodeDammit

from lightning_clip.console import log
from lightning_clip.errors import UserError, some, suggest

MAX_TABLE_BYTES = 512 * 2**20
MAX_PARQUET_CELLS = 200_000_000
HEAD_BYTES = 2**16
ENCODINGS = ["utf-8", "windows-1252"]  # tried in this order, unless a byte-order mark decides


def read_table(path: Path, *key_columns: str) -> pd.DataFrame:
    """A CSV or Parquet file, indexed by the row numbers that a spreadsheet shows.

    The header is the first line that has one of `key_columns`, so a title may stand above it.
    """
    _check_size(path)
    try:
        table = _read_parquet(path) if _is_parquet(path) else _read_csv(path, key_columns)
    except (OSError, pa.ArrowException, pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise UserError(
            f"{path} cannot be read: {cause}. Save it as Parquet, or as CSV with the column names "
            "first and quotes around cells that hold the separator."
        ) from error
    table = _as_text(table.loc[:, table.columns != ""], path)
    return table[(table != "").any(axis=1)]


def _as_text(table: pd.DataFrame, source: Path | str) -> pd.DataFrame:
    """Every cell as stripped text, and blank where it is null."""
    if repeated := list(table.columns[table.columns.duplicated()]):
        raise UserError(f"{source} has two columns named {some(repeated)}. Rename one of them.")
    cells = {name: table[name].astype("str").fillna("").str.strip() for name in table}
    return pd.DataFrame(cells, index=table.index)


def find_column(columns: Iterable[str], name: str) -> str | None:
    """The column of that name; failing that, the one that differs in case alone."""
    alike = [column for column in columns if column.casefold() == name.casefold()]
    return name if name in alike else next(iter(alike), None)


def need_column(table: pd.DataFrame, name: str, source: Path | str, fix: str) -> str:
    found = find_column(table.columns, name)
    if found is None:
        known = [column for column in table.columns if not column.startswith("_")]
        raise UserError(f"{source} has no column {name!r}. {suggest(name, known)} {fix}")
    return found


def mentions_column(path: Path, name: str) -> bool:
    """Whether a table has that column, told without reading all of it."""
    try:
        if _is_parquet(path):
            return find_column(pq.read_schema(path).names, name) is not None
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES).replace(b"\0", b"").decode("utf-8-sig", "ignore")
    except (OSError, pa.ArrowException):
        return False
    return _header(head, (name,)) is not None


def read_text(path: Path) -> str:
    """The text of a file, with "\\n" as its line ends."""
    _check_size(path)
    if not (content := path.read_bytes()):
        return ""
    decoded = UnicodeDammit(content, user_encodings=ENCODINGS)
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or ""
    is_known = encoding.startswith(("utf", *ENCODINGS))
    if "\0" in text or decoded.contains_replacement_characters or not is_known:
        raise UserError(f"{path} is not text in UTF-8, UTF-16 or cp1252. Save it as CSV UTF-8.")
    if encoding == "windows-1252":
        log.info(f"{path} is not UTF-8, so it is read as Western European text (cp1252).")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _check_size(path: Path) -> None:
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise UserError(f"{path} is over the limit of 512 MiB. Drop the columns you do not need.")


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def _read_parquet(path: Path) -> pd.DataFrame:
    with pq.ParquetFile(path) as file:
        # Embedded images, vectors and the like are no labels, and have no form as text.
        names = [field.name for field in file.schema_arrow if _is_scalar(field.type)]
        if file.metadata.num_rows * len(names) > MAX_PARQUET_CELLS:
            raise UserError(f"{path} is over the limit of {MAX_PARQUET_CELLS:,} cells. Trim it.")
    table = pd.read_parquet(path, columns=names, dtype_backend="numpy_nullable")
    table = table.reset_index(drop=table.index.name is None)
    return table.set_axis(pd.RangeIndex(1, len(table) + 1)).rename(columns=str)


def _is_scalar(kind: pa.DataType) -> bool:
    return not (pa.types.is_nested(kind) or kind in (pa.binary(), pa.large_binary()))


def _read_csv(path: Path, key_columns: tuple[str, ...]) -> pd.DataFrame:
    text = read_text(path)
    header = _header(text[:HEAD_BYTES], key_columns)
    lines_above = text.count("\n", 0, header.start()) if header else 0
    cells = pd.read_csv(
        io.BytesIO(("\n" * lines_above + text[header.start() if header else 0 :]).encode()),
        sep=(header and (header["before"] or header["after"])) or ",",
        skiprows=lines_above,
        header=None,
        dtype="str",
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    cells.index += lines_above + 1
    return cells.iloc[1:].set_axis(cells.iloc[0].str.strip().tolist(), axis=1)


def _header(text: str, columns: tuple[str, ...]) -> re.Match[str] | None:
    """The first line with one of `columns` as a cell, and the separator beside that cell."""
    names = "|".join(map(re.escape, columns))
    cell = rf'[ \xa0]*+"? *+(?:{names}) *+"?[ \xa0]*+'
    line = rf"^(?:.*(?P<before>[,;\t|]))?{cell}(?:(?P<after>[,;\t|])|\r|$)"
    return re.search(line, text, re.MULTILINE | re.IGNORECASE)
