"""How a saved classifier turns scores into decisions: class shares, and an operating point."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from lightning_clip.config.section import Section
from lightning_clip.utils.errors import UserError, some, suggest


def _check_fraction(value: float) -> float:
    if not 0 < value < 1:
        raise ValueError(f"got {value:g}; give a fraction above 0 and below 1, as 0.9 for 90%")
    return value


def _check_share(value: float) -> float:
    if not 0 < value < float("inf"):
        raise ValueError(f"got {value:g}; give each class a number above 0, however small")
    return value


Fraction = Annotated[float, AfterValidator(_check_fraction)]
Share = Annotated[float, AfterValidator(_check_share)]


class DecisionsConfig(Section):
    class_shares: dict[str, Share] = Field(default_factory=dict)
    """How common each class is among new images, as in '{cat: 9, dog: 1}'."""
    recall: dict[str, Fraction] = Field(default_factory=dict)
    """One class, and the share of it to catch in every group, as in --decisions.recall.dog 0.9."""
    max_error: Fraction | None = None
    """Abstain on unsure images, so that in every group at most this share of answers is wrong."""
    confidence: Fraction = 0.95
    """The probability with which recall or max_error is to hold, in all groups at once."""
    over: Literal["groups", "classes"] = "groups"
    """Where it is to hold. classes needs fewer images, and promises nothing for a rare group."""
    set_aside: Fraction = 0.5
    """The share of each group of train and val that chooses the threshold, and is not fitted on."""
    methods: list[str] = Field(default_factory=list)
    """The methods that all this is for. By default, those that read class labels, or else all."""

    @field_validator("class_shares", "recall", mode="before")
    @classmethod
    def _check_named(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            raise ValueError(f"got {values!r}; name the class, as in {{dog: 0.9}}")
        return {name: value for name, value in values.items() if value is not None}

    @model_validator(mode="after")
    def _check_one_point(self) -> Self:
        if len(self.recall) > 1:
            raise ValueError(f"recall is for one class, and got {some(self.recall)}. Keep one")
        if self.recall and self.max_error:
            raise ValueError("a classifier has one operating point. Keep recall or max_error")
        return self

    @property
    def has_point(self) -> bool:
        return bool(self.recall or self.max_error)

    def check_classes(self, classes: list[str]) -> None:
        known = set(classes)
        for option in ("class_shares", "recall"):
            if unknown := [name for name in getattr(self, option) if name not in known]:
                raise UserError(
                    f"decisions.{option}: there is no class {unknown[0]!r}. "
                    + suggest(unknown[0], classes)
                )
        if self.class_shares and (missing := [c for c in classes if c not in self.class_shares]):
            raise UserError(f"decisions.class_shares lacks {some(missing)}. Name every class.")
