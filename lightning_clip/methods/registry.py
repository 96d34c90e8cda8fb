"""Every method by name. This module imports no torch; a method's own does, on first use."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from lightning_clip.utils.errors import UserError, suggest

if TYPE_CHECKING:
    from lightning_clip.config.run import Config

PACKAGE = "lightning_clip.methods"
ALL = "all"  # in `methods`, it stands for the whole catalog


class BuiltIn(NamedTuple):
    path: str  # module:Class, in PACKAGE
    title: str  # for papers' tables


CATALOG = {
    "zero_shot": BuiltIn("zero_shot:ZeroShot", "Zero-shot"),
    "group_prompts": BuiltIn("zero_shot:GroupPrompts", "Group prompts"),
    "fine_grained": BuiltIn("zero_shot:FineGrained", "Fine-grained"),
    "dat": BuiltIn("dat:Dat", "DAT"),
    "dat_star": BuiltIn("dat:DatStar", "DAT*"),
    "tie": BuiltIn("tie:Tie", "TIE"),
    "tie_star": BuiltIn("tie:TieStar", "TIE*"),
    "orth_cali": BuiltIn("orth_cali:OrthCali", "Orth-Cali"),
    "roboshot": BuiltIn("roboshot:RoboShot", "RoboShot"),
    "linear_probe": BuiltIn("probes:LinearProbe", "Linear probe"),
    "class_weighted": BuiltIn("reweighting:ClassWeightedProbe", "Class-weighted probe"),
    "group_weighted": BuiltIn("reweighting:GroupWeightedProbe", "Group-weighted probe"),
    "jtt": BuiltIn("reweighting:Jtt", "JTT"),
    "dfr": BuiltIn("probes:Dfr", "DFR"),
    "label_free": BuiltIn("label_free:LabelFree", "Label-free"),
    "balanced": BuiltIn("balanced:Balanced", "Balanced"),
    "balanced_star": BuiltIn("balanced:BalancedStar", "Balanced*"),
    "auto": BuiltIn("auto:Auto", "Auto"),
    "blip_clip_image": BuiltIn("blip_clip:BlipClipImage", "BLIP-CLIP (image)"),
    "blip_clip_caption": BuiltIn("blip_clip:BlipClipCaption", "BLIP-CLIP (caption)"),
}


def method_class(name: str) -> Any:
    """The class behind a built-in name, or behind package.module.Class."""
    if name in CATALOG:
        return resolve_name(f"{PACKAGE}.{CATALOG[name].path}")
    if name == "dat_ensemble":
        raise UserError(
            "dat_ensemble is now part of dat. Write dat in its place, under methods, settings and "
            "sweep.method, and herdings in place of its setting sets."
        )
    if "." not in name:
        raise UserError(f"There is no method {name!r}. {suggest(name, CATALOG)}")
    try:
        found = resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(f"Cannot import the method {name!r}: {error}. Check PYTHONPATH.") from error
    if not (isinstance(found, type) and is_dataclass(found) and hasattr(found, "uses")):
        raise UserError(f"The method {name!r} must be a @dataclass that subclasses Method.")
    if hasattr(found, "state_dict") and hasattr(found, "named_modules"):
        raise UserError(f"The method {name!r} cannot be an nn.Module. Keep one in an attribute.")
    if missing := sorted(getattr(found, "__abstractmethods__", ())):
        raise UserError(f"The method {name!r} must define {' and '.join(missing)}.")
    return found


def method_name(method: object) -> str:
    """The name under which a config asks for this method."""
    module, class_name = type(method).__module__, type(method).__qualname__
    names = {f"{PACKAGE}.{entry.path}": name for name, entry in CATALOG.items()}
    return names.get(f"{module}:{class_name}", f"{module}.{class_name}")


def is_built_in(method: object) -> bool:
    return type(method).__module__.startswith(f"{PACKAGE}.")


def method_title(name: str) -> str:
    """How a paper's table calls the method. For a plug-in, that is its class's name."""
    return CATALOG[name].title if name in CATALOG else name.rpartition(".")[2]


def make_method(name: str, settings: Mapping[str, Any]) -> Any:
    """An unfitted `Method`, with the given settings in their declared types."""
    kind = method_class(name)
    defaults = {field.name: field.default for field in fields(kind) if field.init}
    for key in settings:
        if key not in defaults:
            hint = suggest(key, defaults) if defaults else "It takes none."
            raise UserError(f"settings.{name} has no setting {key!r}. {hint}")
    # A default of None is saved like any setting, even where the field's type does not allow it.
    given = {key: value for key, value in settings.items() if not (value is defaults[key] is None)}
    try:
        method: Any = TypeAdapter(kind).validate_python(given)
    except ValidationError as error:
        first = error.errors()[0]
        option = ".".join(["settings", name, *map(str, first["loc"][:1])])
        raise UserError(f"{option}: {first['msg']}, got {first['input']!r}.") from error
    if unsaved := given.keys() - method.settings().keys():
        raise UserError(
            f"settings.{name}.{min(unsaved)} must be a value that a config file can hold, such as "
            "a number, a name or a list."
        )
    return method


def checked_settings(name: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """All settings of a method: the given ones, and the defaults."""
    return make_method(name, settings).settings()


def check_methods(config: "Config") -> None:
    """Refuse a mistake in any method's name or settings, whether or not the job runs it."""
    named = [name for name in config.methods if name != ALL]
    for name in dict.fromkeys([*named, *config.settings]):
        make_method(name, config.settings.get(name, {}))
