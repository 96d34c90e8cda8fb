"""What all sections of the config share."""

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


class Relative:
    """Marks an option whose relative paths, in a config file, start at that file's folder."""


def absolute(location: str, start: Path | None = None) -> str:
    """A URL as it is; a path or pattern from `start`, by default the working folder."""
    if "://" in location:
        return location
    return str(((start or Path.cwd()) / Path(location).expanduser()).resolve())


Location = Annotated[str, Relative, AfterValidator(lambda location: absolute(location))]
"""A path, a pattern or a URL."""

LocalPath = Annotated[Path, Relative, AfterValidator(lambda path: path.expanduser().resolve())]
