"""From a YAML file and overrides to a checked `Config`, and back."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from lightning_clip.config.run import Config
from lightning_clip.config.section import Relative, Section, absolute
from lightning_clip.utils.errors import UserError, some, suggest

PACKAGE = Path(__file__).parents[1]
SHIPPED = (PACKAGE / "configs", PACKAGE.parent / "configs")  # in a wheel, and in a checkout
MAX_CONFIG_BYTES = 16 * 2**20

Options = dict[str, Any]


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as typed, so that classes named no, 007 or 1.10 keep their names.

    Each option's declared type converts its value afterwards.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [str(key.value) for key, _ in node.value]
        if len(set(keys)) < len(keys):
            repeated = next(key for key in keys if keys.count(key) > 1)
            raise yaml.MarkedYAMLError(None, None, f"{repeated!r} is set twice", node.start_mark)
        return super().construct_mapping(node, deep)


def parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{source}{line}: not valid YAML: {error.problem}.") from error
    except yaml.YAMLError as error:
        raise UserError(f"{source}: not UTF-8 text. Save it with that encoding.") from error


def load_config(source: str | Path | None = None, overrides: Options | None = None) -> Config:
    """`source` is a path or the name of a shipped config. `overrides` are nested like the file."""
    path = None if source is None else _find(str(source), Path.cwd())
    options = merge(_read(path) if path else {}, overrides or {})
    try:
        config = Config.model_validate(options)
    except ValidationError as error:
        raise UserError(f"{source}: " * bool(source) + _explain(error)) from error
    for option in ("root", "metadata", "embeddings"):
        _check_exists(f"data.{option}", getattr(config.data, option))
    return config.read_from(path) if path else config


def dump_config(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Options:
    """Mappings merge key by key; all else is replaced. An empty mapping clears."""
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and value and isinstance(base.get(key), Mapping)
        merged[key] = merge(base[key], value) if nested else value
    return merged


def options_of(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every option under its dotted name."""
    for name, field in section.model_fields.items():
        if inner := _section_of(field):
            yield from options_of(inner, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def _section_of(field: FieldInfo) -> type[Section] | None:
    kind: Any = field.annotation
    is_class = get_origin(kind) is None and isinstance(kind, type)
    return kind if is_class and issubclass(kind, Section) else None


def _find(name: str, start: Path, besides: tuple[Path, ...] = ()) -> Path:
    shipped = next(folder for folder in SHIPPED if folder.is_dir())
    for path in (Path(absolute(name, start)), shipped / name, shipped / f"{name}.yaml"):
        if path.is_file() and path.resolve() not in besides:
            return path.resolve()
    if besides and (start / name).resolve() in besides:
        raise UserError(f"{besides[-1]}: extends {name}, which leads back to itself.")
    names = sorted(path.name for path in shipped.glob("*.yaml"))
    raise UserError(f"{name}: no such config file. The shipped ones are {some(names, 30)}.")


def _read(path: Path, children: tuple[Path, ...] = ()) -> Options:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise UserError(f"{path}: a config may have {MAX_CONFIG_BYTES >> 20} MiB at most.")
    options = parse_yaml(path.read_bytes(), str(path)) or {}
    if not isinstance(options, dict):
        raise UserError(f"{path}: a config is a mapping with keys such as data, task and methods.")
    parent = options.pop("extends", None)
    options = _anchor(options, Config, path.parent)
    if parent is None:
        return options
    children = (*children, path)
    return merge(_read(_find(str(parent), path.parent, children), children), options)


def _anchor(options: Options, section: type[Section], folder: Path) -> Options:
    """Start relative paths at `folder`, and drop the mappings that were left empty."""
    anchored = dict(options)
    for name in options.keys() & section.model_fields.keys():
        field, value = section.model_fields[name], options[name]
        if (inner := _section_of(field)) and isinstance(value, dict):
            anchored[name] = _anchor(value, inner, folder)
        elif value is None and (inner or get_origin(field.annotation) is dict):
            del anchored[name]
        elif marker := next(_markers([*field.metadata, field.annotation]), None):
            anchored[name] = _resolve(value, marker, folder)
    return anchored


def _markers(annotations: list[Any]) -> Iterator[Relative]:
    for annotation in annotations:
        if isinstance(annotation, Relative):
            yield annotation
        yield from _markers(list(get_args(annotation)))


def _resolve(value: Any, marker: Relative, folder: Path) -> Any:
    if isinstance(value, list):
        return [_resolve(item, marker, folder) for item in value]
    return marker.resolve(value, folder) if isinstance(value, str) else value


def _explain(error: ValidationError) -> str:
    faults = error.errors()
    first = faults[0]
    location = ".".join(map(str, first["loc"]))
    known = [name for name, _ in options_of(Config)]
    if first["type"] == "extra_forbidden":
        sections = dict.fromkeys(name.partition(".")[0] for name in known)
        return f"there is no option {location!r}. {suggest(location, [*sections, *known])}"
    option = next((name for name in known if f"{location}.".startswith(f"{name}.")), location)
    if first["type"] == "value_error":
        cause = first["msg"].removeprefix("Value error, ")
        return f"{option}: {cause}" + ("" if cause.endswith((".", "?")) else ".")
    if first["type"] == "missing":
        return f"{option}: {first['input']!r:.80} has too few values."
    # A union fails once for each of its forms.
    wanted = dict.fromkeys(f["msg"] for f in faults if f["input"] == first["input"])
    forms = " or ".join(message.removeprefix("Input should be ") for message in wanted)
    return f"{option}: got {first['input']!r:.80}; expected {forms}."


def _check_exists(option: str, location: str | Path | None) -> None:
    is_plain = location is not None and not re.search(r"://|[*?{\[]", str(location))
    if is_plain and not Path(str(location)).exists():
        raise UserError(f"{location}: no such file or folder. Correct {option}.")
