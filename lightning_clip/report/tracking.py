"""Weights & Biases: offline unless asked, and never a reason to lose results."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Any

import pandas as pd

from lightning_clip.config.run import Config
from lightning_clip.console import log
from lightning_clip.errors import UserError
from lightning_clip.report.wandb_privacy import PRIVATE, import_wandb, shareable_config

if TYPE_CHECKING:
    import wandb

_UNREACHED: set[Path] = set()
"""Output folders for which the server failed, so that a sweep does not wait for it in every run."""


def check(config: Config) -> None:
    """Refuse what would fail only after the work is done. It contacts no server."""
    mode, options = _mode(config), config.wandb
    if mode == "online" or (mode == "offline" and (options.project or options.tags)):
        wandb = import_wandb()
        try:
            wandb.Settings(project=options.project, run_tags=tuple(options.tags))
            has_key = mode == "offline" or wandb.login(prompt=False, verify=False)
        except (wandb.Error, ValueError) as error:
            raise UserError(f"wandb: {' '.join(str(error).split())}") from error
        if not has_key:
            raise UserError(
                "W&B is set to online, and there is no API key. "
                "Run `wandb login`, set WANDB_API_KEY, or pass --wandb.mode offline."
            )


@dataclass(frozen=True)
class Tracker:
    """One open W&B run. Without one, as when W&B is disabled, every call does nothing."""

    run: "wandb.Run | None"

    def summary(self, values: Mapping[str, float | None]) -> None:
        if self.run:
            self.run.log({name: value for name, value in values.items() if value is not None})

    def table(self, name: str, table: pd.DataFrame) -> None:
        if self.run:
            rows = table.to_numpy(object).tolist()  # given the frame, W&B looks up cell by cell
            self.run.log({name: import_wandb().Table(columns=list(table), data=rows)})

    def plot(self, name: str, path: Path) -> None:
        """A PNG or HTML file."""
        if self.run:
            wandb = import_wandb()
            is_page = path.suffix == ".html"
            media = wandb.Html(str(path), inject=False) if is_page else wandb.Image(str(path))
            self.run.log({name: media})

    def files(self, name: str, paths: Sequence[Path]) -> None:
        """Copy files into an artifact."""
        if self.run:
            artifact = import_wandb().Artifact(f"{name}-{self.run.id}", type=name)
            for path in paths:
                artifact.add_file(str(path), skip_cache=True)
            self.run.log_artifact(artifact)


@contextmanager
def track(
    config: Config,
    name: str | None = None,
    group: str | None = None,
    values: Mapping[str, Any] | None = None,
    job: str = "predict",
) -> Iterator[Tracker]:
    """A run under output_dir/wandb, whose W&B config is `config` and the further `values`.

    Write results to disk first. If W&B fails, that is a warning and the command goes on.
    """
    mode, options = _mode(config), config.wandb
    if mode == "disabled":
        yield Tracker(None)
        return
    wandb = import_wandb()
    run = _start(
        config,
        "offline" if config.output_dir in _UNREACHED else mode,
        name=name or options.name or os.environ.get("WANDB_NAME") or config.output_dir.name,
        group=options.group or os.environ.get("WANDB_RUN_GROUP") or group,
        job_type=job,
        values=shareable_config(config) | dict(values or {}),
    )
    exit_code = 1
    try:
        with _staging_in(config.output_dir / "wandb"):
            yield Tracker(run)
        exit_code = 0
    except wandb.Error as error:
        log.warning("W&B failed (%s). The results on disk are complete.", error)
    finally:
        if run and not _finish(run, exit_code):
            _UNREACHED.add(config.output_dir)


def _mode(config: Config) -> str:
    asked = config.wandb.mode or os.environ.get("WANDB_MODE")
    return asked if asked in ("online", "disabled") else "offline"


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


def _start(
    config: Config, mode: str, values: dict[str, Any], **identity: Any
) -> "wandb.Run | None":
    wandb, options = import_wandb(), config.wandb
    waits = {"init_timeout": options.timeout, "finish_timeout": options.timeout}
    try:
        config.output_dir.mkdir(parents=True, exist_ok=True)
        return wandb.init(
            mode=mode,
            dir=config.output_dir,
            project=options.project or os.environ.get("WANDB_PROJECT") or "lightning-clip",
            entity=options.entity,
            tags=options.tags or None,
            config=values,
            reinit="create_new",
            settings=wandb.Settings(
                finish_timeout_raises=True, **PRIVATE, **(waits if mode == "online" else {})
            ),
            **identity,
        )
    except (wandb.Error, OSError, ValueError) as error:
        cause = shorten(str(error), 120)
        if mode == "offline":
            log.warning("W&B did not start (%s). The results on disk are complete.", cause)
            return None
        _UNREACHED.add(config.output_dir)
        log.warning("W&B is not reachable (%s). Logging offline; `wandb sync` uploads it.", cause)
        return _start(config, "offline", values, **identity)


def _finish(run: "wandb.Run", exit_code: int) -> bool:
    folder, url = Path(run.dir).parent, None if run.offline else run.url
    try:
        run.finish(exit_code)
    except (import_wandb().Error, TimeoutError):
        log.warning("W&B did not receive everything. Upload the rest with: wandb sync %s", folder)
        return False
    if url:
        log.info("W&B: %s", url)
    return True
