"""The commands and their flags, which are generated from the config's fields.

On argparse, since jsonargparse, pydantic-settings and tyro all reject `--settings.dat.k 5`.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, NoReturn, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from lightning_clip import __version__
from lightning_clip.config.load import Options, load_config, merge, options_of, parse_yaml
from lightning_clip.config.run import NO_IMAGES, Config
from lightning_clip.config.task import PLACEHOLDER
from lightning_clip.utils.errors import UserError, suggest

ENCODING = ("data", "task", "model", "cache_dir", "seed", "trainer")
LOADING = ("data.skip_unreadable", "data.batch_size", "data.num_workers")
FITTING = (*ENCODING, "methods", "settings", "blip", "output_dir", "wandb")


@dataclass(frozen=True)
class Command:
    runs: str  # module:function, imported only when the command runs
    summary: str
    options: tuple[str, ...] = ()  # the config's sections and options that it takes as flags
    arguments: dict[str, dict[str, Any]] = field(default_factory=dict)  # for `add_argument`
    needs_data: bool = False
    many_configs: bool = False  # --config takes several, and the function gets `configs`
    runs_clip: bool = True  # so torch and Lightning are imported at its start


def _path(text: str, **more: Any) -> dict[str, Any]:
    return {"help": text, "type": Path, "metavar": "PATH", **more}


COMMANDS = {
    "predict": Command(
        "cli.commands:run_predict",
        "score methods by group, and save the results",
        (*FITTING, "report", "decisions", "gate", "diagnose.words", "diagnose.words_file"),
        needs_data=True,
    ),
    "classify": Command(
        "serving.classify:run",
        "apply a saved classifier to new images",
        (
            "model",
            "blip.model",
            "cache_dir",
            "trainer",
            "data.file_column",
            *LOADING,
            "decisions.class_shares",
        ),
        {
            "--classifier": _path("a folder under a run's classifiers/", required=True),
            "--images": {
                "help": "files, folders, tables, shards or a .npy",
                "nargs": "+",
                "required": True,
            },
            "--output": _path("the .parquet file to write", required=True),
        },
    ),
    "export": Command(
        "serving.export.command:run",
        "write a saved classifier as one ONNX model",
        ("model", "cache_dir", "data.file_column", *LOADING, "decisions.class_shares"),
        {
            "--classifier": _path("a folder under a run's classifiers/", required=True),
            "--output": _path("the .onnx file to write", required=True),
            "--images": {"help": "files, folders or shards to check it on too", "nargs": "+"},
        },
    ),
    "diagnose": Command(
        "studies.diagnose.command:run",
        "show where and why a method fails, and write a config to fix it",
        (*FITTING, "diagnose", "report.images", "report.find_groups"),
        needs_data=True,
    ),
    "sweep": Command(
        "studies.sweep.command:run",
        "try a grid of settings, choosing on val",
        (*FITTING, "sweep"),
        needs_data=True,
    ),
    "compare": Command(
        "studies.compare:run",
        "run predict for several configs and seeds, and collect the table",
        (*(name for name in FITTING if name not in ("seed", "output_dir")), "report", "gate"),
        {
            "--seeds": {"help": "by default, each config's own", "type": int, "nargs": "+"},
            "--output": _path(
                "where the runs and tables go; by default, runs/compare",
                default=Path("runs/compare"),
            ),
            "--rerun": {"help": "repeat the runs that are finished", "action": "store_true"},
        },
        needs_data=True,
        many_configs=True,
    ),
    "collect": Command(
        "studies.collect.command:run",
        "gather runs into one table: CSV, Markdown and LaTeX",
        arguments={
            "runs": _path("output folders of predict, or folders that hold them", nargs="+"),
            "--output": _path(
                "where the tables go; by default, runs/table", default=Path("runs/table")
            ),
        },
        runs_clip=False,
    ),
    "coverage": Command(
        "studies.coverage.command:run",
        "rank class terms by how well pretraining covers them",
        ("data", "task", "coverage", "output_dir", "cache_dir", "trainer"),
        runs_clip=False,
    ),
    "pack": Command(
        "cli.commands:run_pack",
        "copy a dataset into WebDataset shards",
        ("data", "task", "cache_dir", "seed"),
        {"--output": _path("a new folder for the shards", required=True)},
        needs_data=True,
        runs_clip=False,
    ),
    "download": Command(
        "cli.commands:run_download",
        "fetch weights and data for an offline machine",
        (*FITTING, "coverage"),
    ),
    "cache": Command(
        "cli.cache:run",
        "show the cache's size, or clear it",
        ("cache_dir",),
        {"--clear": {"help": "remove these parts, or all", "nargs": "*", "metavar": "PART"}},
        runs_clip=False,
    ),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parse(argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command's name, and the arguments of its `run`."""
    known, rest = _parser().parse_known_args(argv or ["--help"])
    given = vars(known)
    name = given.pop("command")
    command = COMMANDS[name]
    fields = dict(_options(command))
    overrides: Options = {}
    flags = [(option, given.pop(option)) for option in fields if option in given]
    for option, text in [*flags, *_keyed_flags(rest, command)]:
        value = _value(option, text, fields.get(option))
        for key in reversed(_keys(option)):
            value = {key: value}
        overrides = merge(overrides, value)
    if command.many_configs:
        given["configs"] = [_config(source, overrides, command) for source in given.pop("config")]
    elif command.options:
        given["config"] = _config(given["config"], overrides, command)
    return name, given


