"""Choices that depend on the machine."""

import re
from functools import cache
from typing import Any

import torch

from lightning_clip.config.run import Precision, TrainerConfig
from lightning_clip.models.backbone import Backbone
from lightning_clip.models.fast import cpu_has_bf16
from lightning_clip.models.int8 import require_int8
from lightning_clip.models.int8_products import int8_works
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError

INT8_INSTRUCTIONS = ("avx_vnni", "avx512_vnni", "amx_int8")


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


def precision(config: TrainerConfig, backbone: Backbone) -> Precision:
    """What was asked for, or else the quickest that both the backbone and the hardware suit."""
    if config.precision == "auto":
        tolerated = backbone.tolerates if config.fast_path else ()
        return next((one for one in tolerated if is_native(one, config)), "32-true")
    if config.precision == "int8":
        if device_type(config) != "cpu":
            raise UserError(
                "trainer.precision is int8, which runs only on a CPU. "
                "Use --trainer.precision auto, or --trainer.accelerator cpu."
            )
        require_int8(backbone, config.fast_path)
    return config.precision


def is_native(precision: Precision, config: TrainerConfig) -> bool:
    """Whether the device has instructions for it. Emulated, it is far slower than float32."""
    if precision == "int8":
        return device_type(config) == "cpu" and config.fast_path and _has_native_int8()
    return precision == "32-true" or _has_native_bf16(config)


def of_floats(precision: Precision) -> Any:
    """For a Trainer, which knows no int8. An int8 tower computes all else in float32."""
    return "32-true" if precision == "int8" else precision


def devices(config: TrainerConfig) -> list[torch.device]:
    """Those that the config asks for. A CPU counts once for each process."""
    kind, asked = device_type(config), config.devices
    if kind == "cpu":
        if isinstance(asked, list):
            raise UserError(f"trainer.devices is {asked}, but a CPU has no indices. Give a count.")
        return [torch.device(kind)] * (1 if asked == "auto" else asked)
    seen = range(torch.cuda.device_count() if kind == "cuda" else 1)
    indices = seen if asked == "auto" else range(asked) if isinstance(asked, int) else asked
    if not indices or len(set(indices) & set(seen)) < len(indices):
        raise UserError(
            f"trainer.devices is {asked}, but the GPUs that torch sees are {list(seen)}. "
            "Ask for those, each once."
        )
    return [torch.device(kind, index) for index in indices]


def launched_device(config: TrainerConfig, local_rank: int) -> torch.device:
    """The device of one of a node's ranks. SLURM may have hidden all but its own from it."""
    if not isinstance(config.devices, list):
        config = config.model_copy(update={"devices": "auto"})
    choices = devices(config)
    return choices[local_rank % len(choices)]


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


def _has_native_int8() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(map(capabilities.get, INT8_INSTRUCTIONS)) and int8_works()


def _has_native_bf16(config: TrainerConfig) -> bool:
    match device_type(config):
        case "cuda":
            return torch.cuda.is_bf16_supported(including_emulation=False)
        case "cpu":
            return cpu_has_bf16()
        case _:
            return False
