"""Metadata tables, read as text so that "NA", "007" and "1e3" stay what they are.

A CSV's separator is read off its header, since sniffers split a TSV at the commas in its cells.
"""

import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from bs4 import UnicodeDammit

from lightning_clip.data.locations import is_image, is_unsupported_image, suffix_of
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError, some, suggest
from lightning_clip.utils.versions import PREFIX

PARQUET = (".parquet", ".pq")
JSON_LINES = (".jsonl", ".ndjson")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", *PARQUET, ".tsv", *JSON_LINES, *WORKBOOKS)
OTHER_TABLES = re.compile(
    r"(\.(arrow|feather|numbers|tab|[ct]sv\.\w+)"
    r"|\b(train|val|valid|test|data|dataset|index|manifest)\.(json|txt)"
    r"|(annot|label|metadata|truth)[^/]*\.(json|txt|xml|mat|pkl))$",
    re.IGNORECASE,
)
FRAME = "DataFrame.parquet"  # the name under which the cache holds one
MAX_TABLE_BYTES = 512 * 2**20
MAX_PARQUET_CELLS = 200_000_000
HEAD_BYTES = 2**16
HEAD_ROWS = 100
ENCODINGS = ["utf-8", "windows-1252"]  # unless a byte-order mark decides; detectors misread Größe
READ_ERRORS = (OSError, pa.ArrowException, pd.errors.ParserError, pd.errors.EmptyDataError)


def is_table(name: str) -> bool:
    """Whether a file may hold labels, be it in a form that cannot be read."""
    is_readme = name.rpartition("/")[2].upper().startswith("README")  # Roboflow: README.dataset.txt
    return suffix_of(name) in TABLE_SUFFIXES or bool(OTHER_TABLES.search(name) and not is_readme)


def is_frame(path: Path) -> bool:
    return path.match(f"tables/{PREFIX}*/*/{FRAME}")


def table_name(path: Path) -> Path | str:
    """For messages."""
    return FRAME.removesuffix(".parquet") if is_frame(path) else path


def read_table(path: Path, *key_columns: str) -> pd.DataFrame:
    """A CSV, Parquet, JSON Lines or Excel file, indexed by the row numbers that a user sees.

    The header is the first line that has one of `key_columns`, so a title may stand above it.
    """
    _check_size(path)
    try:
        if path.suffix.lower() in PARQUET:
            table = _read_parquet(path)
        elif path.suffix.lower() in JSON_LINES:
            table = _read_json_lines(path)
        elif path.suffix.lower() in WORKBOOKS:
            table = _read_workbook(path, key_columns)
        else:
            table = _read_csv(path, key_columns)
    except READ_ERRORS as error:
        cause = " ".join(str(error).split()).rstrip(".")
        if unclosed := re.search(r"inside string starting at row (\d+)", cause):
            cause = f"a quote that opens in line {int(unclosed[1]) + 1} is never closed"
        fix = "Copy or save it again."
        if path.suffix.lower() not in (*PARQUET, *JSON_LINES, *WORKBOOKS):
            fix = "Put the column names first, and quotes around cells that hold the separator."
        raise UserError(f"{path} cannot be read: {cause}. {fix}") from error
    table = as_text(table.loc[:, table.columns != ""], path)
    return table[(table != "").any(axis=1)]


def as_cell(value: Any) -> str:
    """A value from JSON as text."""
    if isinstance(value, str):
        return value.strip()
    is_null = value is None or value != value  # Python writes a missing number as NaN
    return "" if is_null else json.dumps(value, ensure_ascii=False)


def as_numbers(cells: pd.Series) -> np.ndarray:
    """NaN where a cell holds no number. A comma is a decimal one."""
    return pd.to_numeric(cells.astype("str").str.replace(",", "."), errors="coerce").to_numpy(float)


def find_column(columns: Iterable[str], name: str) -> str | None:
    """The column of that name; failing that, the one that differs in case alone."""
    alike = [column for column in columns if column.casefold() == name.casefold()]
    return name if name in alike else next(iter(alike), None)


def first_column(columns: Iterable[str], names: Iterable[str]) -> str | None:
    return next(filter(None, (find_column(columns, name) for name in names)), None)


def need_column(table: pd.DataFrame, name: str, source: Path | str, fix: str) -> str:
    found = find_column(table.columns, name)
    if found is None:
        known = [column for column in table.columns if not column.startswith("_")]
        raise UserError(f"{source} has no column {name!r}. {suggest(name, known)} {fix}")
    return found


def key_column(table: pd.DataFrame, names: tuple[str, ...], source: Path | str) -> str:
    """The first of `names` that the table has."""
    found = first_column(table.columns, names) or names[0]
    return need_column(table, found, source, "Set data.file_column.")


