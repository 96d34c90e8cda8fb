"""One look for all figures, and saving them with their numbers."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from lightning_clip.utils.files import replacing

WIDTH = 6.5  # inches: the text width of a one-column paper
# These stay apart for colour-blind readers.
RED, BLUE = "#d55e00", "#0072b2"
COLOURS = (RED, BLUE, "#009e73", "#332288", "#cc79a7", "#e6b800")
GREY, INK = "#b8bcc2", "#24292f"
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a name stays text
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.linewidth": 0.6,
    "grid.color": "#e6e8eb",
    "legend.frameon": False,
    "savefig.dpi": 220,
}

Numbers = dict[str, Any]


def short(name: str, limit: int = 30) -> str:
    """On one line, and without its middle if long: a group's name ends in its attribute."""
    name = " ".join(name.split())
    return name if len(name) <= limit else f"{name[: limit // 2]}…{name[1 - limit // 2 :]}"


def new_figure(height: float, width: float = WIDTH) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def save_figure(draw: Callable[[Numbers], Figure], numbers: Numbers, stem: Path) -> Path:
    """Write stem.pdf and stem.png, and return the latter."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # one for each character otherwise
        figure = draw(numbers)
        for kind, metadata in (("pdf", {"CreationDate": None}), ("png", None)):
            with replacing(stem.with_suffix(f".{kind}")) as temporary:
                figure.savefig(temporary, format=kind, metadata=metadata)
            figure.set_layout_engine("none")  # laid out once
    return stem.with_suffix(".png")
