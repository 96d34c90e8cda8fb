"""Options of BLIP captioning."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, StringConstraints, field_validator, model_validator

from lightning_clip.config.section import ModelName, Section

Preambles = Annotated[
    list[Annotated[str, StringConstraints(strip_whitespace=True)]], Field(min_length=1)
]


class BlipConfig(Section):
    model: ModelName = "Salesforce/blip-image-captioning-large"
    """A Hugging Face model id, or the path of a folder."""
    preambles: Literal["auto"] | Preambles = "auto"
    """The openings that BLIP completes. auto picks one that is built from the task's words."""
    resolution: Annotated[int, Field(gt=0, le=1024)] | None = None
    """The side of the image in pixels. By default, the model's own; 224 is three times quicker."""
    max_new_tokens: PositiveInt = 20
    """The longest completion."""
    beams: Annotated[int, Field(gt=0, le=16)] = 1
    """Beams in the search; 1 is greedy."""
    precision: Literal["auto", "32-true"] = "auto"
    """auto is float32 unless trainer.precision is set; 32-true is float32 even then."""
    max_words: PositiveInt | None = 2
    """Keep this many words of a completion, without the scene. null keeps it whole."""
    auto_sample: Annotated[int, Field(ge=8)] = 64
    """Labelled images on which auto compares its candidates."""

    @model_validator(mode="before")
    @classmethod
    def _accept_singular(cls, options: Any) -> Any:
        """`preamble` wins, so that it overrides the `preambles` of a config that it extends."""
        if isinstance(options, dict) and "preamble" in options:
            options = dict(options)
            options["preambles"] = options.pop("preamble")
        return options

    @field_validator("preambles", mode="before")
    @classmethod
    def _accept_one(cls, value: Any) -> Any:
        if value == ["auto"]:
            return "auto"
        return [value] if isinstance(value, str) and value != "auto" else value
