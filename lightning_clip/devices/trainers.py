"""Trainers that only predict."""

from typing import Any

from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.plugins.environments import LightningEnvironment

from lightning_clip.config.run import TrainerConfig
from lightning_clip.devices import hardware
from lightning_clip.errors import UserError


def quiet_trainer(**options: Any) -> Trainer:
    """A Trainer that only predicts: it writes no logs, checkpoints or bars of its own."""
    try:
        return Trainer(barebones=True, use_distributed_sampler=False, **options)
    except (MisconfigurationException, TypeError) as error:
        raise UserError(f"trainer: {' '.join(str(error).split())}") from error


def single_device_trainer(config: TrainerConfig) -> Trainer:
    """The first device alone, in float32, even inside a job of many ranks."""
    first = config.devices[:1] if isinstance(config.devices, list) else 1
    return quiet_trainer(
        accelerator=hardware.device_type(config), devices=first, plugins=[LightningEnvironment()]
    )
