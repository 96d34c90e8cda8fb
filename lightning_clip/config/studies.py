"""Options of diagnose, sweep and coverage."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from lightning_clip.config.section import LocalPath, ModelName, Section

Word = Annotated[str, Field(pattern=r"[^\W_]")]


class DiagnoseConfig(Section):
    method: str | None = None
    """The method or prediction column to explain. By default a column, or else one of methods."""
    words: list[Word] = Field(default_factory=list)
    """Your words for cues. diagnose ranks them alone; found groups are also named by others."""
    words_file: LocalPath | None = None
    """A text file of candidate words, one a line."""
    word_prompts: list[str] = Field(default=["a photo of {word}.", "{word}"], min_length=1)
    """Templates with {word}, for your own words."""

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
