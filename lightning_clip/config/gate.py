"""The limits that a run must keep to, for CI."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, Field, field_validator, model_validator

from lightning_clip.config.section import Section
from lightning_clip.utils.errors import suggest

GapKind = Literal["recall", "false_positive_rate", "prediction_rate", "accuracy"]


def _check_least(limit: float) -> float:
    if not 0 < limit <= 1:
        raise ValueError(f"got {limit:g}; give a fraction above 0 and up to 1, as 0.9 for 90%")
    return limit


def _check_most(limit: float) -> float:
    if not 0 <= limit < 1:
        raise ValueError(f"got {limit:g}; give a fraction from 0 to below 1, as 0.05 for 5 points")
    return limit


Least = Annotated[float, AfterValidator(_check_least)]
Most = Annotated[float, AfterValidator(_check_most)]


class GateConfig(Section):
    methods: list[str] = Field(default_factory=list)
    """The methods and prediction columns that must keep to the limits, or the exit status is 3."""
    min_worst_group: Least | None = None
    """The least accuracy, as a fraction, in every group of class and attribute."""
    min_worst_found_group: Least | None = None
    """The same for the groups that the run finds by itself. It makes the run search."""
    max_gap: dict[GapKind, Most] = Field(default_factory=dict)
    """The most for each kind of gap, as in --gate.max_gap.recall 0.05."""
    allow_empty_groups: bool = False
    """Judge by the other groups when some have no scored image."""

    @field_validator("max_gap", mode="before")
    @classmethod
    def _check_kinds(cls, limits: Any) -> Any:
        if not isinstance(limits, dict):
            raise ValueError(f"got {limits!r}; name the kind of gap, as in {{recall: 0.05}}")
        for kind in limits:
            if kind not in get_args(GapKind):
                raise ValueError(f"no gap {kind!r}. {suggest(str(kind), get_args(GapKind))}")
        return {kind: limit for kind, limit in limits.items() if limit is not None}

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        """Half a gate would pass everything."""
        has_limits = bool(self.min_worst_group or self.min_worst_found_group or self.max_gap)
        if has_limits and not self.methods:
            raise ValueError("the limits apply to nothing. Name a method in gate.methods")
        if self.methods and not has_limits:
            raise ValueError("there is no limit. Set one, such as gate.min_worst_group")
        return self
