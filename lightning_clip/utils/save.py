"""Saving text, JSON, CSV and Parquet. Each table and JSON file gets its format's version."""

import csv
import json
import re
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from lightning_clip.utils.files import replacing
from lightning_clip.utils.versions import REPORTS_VERSION

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")  # noqa: RUF001


def save_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def save_json(path: Path, content: dict[str, Any]) -> None:
    save_text(
        path, json.dumps({"format_version": REPORTS_VERSION} | content, allow_nan=False) + "\n"
    )


def save_csv(path: Path, table: pd.DataFrame) -> None:
    save_text(path, csv_text(table))


def csv_text(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    defused = table.map(lambda v: f"'{v}" if isinstance(v, str) and _FORMULA.match(v) else v)
    versioned = defused.assign(format_version=REPORTS_VERSION)
    # Quoted, so that a spreadsheet that splits at semicolons starts no cell inside a text.
    return versioned.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC)


def save_parquet(path: Path, table: pd.DataFrame, version: int = REPORTS_VERSION) -> None:
    """Without the index. `pd.read_parquet` gives back the table's `attrs`."""
    metadata = {"format_version": str(version), "PANDAS_ATTRS": json.dumps(table.attrs)}
    write_parquet(path, [pa.Table.from_pandas(table, preserve_index=False)], metadata)


def write_parquet(path: Path, batches: Iterable[pa.Table], metadata: Mapping[str, str]) -> None:
    """One batch is in memory at a time. There must be at least one."""
    batches = iter(batches)
    first = next(batches)
    schema = first.schema.with_metadata({**(first.schema.metadata or {}), **metadata})
    # Scores and embeddings neither repeat nor compress, and trying costs most of the time.
    texts = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
    with (
        replacing(path) as temporary,
        pq.ParquetWriter(
            temporary,
            schema,
            use_dictionary=texts,
            write_statistics=texts,
            compression={name: "zstd" if name in texts else "none" for name in schema.names},
            write_page_checksum=True,
        ) as writer,
    ):
        for batch in chain([first], batches):
            writer.write_table(batch)
