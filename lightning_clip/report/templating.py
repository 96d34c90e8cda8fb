"""The templates of report.html, and the style that other pages may share."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Template
from markupsafe import Markup

from lightning_clip.report import wording
from lightning_clip.report.formatting import counted, percent, points, templates

FOLDER = Path(__file__).parent / "templates"
MAX_TEXT = 300  # characters


@cache  # compiling takes longer than rendering, and W&B gets a page of its own
def template(name: str, *folders: Path) -> Template:
    """From here or from further `folders`, whose templates may include ours."""
    environment = templates(
        [*folders, FOLDER], trim_blocks=True, lstrip_blocks=True, finalize=_shortened
    )
    environment.globals["wording"] = wording
    environment.filters |= {
        "percent": percent,
        "points": points,
        "counted": counted,
        "thousands": "{:,}".format,
    }
    return environment.get_template(name)


def stylesheet() -> Markup:
    return Markup((FOLDER / "report/style.css").read_text("utf-8"))


def _shortened(value: Any) -> Any:
    """No name or caption, however long, can swell the page. Markup is not exactly `str`."""
    return value[:MAX_TEXT] + "…" if type(value) is str and len(value) > MAX_TEXT else value
