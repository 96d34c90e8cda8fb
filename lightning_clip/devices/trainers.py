"""Trainers that only predict."""

import signal
import sys
import threading
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from lightning_clip.config.run import TrainerConfig
from lightning_clip.devices import hardware


def quiet_trainer(devices: list[torch.device], **options: Any) -> Trainer:
    """It writes no logs, checkpoints or bars, and knows of no torchrun or SLURM around it."""
    kind = devices[0].type
    return Trainer(
        accelerator=kind,
        devices=[device.index for device in devices] if kind == "cuda" else len(devices),
        plugins=[LightningEnvironment()],
        callbacks=[_StopAtSigterm()],
        barebones=True,
        use_distributed_sampler=False,
        **options,
    )


def single_device_trainer(config: TrainerConfig) -> Trainer:
    """The first device alone, in float32, even inside a job of many ranks."""
    return quiet_trainer([hardware.launched_device(config, local_rank=0)])


class _StopAtSigterm(Callback):
    """Lightning's handler never stops a predict loop. It restores the earlier one at the end."""

    def setup(self, *_: Any, **__: Any) -> None:
        self.earlier = signal.getsignal(signal.SIGTERM)

    def on_predict_start(self, *_: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            is_callers = self.earlier not in (signal.SIG_DFL, None)
            signal.signal(signal.SIGTERM, self.earlier if is_callers else _exit)


def _exit(number: int, _: object) -> None:
    sys.exit(128 + number)