def mentions_column(path: Path, *names: str) -> bool:
    """Whether a table has one of these columns, told from its first rows."""
    try:
        if path.suffix.lower() in PARQUET:
            plain = [field.name for field in pq.read_schema(path) if _is_scalar(field.type)]
            return first_column(plain, names) is not None
        if path.suffix.lower() in WORKBOOKS:
            return bool(_header_rows(_sheets(path, rows=HEAD_ROWS), names))
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES).replace(b"\0", b"").decode("utf-8-sig", "ignore")
    except READ_ERRORS:
        return False
    if path.suffix.lower() in JSON_LINES:
        return any(find_column(re.findall(r'"([^"]*)"\s*:', head), name) for name in names)
    return _header(head, names) is not None


def may_hold_bytes(path: Path) -> bool:
    """Whether a Parquet file has a column of bytes, at any depth, as one with images in it does."""
    try:
        schema = pq.read_metadata(path).schema
    except READ_ERRORS:
        return True  # the reader of datasets names the damage
    leaves = map(schema.column, range(len(schema)))
    return any(
        leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE" for leaf in leaves
    )


def read_text(path: Path) -> str:
    """The text of a file, with "\\n" as its line ends."""
    _check_size(path)
    if not (content := path.read_bytes()):
        return ""
    decoded = UnicodeDammit(content, user_encodings=ENCODINGS)
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or ""
    is_known = encoding.startswith(("utf", *ENCODINGS))
    if "\0" in text or decoded.contains_replacement_characters or not is_known:
        raise UserError(f"{path} is not text in UTF-8, UTF-16 or cp1252. Save it as UTF-8.")
    if encoding == "windows-1252":
        log.info(f"{path} is not UTF-8, so it is read as Western European text (cp1252).")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _check_size(path: Path) -> None:
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise UserError(f"{path} is over the limit of 512 MiB. Drop the columns you do not need.")


def as_text(table: pd.DataFrame, source: Path | str) -> pd.DataFrame:
    """Every cell as stripped text, and blank where it is null."""
    if repeated := list(table.columns[table.columns.duplicated()]):
        raise UserError(f"{source} has two columns named {some(repeated)}. Rename one of them.")
    cells = {name: table[name].astype("str").fillna("").str.strip() for name in table}
    return pd.DataFrame(cells, index=table.index)


def _read_parquet(path: Path) -> pd.DataFrame:
    with pq.ParquetFile(path) as file:
        names = [field.name for field in file.schema_arrow if is_label_like(field.type)]
        if file.metadata.num_rows * len(names) > MAX_PARQUET_CELLS:
            raise UserError(f"{path} is over the limit of {MAX_PARQUET_CELLS:,} cells. Trim it.")
        table = frame_of(file.read(names, use_pandas_metadata=True))
    table = table.reset_index(drop=table.index.name is None)
    return table.set_axis(pd.RangeIndex(1, len(table) + 1)).rename(columns=str)


def is_label_like(kind: pa.DataType) -> bool:
    """Embedded images, vectors and the like are no labels, and have no form as text."""
    return _is_scalar(kind) or _is_list_of_names(kind)


def frame_of(columns: pa.Table) -> pd.DataFrame:
    """Whole numbers stay whole beside blanks, and a list becomes its JSON."""
    table = columns.to_pandas(integer_object_nulls=True)
    for name in (field.name for field in columns.schema if _is_list_of_names(field.type)):
        table[name] = table[name].map(lambda cell: as_cell(cell.tolist()), na_action="ignore")
    return table


def _is_scalar(kind: pa.DataType) -> bool:
    return not (pa.types.is_nested(kind) or kind in (pa.binary(), pa.large_binary()))


def _is_list_of_names(kind: pa.DataType) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    return is_list and kind.value_type in (pa.string(), pa.large_string(), pa.int64())


def _read_json_lines(path: Path) -> pd.DataFrame:
    rows = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            rows[number] = {k: as_cell(v) for k, v in json.loads(line.strip() or "{}").items()}
        except (ValueError, AttributeError, RecursionError) as error:
            raise UserError(
                f"{path}: line {number} is not one JSON object. Write one on each line, as in "
                '{"file": "a.jpg", "label": "cat"}.'
            ) from error
    if not any(rows.values()):
        raise pd.errors.EmptyDataError("it is empty")
    return pd.DataFrame(list(rows.values()), index=list(rows), dtype="str")


