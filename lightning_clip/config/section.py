"""What the config's sections share: their base class, and the types of options that name files."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
MODEL_SCHEME = re.compile("^(local-dir|transformers):")  # those that a folder may follow


class Section(BaseModel):
    """A group of options. Each field's docstring is its `--help` text."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _unset_nulls(cls, options: Any) -> Any:
        """Null gives the default, unless the option has its own meaning for it."""
        if not isinstance(options, dict):
            return options
        fields = cls.model_fields.items()
        unset = {name for name, field in fields if type(None) not in get_args(field.annotation)}
        return {k: v for k, v in options.items() if not (v is None and k in unset)}


@dataclass(frozen=True)
class Relative:
    """Marks an option whose relative paths, in a config file, start at that file's folder."""

    resolve: Callable[[str, Path], str]


def absolute(location: str, start: Path | None = None) -> str:
    """A URL as it is; a path or pattern from `start`, by default the working folder."""
    if "://" in location:
        return location
    # Path.expanduser would raise for a file whose name merely starts with ~.
    path = (start or Path.cwd()) / os.path.expanduser(location)  # noqa: PTH111
    # A link to a file keeps its own name and suffix, as in DVC's and Hugging Face's folders.
    return str(path.parent.resolve() / path.name if path.is_file() else path.resolve())


def name_or_path(name: str, start: Path | None = None) -> str:
    """A model's name as it is, unless it spells out the path of something that exists."""
    path = MODEL_SCHEME.sub("", name)
    scheme = name.removesuffix(path)
    is_spelled_out = bool(scheme or set(path) & set("./\\"))
    found = absolute(path, start)
    return scheme + found if is_spelled_out and Path(found).exists() else name


Text = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v)]
Location = Annotated[Text, Relative(absolute), AfterValidator(absolute)]  # a path, pattern or URL
ModelName = Annotated[Text, Relative(name_or_path), AfterValidator(name_or_path)]
LocalPath = Annotated[Path, Relative(absolute), AfterValidator(lambda p: Path(absolute(str(p))))]
