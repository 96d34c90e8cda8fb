"""Metadata tables, read as text so that "NA", "007" and "1e3" stay what they are."""

import io
import re
from collections.abc import Iterable
from pathlib import Path

import charset_normalizer
import pandas as pd
import pyarrow as pa

from lightning_clip.errors import UserError, some, suggest

MAX_TABLE_BYTES = 2**30
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def read_table(path: Path, key_column: str) -> pd.DataFrame:
    """A CSV or Parquet file, indexed by the row numbers that a spreadsheet shows."""
    if not path.is_file():
        raise UserError(f"{path}: no such metadata file. Check data.root and data.metadata.")
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise UserError(f"{path} is over the limit of 1 GiB. Drop the columns you do not need.")
    try:
        is_parquet = path.suffix.lower() in (".parquet", ".pq")
        table = _read_parquet(path) if is_parquet else _read_csv(path, key_column)
    except (OSError, pa.ArrowException, pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise UserError(
            f"{path} cannot be read: {cause}. Save it as Parquet, or as CSV with the column names "
            "first and quotes around cells that hold the separator."
        ) from error
    table = as_text(table.loc[:, table.columns != ""], path)
    return table[(table != "").any(axis=1)]


def as_text(table: pd.DataFrame, source: Path | str) -> pd.DataFrame:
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
    """Whether a CSV file starts with that column's header, without reading all of it."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return (
            _header(file.read(2**13).replace(b"\0", b"").decode("ascii", "ignore"), name)
            is not None
        )


def _read_parquet(path: Path) -> pd.DataFrame:
    table = pd.read_parquet(path, dtype_backend="numpy_nullable")
    table = table.reset_index(drop=table.index.name is None)
    return table.set_axis(pd.RangeIndex(1, len(table) + 1)).rename(columns=str)


def _read_csv(path: Path, key_column: str) -> pd.DataFrame:
    text = _decode(path)
    header = _header(text[: 2**16], key_column)
    lines_above = text.count("\n", 0, header.start()) if header else 0
    cells = pd.read_csv(
        io.StringIO("\n" * lines_above + text[header.start() if header else 0 :]),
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


def _decode(path: Path) -> str:
    match = charset_normalizer.from_path(path, cp_isolation=ENCODINGS, threshold=10).best()
    if match is None or "\0" in str(match):
        raise UserError(f"{path} is not text in UTF-8, UTF-16 or cp1252. Save it as CSV UTF-8.")
    return io.StringIO(str(match), newline=None).read()


def _header(text: str, column: str) -> re.Match[str] | None:
    """The first line with `column` as a cell, and the separator beside that cell."""
    cell = rf'[ \xa0]*"? *{re.escape(column)} *"?[ \xa0]*'
    line = rf"^(?:.*(?P<before>[,;\t|]))?{cell}(?:(?P<after>[,;\t|])|\r|$)"
    return re.search(line, text, re.MULTILINE | re.IGNORECASE)
