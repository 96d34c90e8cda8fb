"""Choices that depend on the machine."""

import torch

from lightning_clip.config.run import Precision, TrainerConfig
from lightning_clip.errors import UserError


def device_type(config: TrainerConfig) -> str:
    """cpu, cuda or mps."""
    present = {"cuda": torch.cuda.device_count() > 0, "mps": torch.backends.mps.is_available()}
    gpus = [name for name, found in present.items() if found]
    if config.accelerator in ("auto", "gpu") and gpus:
        return gpus[0]
    if config.accelerator in ("auto", "cpu"):
        return "cpu"
    if config.accelerator not in gpus:
        raise UserError(
            f"trainer.accelerator is {config.accelerator}, but torch finds no such device. "
            "Use --trainer.accelerator cpu."
        )
    return config.accelerator


def precision(config: TrainerConfig, tolerates_bf16: bool = True) -> Precision:
    """bf16 by default only where it is native: emulated, it is far slower than float32."""
    if config.precision != "auto":
        return config.precision
    match device_type(config):
        case "cuda":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        case "cpu":
            native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        case _:
            native = False
    return "bf16-true" if native and tolerates_bf16 else "32-true"
