"""What all sections of the config share."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")


class Section(BaseModel):
    """A group of options. Each field's docstring is its `--help` text."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
    )


@dataclass(frozen=True)
class Relative:
    """Marks an option whose relative paths, in a config file, start at that file's folder."""

    resolve: Callable[[str, Path], str]


def absolute(location: str, start: Path | None = None) -> str:
    """A URL as it is; a path or pattern from `start`, by default the working folder."""
    if "://" in location:
        return location
    return str(((start or Path.cwd()) / Path(location).expanduser()).resolve())


Location = Annotated[str, Relative(absolute), AfterValidator(lambda location: absolute(location))]
"""A path, a pattern or a URL."""


def name_or_path(name: str, start: Path | None = None) -> str:
    """A model's name as it is, unless it spells out the path of something that exists."""
    scheme, path = re.findall(r"^(local-dir:|transformers:|)(.*)", name)[0]
    is_spelled_out = bool(scheme or set(path) & set("./\\"))
    found = absolute(path, start)
    return scheme + found if is_spelled_out and Path(found).exists() else name


ModelName = Annotated[str, Relative(name_or_path), AfterValidator(lambda name: name_or_path(name))]

LocalPath = Annotated[
    Path, Relative(absolute), AfterValidator(lambda path: path.expanduser().resolve())
]
