"""The HTML templates, set up so that users' text stays text."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def templates(**options: Any) -> Environment:
    loader = PackageLoader("lightning_clip.report")
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, **options)
