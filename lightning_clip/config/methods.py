"""Each method's name and settings, apart from its maths so that checking them needs no torch."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from lightning_clip.config.blip import BlipClipSettings
from lightning_clip.config.section import Split

Splits = Annotated[tuple[Split, ...], Field(min_length=1)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


@dataclass
class NoSettings:
    pass


@dataclass
class DatSettings:
    n: Annotated[int, Field(ge=2)] = 56
    """References per group."""
    k: PositiveInt = 10
    """Neighbours in the density estimate."""
    lambda_: NonNegative = 10.0
    """How strongly sparseness lowers a group's score."""
    estimator: Literal["slof", "lof", "knn"] = "slof"
    metric: Literal["tangent", "chord"] = "tangent"
    aggregation: Literal["full", "max", "average"] = "full"
    """A class scores as its best group, as its average, or as the higher of the two."""
    pool: Splits = ("train",)


@dataclass
class BalancedSettings:
    pool: Splits = ("train", "val")


CATALOG: dict[str, tuple[str, type]] = {
    "zero_shot": ("zero_shot.ZeroShot", NoSettings),
    "group_prompts": ("group_prompts.GroupPrompts", NoSettings),
    "fine_grained": ("fine_grained.FineGrained", NoSettings),
    "dat": ("dat.Dat", DatSettings),
    "dat_star": ("dat_star.DatStar", DatSettings),
    "balanced": ("balanced.Balanced", BalancedSettings),
    "blip_clip_image": ("blip_clip.BlipClipImage", BlipClipSettings),
    "blip_clip_caption": ("blip_clip.BlipClipCaption", BlipClipSettings),
}
"""A method's name, its class under `lightning_clip.methods`, and the settings it inherits."""
