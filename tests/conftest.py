import io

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


@pytest.fixture
def pillows_filter(monkeypatch):
    """Resize as open_clip does, to the last bit, so that the models alone are compared."""
    monkeypatch.setattr("lightning_clip.data.pixels.resizing.has_avx2", lambda: False)


@pytest.fixture
def scan():
    """The bytes of a DICOM file with these grey levels [H, W] or [frames, H, W], and elements."""
    import pydicom

    def scan(levels, bits=12, syntax=None, **elements):
        dataset = pydicom.Dataset()
        dataset.SOPClassUID = pydicom.uid.ComputedRadiographyImageStorage
        dataset.set_pixel_data(levels, "MONOCHROME2", bits)
        dataset.update(elements)
        if syntax:
            dataset.compress(syntax)
        dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
        return file.getvalue()

    return scan
