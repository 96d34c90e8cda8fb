"""The main job with real weights on real images.

LIGHTNING_CLIP_TEST_DATA names a folder with `waterbirds_standin/` and its stored `embeddings/`. The
first run encodes 7,421 images into the default cache.
"""

import os
from pathlib import Path

import numpy as np
import pytest

import lightning_clip

DATA = os.environ.get("LIGHTNING_CLIP_TEST_DATA", "")
pytestmark = pytest.mark.skipif(not DATA, reason="set LIGHTNING_CLIP_TEST_DATA")


def test_embeddings_and_accuracies(tmp_path):
    root = Path(DATA, "waterbirds_standin")
    results = lightning_clip.predict(
        "waterbirds.yaml", data={"root": str(root)}, output_dir=tmp_path, wandb={"mode": "disabled"}
    )
    stored = np.load(Path(DATA, "embeddings/waterbirds_standin.ViT-B-32.npy")).astype(np.float32)
    cosines = (results.run.data.embeddings.numpy() * stored).sum(1) / np.linalg.norm(stored, axis=1)
    assert np.median(cosines) >= 0.999
    assert cosines.min() >= 0.99
    worst = {name: found["worst_group"] for name, found in results.metrics["methods"].items()}
    assert results.metrics["samples"]["read"] == 3625
    assert worst["zero_shot"] == pytest.approx(0.551, abs=0.02)
    assert 0.70 <= worst["dat"] <= 0.78
    assert 0.68 <= worst["dat_star"] <= 0.76
    assert worst["balanced"] >= 0.85