def _read_workbook(path: Path, key_columns: tuple[str, ...]) -> pd.DataFrame:
    sheets = _sheets(path)
    headers = _header_rows(sheets, key_columns)
    if len(headers) > 1:
        raise UserError(
            f"{path}: the sheets {some(headers)} all list images. Put the rows on one sheet."
        )
    name, header = next(iter(headers.items()), (next(iter(sheets)), 0))
    cells = sheets[name]
    _refuse_rows_above(cells.iloc[:header].to_numpy().ravel(), header + 1, path)
    return _named_by_first_row(cells.iloc[header:].set_axis(cells.index[header:] + 1), path)


def _sheets(path: Path, rows: int | None = None) -> dict[str, pd.DataFrame]:
    from python_calamine import CalamineError  # loaded by pandas, and only for workbooks

    try:
        return pd.read_excel(
            path, None, header=None, nrows=rows, dtype="str", na_filter=False, engine="calamine"
        )
    except CalamineError as error:
        raise pd.errors.ParserError(str(error)) from error


def _header_rows(sheets: dict[str, pd.DataFrame], columns: tuple[str, ...]) -> dict[str, int]:
    """For each sheet that has one of `columns` as a cell, the first such row."""
    headers: dict[str, int] = {}
    for name, cells in sheets.items():
        for number, row in enumerate(cells.head(HEAD_ROWS).fillna("").to_numpy()):
            if any(find_column(map(str.strip, row), column) for column in columns):
                headers.setdefault(name, number)
    return headers


def _read_csv(path: Path, key_columns: tuple[str, ...]) -> pd.DataFrame:
    text = read_text(path)
    header = _header(text[:HEAD_BYTES], key_columns)
    start = header.start() if header else 0
    if header:
        separator = header["before"] or header["after"] or ","
    else:
        separator = max(",;\t|", key=text[:HEAD_BYTES].partition("\n")[0].count)
    lines_above = text.count("\n", 0, start)
    _refuse_rows_above(re.split(f"[\n{separator}]", text[:start]), lines_above + 1, path)
    cells = pd.read_csv(
        io.BytesIO(("\n" * lines_above + text[start:]).encode()),
        sep=separator,
        skiprows=lines_above,
        header=None,
        dtype="str",
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    cells.index += lines_above + 1
    _refuse_swallowed_rows(cells, separator, path)
    return _named_by_first_row(cells, path)


def _named_by_first_row(cells: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Files that were joined end to end repeat their header, and its byte-order mark."""
    if cells.empty:
        raise pd.errors.EmptyDataError("it is empty")
    names, rows = cells.iloc[0].fillna("").str.strip().tolist(), cells.iloc[1:]
    headers = rows
    for name, column in zip(names, rows, strict=True):
        headers = headers[headers[column].str.strip(' "\ufeff').str.lower() == name.lower()]
    if len(headers):
        log.warning(f"{path}: row {headers.index[0]} repeats the header, and is passed over.")
    return rows.drop(headers.index).set_axis(names, axis=1)


def _names_a_picture(cells: Iterable[str]) -> bool:
    names = (str(cell).strip(' "') for cell in cells)
    return any(is_image(name) or is_unsupported_image(name) for name in names)


def _refuse_rows_above(cells: Iterable[str], header: int, path: Path) -> None:
    if _names_a_picture(cells):
        raise UserError(f"{path} has rows above its header in line {header}. Move the header up.")


def _refuse_swallowed_rows(cells: pd.DataFrame, separator: str, path: Path) -> None:
    """A cell may span lines, but the lines between two stray quotes are rows of their own."""
    spans_lines = cells.apply(lambda column: column.str.contains("\n", regex=False)).any(axis=1)
    extra_lines = 0
    for number, *row in cells[spans_lines].fillna("").itertuples():
        lines = [line.split(separator) for line in separator.join(row).split("\n")]
        rows = sum(map(_names_a_picture, lines)) or sum(len(line) >= len(row) for line in lines)
        if rows > 1:
            first = number + extra_lines
            raise UserError(
                f"{path}: a quote in line {first} opens a cell that runs to line "
                f'{first + len(lines) - 1}. Delete the stray quotes, or write each as """".'
            )
        extra_lines += len(lines) - 1


def _header(text: str, columns: tuple[str, ...]) -> re.Match[str] | None:
    """The first line with one of `columns` as a cell, and the separator beside that cell."""
    names = "|".join(map(re.escape, columns))
    cell = rf'[ \xa0]*+"? *+(?:{names}) *+"?[ \xa0]*+'
    line = rf"^(?:.*(?P<before>[,;\t|]))?{cell}(?:(?P<after>[,;\t|])|\r|$)"
    return re.search(line, text, re.MULTILINE | re.IGNORECASE)
