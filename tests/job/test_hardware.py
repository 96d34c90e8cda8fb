"""The choice of device and precision, on machines that are described to torch by mocks."""

import pytest
import torch

from lightning_clip import UserError
from lightning_clip.config.run import TrainerConfig
from lightning_clip.embedding import hardware


def old_driver():
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Update.")


@pytest.fixture
def with_gpu(monkeypatch):
    def with_gpu(capability):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "sm_120"])
        monkeypatch.setattr(torch.cuda, "get_device_capability", capability)

    hardware._usable_gpu.cache_clear()
    yield with_gpu
    hardware._usable_gpu.cache_clear()


@pytest.mark.parametrize("capability", [(7, 5), (9, 0), (12, 0)])
def test_a_gpu_that_torch_was_built_for_is_used(with_gpu, capability):
    with_gpu(lambda: capability)
    for accelerator in ("auto", "gpu", "cuda"):
        assert hardware.device_type(TrainerConfig(accelerator=accelerator)) == "cuda"


@pytest.mark.parametrize(
    ("capability", "cause"), [(lambda: (7, 0), "capability 7.0"), (old_driver, "too old")]
)
def test_a_gpu_that_torch_cannot_use_is_named_and_left_out(with_gpu, capability, cause, caplog):
    with_gpu(capability)
    assert hardware.device_type(TrainerConfig()) == "cpu"
    assert cause in caplog.text
    with pytest.raises(UserError, match="can use no such device"):
        hardware.device_type(TrainerConfig(accelerator="cuda"))


@pytest.mark.parametrize("instructions", [False, True])
@pytest.mark.parametrize("onednn", [False, True])
def test_bf16_needs_the_instructions_and_onednn(monkeypatch, instructions, onednn):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": instructions})
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: onednn)
    is_native = hardware.is_native("bf16-true", TrainerConfig(accelerator="cpu"))
    assert is_native == (instructions and onednn)
