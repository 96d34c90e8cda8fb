"""Writing versioned files, and keeping users' text as text in CSV, Markdown and LaTeX."""

import csv
import json
import re
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from lightning_clip.utils.files import replacing

FORMAT_VERSION = 1
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")  # noqa: RUF001
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")  # _ inside a word is text
_LATEX = str.maketrans(
    {character: rf"\{character}" for character in "#$%&_{}"}
    # After a row's \\, LaTeX would take [ or * as its option; the others form ligatures.
    | {character: f"{{{character}}}" for character in "[*`'"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)


def markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", _one_line(text))


def latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", _one_line(text).translate(_LATEX))


def save_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def save_json(path: Path, content: dict[str, Any]) -> None:
    save_text(
        path, json.dumps({"format_version": FORMAT_VERSION} | content, allow_nan=False) + "\n"
    )


def save_csv(path: Path, table: pd.DataFrame) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    defused = table.map(lambda v: f"'{v}" if isinstance(v, str) and _FORMULA.match(v) else v)
    versioned = defused.assign(format_version=FORMAT_VERSION)
    # Quoted, so that a spreadsheet that splits at semicolons starts no cell inside a text.
    save_text(path, versioned.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC))


def save_parquet(path: Path, table: pd.DataFrame) -> None:
    columns = pa.Table.from_pandas(table, preserve_index=False)
    versioned = columns.replace_schema_metadata({"format_version": str(FORMAT_VERSION)})
    with replacing(path) as temporary:
        pq.write_table(versioned, temporary)


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())
