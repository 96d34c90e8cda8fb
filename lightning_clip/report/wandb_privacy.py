"""What is kept from Weights & Biases."""

import os
from pathlib import PurePath
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from lightning_clip.config.run import Config
from lightning_clip.config.section import MODEL_SCHEME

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
