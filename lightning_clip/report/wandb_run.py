"""All calls to W&B's library, which leaves hooks, threads and a service in their process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Any, Literal

from lightning_clip.config.run import WandbConfig
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError

if TYPE_CHECKING:
    import wandb

from pathlib import PurePath
from types import ModuleType
from urllib.parse import urlsplit

from lightning_clip.config.run import Config
from lightning_clip.config.section import MODEL_SCHEME

Entry = tuple[Literal["summary", "table", "plot", "files"], str, Any]
"""Its kind, name and content."""

_UNREACHED: set[Path] = set()
"""Output folders for which the server failed, so that a sweep does not wait for it in every run."""

PRIVATE: dict[str, Any] = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "host": "",
    "sagemaker_disable": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}
"""Turns off all that W&B would gather by itself: output, code, git, packages and the machine."""


@dataclass(frozen=True)
class Record:
    """All that one run is to hold."""

    mode: str
    options: WandbConfig
    output_dir: Path
    identity: dict[str, Any]  # for `wandb.init`
    entries: list[Entry] = field(default_factory=list)


def check(mode: str, options: WandbConfig) -> None:
    wandb = import_wandb()
    try:
        wandb.Settings(project=options.project, run_tags=tuple(options.tags))
        if mode == "offline":
            return
        wandb.setup(wandb.Settings(mode="online"))  # or `login` would go by WANDB_MODE
        has_key = wandb.login(prompt=False, verify=False)
    except (wandb.Error, ValueError) as error:
        raise UserError(f"wandb: {' '.join(str(error).split())}") from error
    if not has_key:
        raise UserError(
            "W&B is set to online, and there is no API key. "
            "Run `wandb login`, set WANDB_API_KEY, or pass --wandb.mode offline."
        )


def send(record: Record) -> None:
    run = _start(record, "offline" if record.output_dir in _UNREACHED else record.mode)
    if run is None:
        return
    exit_code = 1
    try:
        with _staging_in(record.output_dir / "wandb"):
            for entry in record.entries:
                _log(run, entry)
        exit_code = 0
    except Exception as error:  # of many kinds, once its service has died
        cause = shorten(str(error), 120)
        log.warning("W&B failed (%s). The results on disk are complete.", cause)
    if not _finish(run, exit_code):
        _UNREACHED.add(record.output_dir)


def _log(run: "wandb.Run", entry: Entry) -> None:
    wandb = import_wandb()
    match entry:
        case "summary", _, values:
            run.log(values)
        case "table", name, (columns, rows):
            run.log({name: wandb.Table(columns=columns, data=rows)})
        case "plot", name, path if path.suffix == ".html":
            run.log({name: wandb.Html(str(path), inject=False)})
        case "plot", name, path:
            run.log({name: wandb.Image(str(path))})
        case "files", name, paths:
            artifact = wandb.Artifact(f"{name}-{run.id}", type=name)
            for path in paths:
                artifact.add_file(str(path), skip_cache=True)
            run.log_artifact(artifact)


@contextmanager
def _staging_in(folder: Path) -> Iterator[None]:
    """Keep artifacts beside their run. In the home folder, offline ones would pile up for ever."""
    was_set = "WANDB_DATA_DIR" in os.environ
    os.environ.setdefault("WANDB_DATA_DIR", str(folder))
    try:
        yield
    finally:
        if not was_set:
            del os.environ["WANDB_DATA_DIR"]


def _start(record: Record, mode: str) -> "wandb.Run | None":
    wandb, options = import_wandb(), record.options
    waits = {"init_timeout": options.timeout, "finish_timeout": options.timeout}
    try:
        record.output_dir.mkdir(parents=True, exist_ok=True)
        return wandb.init(
            mode=mode,
            dir=record.output_dir,
            project=options.project or os.environ.get("WANDB_PROJECT") or "lightning-clip",
            entity=options.entity,
            tags=options.tags or None,
            reinit="create_new",
            settings=wandb.Settings(
                finish_timeout_raises=True, **PRIVATE, **(waits if mode == "online" else {})
            ),
            **record.identity,
        )
    except (wandb.Error, OSError, ValueError) as error:
        cause = shorten(str(error), 120)
        if mode == "offline":
            log.warning("W&B did not start (%s). The results on disk are complete.", cause)
            return None
        _UNREACHED.add(record.output_dir)
        log.warning("W&B is not reachable (%s). Logging offline; `wandb sync` uploads it.", cause)
        return _start(record, "offline")


def _finish(run: "wandb.Run", exit_code: int) -> bool:
    folder, url = Path(run.dir).parent, None if run.offline else run.url
    try:
        run.finish(exit_code)
    except Exception:
        log.warning("W&B did not receive everything. Upload the rest with: wandb sync %s", folder)
        return False
    if url:
        log.info("W&B: %s", url)
    return True


def import_wandb() -> ModuleType:
    """Silent, and without its error reports. A run with W&B disabled never pays for the import."""
    os.environ.setdefault("WANDB_SILENT", "true")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_DOCKER", "")  # or W&B asks Kubernetes for the pod's image
    import wandb

    return wandb


def shareable_config(config: Config) -> dict[str, Any]:
    """The config, with each path or URL cut to its last part: they hold user names and tokens."""

    def cut(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cut(item) for key, item in value.items()}
        if isinstance(value, list):
            return [cut(item) for item in value]
        if isinstance(value, str) and "://" in value:
            return PurePath(urlsplit(value).path).name
        if isinstance(value, str) and PurePath(MODEL_SCHEME.sub("", value)).is_absolute():
            return PurePath(value).name
        return value

    values = config.model_dump(mode="json", exclude={"wandb", "cache_dir", "task"})
    return cut(values) | {"task": config.task.model_dump(mode="json")}
