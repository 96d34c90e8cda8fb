"""Each method's name and settings, apart from its maths so that checking them needs no torch."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, PositiveInt

from lightning_clip.config.blip import BlipClipSettings
from lightning_clip.config.section import Split

Splits = Annotated[tuple[Split, ...], Field(min_length=1)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
ClassTemplates = tuple[Annotated[str, Field(pattern=r"\{class\}")], ...]
Pairs = tuple[tuple[str, str], ...]


@dataclass
class NoSettings:
    pass


@dataclass
class DatSettings:
    n: Annotated[int, Field(ge=2)] = 56
    """References per group."""
    herdings: PositiveInt | Literal["auto"] = "auto"
    """Choices of references to average over. 1 is the paper's method, with nothing added."""
    shortlist: PositiveInt = 8
    """Groups in which each image's density is measured. In any others it is estimated."""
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
class DatStarSettings(DatSettings):
    wordings: tuple[str, ...] = ()
    """Those of task.attribute_wordings to infer the attribute by. By default, all."""


@dataclass
class TrainPoolSettings:
    pool: Splits = ("train",)


@dataclass
class OrthCaliSettings:
    class_prompts: ClassTemplates = ()
    """By default, the task's."""
    spurious: tuple[str, ...] = ()
    """Prompts whose span is removed. By default, the attribute prompts."""
    candidates: ClassTemplates = ()
    """Prompts that should score alike within a class. By default, the group prompts."""
    lambda_: NonNegative = 1000.0
    """Strength of the calibration."""


@dataclass
class RoboShotSettings:
    harmful: Pairs = ()
    """Pairs of prompts whose difference is removed. By default, the attribute prompts."""
    helpful: Pairs = ()
    """Pairs of prompts whose difference is doubled."""


@dataclass
class LinearProbeSettings(TrainPoolSettings):
    c: Positive = 1.0
    """Inverse strength of the L2 penalty."""


@dataclass
class DfrSettings:
    cs: Annotated[tuple[Positive, ...], Field(min_length=1)] = (1, 0.7, 0.3, 0.1, 0.07, 0.03, 0.01)
    """Inverse strengths of the L1 penalty to choose from."""
    draws: PositiveInt = 20
    """Balanced samples whose fits are averaged."""
    pool: Splits = ("train", "val")


@dataclass
class LabelFreeSettings:
    pool: tuple[Split, ...] = ("train", "val")
    """Images to adapt to, without their labels. With none, only the prompts are used."""


@dataclass
class BalancedSettings:
    pool: Splits = ("train", "val")


class BuiltIn(NamedTuple):
    path: str  # module:Class, under lightning_clip.methods
    settings: type  # the dataclass that the method inherits


CATALOG = {
    "zero_shot": BuiltIn("zero_shot:ZeroShot", NoSettings),
    "group_prompts": BuiltIn("group_prompts:GroupPrompts", NoSettings),
    "fine_grained": BuiltIn("fine_grained:FineGrained", NoSettings),
    "dat": BuiltIn("dat:Dat", DatSettings),
    "dat_star": BuiltIn("dat_star:DatStar", DatStarSettings),
    "tie": BuiltIn("tie:Tie", TrainPoolSettings),
    "tie_star": BuiltIn("tie_star:TieStar", TrainPoolSettings),
    "orth_cali": BuiltIn("orth_cali:OrthCali", OrthCaliSettings),
    "roboshot": BuiltIn("roboshot:RoboShot", RoboShotSettings),
    "linear_probe": BuiltIn("linear_probe:LinearProbe", LinearProbeSettings),
    "dfr": BuiltIn("dfr:Dfr", DfrSettings),
    "label_free": BuiltIn("label_free:LabelFree", LabelFreeSettings),
    "balanced": BuiltIn("balanced:Balanced", BalancedSettings),
    "balanced_star": BuiltIn("balanced_star:BalancedStar", BalancedSettings),
    "auto": BuiltIn("auto:Auto", BalancedSettings),
    "blip_clip_image": BuiltIn("blip_clip:BlipClipImage", BlipClipSettings),
    "blip_clip_caption": BuiltIn("blip_clip:BlipClipCaption", BlipClipSettings),
}
