"""Numbers, sentences and tables as text, for the terminal and for HTML pages."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

SHORT_NAME = 20  # a first column up to this width is never folded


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


def templates(folder: Path, **options: Any) -> Environment:
    loader = FileSystemLoader(folder)
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, **options)
