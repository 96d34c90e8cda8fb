import pytest


@pytest.fixture
def isolated(monkeypatch, tmp_path):
    """No network and no W&B, with a cache and a working folder of the test's own."""
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("LIGHTNING_CLIP_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
