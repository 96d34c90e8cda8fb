"""Choices that depend on the machine."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from lightning_clip.config.run import Precision, TrainerConfig
from lightning_clip.console import log
from lightning_clip.errors import UserError


def device_type(config: TrainerConfig) -> str:
    """cpu, cuda or mps."""
    if config.accelerator == "cpu":
        return "cpu"
    gpu = _usable_gpu()
    if config.accelerator == "auto":
        return gpu or "cpu"
    if gpu is None or config.accelerator not in ("gpu", gpu):
        raise UserError(
            f"trainer.accelerator is {config.accelerator}, but torch can use no such device. "
            "Use --trainer.accelerator cpu."
        )
    return gpu


def precision(config: TrainerConfig, tolerates_bf16: bool = True) -> Precision:
    """bf16 by default only where it is native: emulated, it is far slower than float32."""
    if config.precision != "auto":
        return config.precision
    return "bf16-true" if tolerates_bf16 and _has_native_bf16(config) else "32-true"


@contextmanager
def exact_convolutions(device: torch.device) -> Iterator[None]:
    """By default cuDNN rounds float32 inputs to TF32's 10 bits."""
    if device.type != "cuda":
        yield
        return
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = before


@cache
def _usable_gpu() -> str | None:
    if not torch.cuda.device_count():
        return "mps" if torch.backends.mps.is_available() else None
    try:
        _check_cuda()
    except RuntimeError as error:
        cause = str(error).partition(". ")[0]
        log.warning("The GPU is left out: %s. Install a build of torch that fits it.", cause)
        return None
    return "cuda"


def _check_cuda() -> None:
    """A GPU is counted even if its driver or its architecture is too old for this build."""
    major, minor = torch.cuda.get_device_capability()  # starts the driver
    built_for = [int(number) for number in re.findall(r"sm_(\d+)", str(torch.cuda.get_arch_list()))]
    if 10 * major + minor < min(built_for, default=0):
        raise RuntimeError(f"torch has no kernels for compute capability {major}.{minor}")


def _has_native_bf16(config: TrainerConfig) -> bool:
    match device_type(config):
        case "cuda":
            return torch.cuda.is_bf16_supported(including_emulation=False)
        case "cpu":  # oneDNN does the products, and may be held to older instructions
            has_instructions = torch.cpu.get_capabilities().get("avx512_bf16", False)
            return has_instructions and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        case _:
            return False
