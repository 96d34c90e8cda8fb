"""Every method by name, and the check of its settings."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from pkgutil import resolve_name
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, PositiveInt, TypeAdapter, ValidationError

from lightning_clip.config.blip import BlipClipSettings
from lightning_clip.config.section import Split
from lightning_clip.utils.errors import UserError, suggest

Splits = Annotated[tuple[Split, ...], Field(min_length=1)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
ClassTemplates = tuple[Annotated[str, Field(pattern=r"\{class\}")], ...]
Pairs = tuple[tuple[str, str], ...]

BUILT_IN = "lightning_clip.methods"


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
    "group_prompts": BuiltIn("zero_shot:GroupPrompts", NoSettings),
    "fine_grained": BuiltIn("zero_shot:FineGrained", NoSettings),
    "dat": BuiltIn("dat:Dat", DatSettings),
    "dat_star": BuiltIn("dat:DatStar", DatStarSettings),
    "tie": BuiltIn("tie:Tie", TrainPoolSettings),
    "tie_star": BuiltIn("tie:TieStar", TrainPoolSettings),
    "orth_cali": BuiltIn("orth_cali:OrthCali", OrthCaliSettings),
    "roboshot": BuiltIn("roboshot:RoboShot", RoboShotSettings),
    "linear_probe": BuiltIn("probes:LinearProbe", LinearProbeSettings),
    "dfr": BuiltIn("probes:Dfr", DfrSettings),
    "label_free": BuiltIn("label_free:LabelFree", LabelFreeSettings),
    "balanced": BuiltIn("balanced:Balanced", BalancedSettings),
    "balanced_star": BuiltIn("balanced:BalancedStar", BalancedSettings),
    "auto": BuiltIn("auto:Auto", BalancedSettings),
    "blip_clip_image": BuiltIn("blip_clip:BlipClipImage", BlipClipSettings),
    "blip_clip_caption": BuiltIn("blip_clip:BlipClipCaption", BlipClipSettings),
}


def method_class(name: str) -> Any:
    """The class behind a built-in name, or behind package.module.Class."""
    if name in CATALOG:
        return resolve_name(f"{BUILT_IN}.{CATALOG[name].path}")
    if name == "dat_ensemble":
        raise UserError(
            "dat_ensemble is now part of dat. Write dat in its place, under methods, settings and "
            "sweep.method, and herdings in place of its setting sets."
        )
    if "." not in name:
        raise UserError(f"There is no method {name!r}. {suggest(name, CATALOG)}")
    try:
        found = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import the method {name!r}: {error}. Check PYTHONPATH.") from error
    if not (isinstance(found, type) and is_dataclass(found) and hasattr(found, "uses")):
        raise UserError(f"The method {name!r} must be a @dataclass that subclasses Method.")
    return found


def method_name(method: object) -> str:
    """The name under which a config asks for this method."""
    module, class_name = type(method).__module__, type(method).__qualname__
    names = {f"{BUILT_IN}.{entry.path}": name for name, entry in CATALOG.items()}
    return names.get(f"{module}:{class_name}", f"{module}.{class_name}")


def checked_settings(name: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """All settings of a method: the given ones in their declared types, and the defaults."""
    schema = CATALOG[name].settings if name in CATALOG else method_class(name)
    known = [field.name for field in fields(schema)]
    for key in settings:
        if key not in known:
            hint = suggest(key, known) if known else "It takes none."
            raise UserError(f"settings.{name} has no setting {key!r}. {hint}")
    try:
        checked: Any = TypeAdapter(schema).validate_python(dict(settings))
    except ValidationError as error:
        first = error.errors()[0]
        option = ".".join(["settings", name, *map(str, first["loc"][:1])])
        raise UserError(f"{option}: {first['msg']}, got {first['input']!r}.") from error
    return {key: getattr(checked, key) for key in known}


def make_method(name: str, settings: Mapping[str, Any]) -> Any:
    """An unfitted `Method`."""
    return method_class(name)(**checked_settings(name, settings))