def _config(source: str | None, overrides: Options, command: Command) -> Config:
    """Reading the data would find these mistakes too, but only after torch is imported."""
    config = load_config(source, overrides)
    if command.needs_data and config.data.source is None:
        raise UserError(NO_IMAGES)
    if config.data.dataset is not None:
        from lightning_clip.data.sources.known import check_name  # imports pandas

        check_name(config.data.dataset)
    return config


def _parser() -> _Parser:
    parser = _Parser(
        prog="python -m lightning_clip",
        description="Measure, explain and fix CLIP's zero-shot failures on rare groups.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        sub = commands.add_parser(
            name, help=command.summary, description=command.summary, allow_abbrev=False
        )
        for flag, settings in command.arguments.items():
            sub.add_argument(flag, **settings)
        if command.options:
            many: dict[str, Any] = {"nargs": "+", "required": True} if command.many_configs else {}
            sub.add_argument("--config", help="a YAML file, or the name of a shipped one", **many)
        for option, info in _options(command):
            sub.add_argument(
                f"--{option}", default=argparse.SUPPRESS, metavar="X", help=_help(info)
            )
    return parser


def _options(command: Command) -> Iterator[tuple[str, FieldInfo]]:
    for option, info in options_of(Config):
        if option in command.options or option.partition(".")[0] in command.options:
            yield option, info


def _help(info: FieldInfo) -> str:
    default = list(info.default) if isinstance(info.default, tuple) else info.default
    is_shown = isinstance(default, str | int | float | list)
    text = f"{info.description} Default: {default}." if is_shown else f"{info.description}"
    return text.replace("%", "%%")


def _keyed_flags(words: list[str], command: Command) -> Iterator[tuple[str, str]]:
    """Flags that reach into a mapping, such as --settings.dat.k 5. Any other word is a mistake."""
    options = dict(_options(command))
    mappings = tuple(f"--{o}." for o, info in options.items() if dict in _kinds(info.annotation))
    remaining = iter(words)
    for word in remaining:
        flag, has_value, value = word.partition("=")
        if not flag.startswith("--"):
            raise UserError(f"{word!r} belongs to no option. Quote a list, as in '[a, b]'.")
        if not flag.startswith(mappings):
            flags = ["--config", *command.arguments, *(f"--{option}" for option in options)]
            raise UserError(f"there is no option {flag}. {suggest(flag, flags)}")
        if (text := value if has_value else next(remaining, None)) is None:
            raise UserError(f"{flag} needs a value.")
        yield flag.removeprefix("--"), text


def _keys(option: str) -> list[str]:
    """A method of the user's has dots in its own name, as in settings.package.Class.setting."""
    keys = option.split(".")
    if keys[0] == "settings" and len(keys) > 3:
        return ["settings", ".".join(keys[1:-1]), keys[-1]]
    if keys[0] == "decisions" and len(keys) > 3:  # and so may a class
        return [*keys[:2], ".".join(keys[2:])]
    return keys


def _value(option: str, text: str, info: FieldInfo | None) -> Any:
    """Lists and mappings are YAML. All else stays as typed, such as a path with a colon or a #."""
    kinds = _kinds(info.annotation) if info else {list, dict, str}
    if text == "null":
        return None
    is_yaml = text.lstrip().startswith(("[", "{")) and not PLACEHOLDER.match(text)
    if is_yaml and kinds & {list, dict, tuple}:
        return parse_yaml(text, f"--{option}")
    return [text] if kinds <= {list, dict, type(None)} and list in kinds else text


def _kinds(annotation: Any) -> set[Any]:
    """The outermost types that an annotation admits."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return _kinds(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return {kind for form in get_args(annotation) for kind in _kinds(form)}
    return {origin or annotation}
