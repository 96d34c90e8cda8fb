"""Numbers and tables as text, and users' names as themselves in a terminal, a page or a paper."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

SHORT_NAME = 20  # a first column up to this width is never folded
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


def percent(value: float | None) -> str:
    return "-" if value is None else f"{100 * value:.1f}"


def points(difference: float) -> str:
    return f"{round(100 * difference, 1) + 0:+.1f}"  # adding 0 turns -0.0 into 0.0


def span(interval: Sequence[float]) -> str:
    return f"{percent(interval[0])}-{percent(interval[1])}"


def signed_span(interval: Sequence[float]) -> str:
    return f"{points(interval[0])}, {points(interval[1])}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", _one_line(text))


def latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", _one_line(text).translate(_LATEX))


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


class Screen:
    """Prints any text as itself: never as markup or control codes, and in any encoding."""

    def __init__(self) -> None:
        self.console = Console()

    def text(self, text: str, style: str = "") -> Text:
        shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
        encoding = self.console.encoding
        return Text(shown.encode(encoding, "backslashreplace").decode(encoding), style=style)

    def say(self, text: str = "", style: str = "", wrap: bool = True) -> None:
        self.console.print(self.text(text, style), soft_wrap=not wrap)

    def table(
        self, header: Sequence[Sequence[str]], rows: Sequence[Sequence[str]], words: int = 1
    ) -> None:
        """Each header is a list of lines. The first `words` columns are text, the rest figures."""
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
        for index, lines in enumerate(header):
            title = Text("\n").join(self.text(line) for line in lines)
            table.add_column(title, justify="left" if index < words else "right", overflow="fold")
        table.columns[0].no_wrap = all(len(row[0]) <= SHORT_NAME for row in [header[0], *rows])
        for row in rows:
            table.add_row(*(self.text(cell, "bold" if len(row) == 1 else "") for cell in row))
        self.console.print()
        self.console.print(table)


def templates(folder: Path | Sequence[Path], **options: Any) -> Environment:
    loader = FileSystemLoader(folder)
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, **options)
