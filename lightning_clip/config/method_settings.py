"""Finding a method by name and checking its settings."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pkgutil import resolve_name
from typing import Any

from pydantic import TypeAdapter, ValidationError

from lightning_clip.config.methods import CATALOG
from lightning_clip.errors import UserError, suggest

BUILT_IN = "lightning_clip.methods"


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
