"""Options of diagnose, sweep and coverage."""

from collections.abc import Mapping
from itertools import product
from math import prod
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from lightning_clip.config.section import LocalPath, ModelName, Section
from lightning_clip.methods.registry import checked_settings
from lightning_clip.utils.errors import UserError

MAX_POINTS = 20_000
Word = Annotated[str, Field(pattern=r"[^\W_]")]


class DiagnoseConfig(Section):
    words: list[Word] = Field(default_factory=list)
    """Candidate words that might explain the errors. By default, a built-in general list."""
    words_file: LocalPath | None = None
    """A text file of candidate words, one a line."""
    word_prompts: list[str] = Field(default=["a photo of {word}.", "{word}"], min_length=1)
    """Templates with {word}."""

    @field_validator("word_prompts")
    @classmethod
    def _check_templates(cls, templates: list[str]) -> list[str]:
        for template in templates:
            if "{word}" not in template:
                raise ValueError(f"{template!r} must contain {{word}}")
        return templates


class SweepConfig(Section):
    method: str = "dat"
    """The method to tune."""
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    """The values of each setting, as in --sweep.grid.k '[5, 10]'. Every combination is run."""
    folds: int = Field(default=5, ge=2, le=100)
    """Held-out folds, for settings that fit on the images on which the choice is made."""
    tracked_runs: NonNegativeInt = 8
    """How many of the best combinations get a W&B run each. One more run holds them all."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.grid and "." not in self.method:  # a user's own class would import torch here
            self.points({})
        return self

    def points(self, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
        """The method's checked settings at each combination, the last name varying fastest."""
        if not self.grid:
            raise UserError(
                "sweep.grid is empty. List values for a setting, as in --sweep.grid.k '[5, 10]', "
                "or start from --config ablation_all.yaml."
            )
        if (size := prod(map(len, self.grid.values()))) > MAX_POINTS:
            raise UserError(
                f"sweep.grid has {size:,} combinations; the limit is {MAX_POINTS:,}. "
                "List fewer values."
            )
        fixed = checked_settings(self.method, settings)
        try:
            axes = [self._axis(name, settings) for name in self.grid]
        except UserError as error:
            raise UserError(f"In sweep.grid: {error}") from error
        points = [fixed | dict(zip(self.grid, values, strict=True)) for values in product(*axes)]
        if any("test" in point.get("pool", ()) for point in points):
            raise UserError("A sweep only reports test, so pool cannot hold it. Use train or val.")
        return points

    def _axis(self, name: str, settings: Mapping[str, Any]) -> list[Any]:
        """A setting's distinct values, in their declared type."""
        given = [[v] if name == "pool" and isinstance(v, str) else v for v in self.grid[name]]
        values = (checked_settings(self.method, {**settings, name: v})[name] for v in given)
        return list({repr(value): value for value in values}.values())


class CoverageConfig(Section):
    corpus: LocalPath | None = None
    """Captions to count in: .txt, .txt.gz, .parquet or .tar, as a file, a folder or a pattern."""
    caption_field: str | None = None
    """The captions' column, or a shard's JSON field. By default caption, text, or txt members."""
    card: LocalPath | None = None
    """A MetaCLIP data card: a JSON object from entry to count."""
    language_model: ModelName | None = "openai-community/gpt2"
    """A Hugging Face causal model, as an id or a folder. null leaves this measure out."""
    prefix: Word = "This is a picture of"
    """The text that the language model continues with each term."""
    subclass_terms: Literal["last_word", "full_name"] = "last_word"
    """What stands for a subclass: gull or herring gull."""
    terms: list[Word] = Field(default_factory=list)
    """Further terms to rank, such as other names for a class."""
    rarer_by: float = Field(default=10, gt=1)
    """Point out a class whose name is this many times rarer than its median subclass."""
    batch_size: PositiveInt = 32
    """Terms per pass through the language model."""
