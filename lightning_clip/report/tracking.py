"""Weights & Biases, through Lightning's WandbLogger: offline unless asked, and never fatal.

Each command fills an `Entry` with what it sends. That of `predict` is in results.py.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePath
from textwrap import shorten
from types import ModuleType
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import pandas as pd

from lightning_clip.config.run import Config, WandbConfig
from lightning_clip.config.section import MODEL_SCHEME
from lightning_clip.utils.apart import run_apart
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError

if TYPE_CHECKING:
    from lightning.pytorch.loggers import WandbLogger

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

CALLERS_RUN = ("WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_RESUME", "WANDB_SWEEP_", "WANDB_LAUNCH")
"""How the variables start by which W&B would take our run for the caller's."""

_STARTED_WITHIN_A_RUN = "WANDB_SERVICE" in os.environ  # later on, the service may be our own


@dataclass(frozen=True)
class Entry:
    """What one W&B run is to hold, besides the config."""

    job: str
    name: str | None = None  # by default, as the user's options say
    group: str | None = None  # unless the user's options name one
    settings: Mapping[str, Any] | None = None  # in place of the config's
    figures: Mapping[str, float | None] = field(default_factory=dict)
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    plots: Mapping[str, Path] = field(default_factory=dict)  # PNG or HTML files
    artifacts: Mapping[str, Sequence[Path]] = field(default_factory=dict)


def mode_of(config: Config) -> str:
    asked = config.wandb.mode or os.environ.get("WANDB_MODE")
    return asked if asked in ("online", "disabled") else "offline"


def check(config: Config) -> None:
    """Refuse what would fail only after the work is done. It contacts no server."""
    mode, options = mode_of(config), config.wandb
    if mode == "online" or (mode == "offline" and (options.project or options.tags)):
        _call(partial(_check, mode, options))


def send(config: Config, *entries: Entry) -> None:
    """Log a run for each entry, under output_dir/wandb. Write the results to disk first."""
    if (mode := mode_of(config)) != "disabled":
        _call(partial(_send, mode, config, entries), "lightning.pytorch.loggers")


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


def import_wandb() -> ModuleType:
    """Silent, and without its error reports. A run with W&B disabled never pays for the import."""
    os.environ.setdefault("WANDB_SILENT", "true")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_DOCKER", "")  # or W&B asks Kubernetes for the pod's image
    import wandb

    return wandb


def _call(work: Callable[[], None], *torch_modules: str) -> None:
    """In a process of its own, unless this one is ours alone.

    W&B leaves hooks, threads and a service behind. WandbLogger takes over any run that is open,
    and logs nothing where the environment names a rank other than 0.
    """
    from lightning.fabric.utilities import rank_zero_only

    from lightning_clip.utils.guest import is_guest

    callers_run = getattr(sys.modules.get("wandb"), "run", None)
    rank = getattr(rank_zero_only, "rank", 0)
    if not (is_guest.get() or callers_run or _STARTED_WITHIN_A_RUN or rank):
        work()
        return
    environment = {k: v for k, v in os.environ.items() if not k.startswith(CALLERS_RUN)}
    if callers_run and (key := callers_run.settings.api_key):  # which code alone may have given
        environment |= {"WANDB_BASE_URL": callers_run.settings.base_url, "WANDB_API_KEY": key}
    if status := run_apart(work, environment | {"RANK": "0"}, *torch_modules):
        log.warning("W&B's process stopped with status %d. The results do not need it.", status)


def _check(mode: str, options: WandbConfig) -> None:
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


def _send(mode: str, config: Config, entries: Sequence[Entry]) -> None:
    """Once the server has failed, the remaining runs do not wait for it."""
    for entry in entries:
        logger = _start(mode, config, entry)
        if logger is None and mode == "online":
            mode = "offline"
            logger = _start(mode, config, entry)
        if logger is None:
            return
        exit_code = 0
        try:
            with _staging_in(config.output_dir / "wandb"):
                _log(logger, config, entry)
        except Exception as error:  # of many kinds, once its service has died
            log.warning("W&B failed (%s). The results on disk are complete.", _cause(error))
            exit_code = 1
        if not _finish(logger, exit_code):
            mode = "offline"


def _start(mode: str, config: Config, entry: Entry) -> "WandbLogger | None":
    wandb, options, variable = import_wandb(), config.wandb, os.environ.get
    from lightning.pytorch.loggers import WandbLogger

    waits = {"init_timeout": options.timeout, "finish_timeout": options.timeout}
    try:
        config.output_dir.mkdir(parents=True, exist_ok=True)
        wandb.setup()  # applies WANDB_SILENT, before W&B warns of the logger's `anonymous`
        logger = WandbLogger(
            name=entry.name or options.name or variable("WANDB_NAME") or config.output_dir.name,
            project=options.project or variable("WANDB_PROJECT") or "lightning-clip",
            group=options.group or variable("WANDB_RUN_GROUP") or entry.group,
            entity=options.entity,
            tags=options.tags or None,
            job_type=entry.job,
            save_dir=config.output_dir,
            mode=mode,  # offline=True would set WANDB_MODE for the whole process
            resume=None,
            reinit="create_new",
            settings=wandb.Settings(
                finish_timeout_raises=True, **PRIVATE, **(waits if mode == "online" else {})
            ),
        )
        _ = logger.experiment  # which starts the run
    except Exception as error:
        online = "W&B is not reachable (%s). Logging offline; `wandb sync` uploads it."
        offline = "W&B did not start (%s). The results on disk are complete."
        log.warning(online if mode == "online" else offline, _cause(error))
        return None
    return logger


def _log(logger: "WandbLogger", config: Config, entry: Entry) -> None:
    wandb = import_wandb()
    settings = {"settings": entry.settings} if entry.settings else {}
    logger.log_hyperparams(shareable_config(config) | settings)
    logger.log_metrics({k: v for k, v in entry.figures.items() if v is not None}, step=0)
    for name, table in entry.tables.items():
        # Given the frame itself, W&B would look up cell by cell.
        logger.log_table(name, list(table), table.to_numpy(object).tolist())
    for name, path in entry.plots.items():
        if path.suffix == ".html":
            logger.log_metrics({name: wandb.Html(str(path), inject=False)})
        else:
            logger.log_image(name, [str(path)])
    for name, paths in entry.artifacts.items():
        artifact = wandb.Artifact(f"{name}-{logger.version}", type=name)
        for path in paths:
            artifact.add_file(str(path), skip_cache=True)
        logger.experiment.log_artifact(artifact)


def _finish(logger: "WandbLogger", exit_code: int) -> bool:
    """Whether all was delivered. The logger's own `finalize` leaves its run open."""
    run = logger.experiment
    folder, url = Path(run.dir).parent, None if run.offline else run.url
    try:
        run.finish(exit_code)
    except Exception:
        log.warning("W&B did not receive everything. Upload the rest with: wandb sync %s", folder)
        return False
    if url:
        log.info("W&B: %s", url)
    return True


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


def _cause(error: Exception) -> str:
    return shorten(str(error), 120)
