"""Slow trials, which `make trials` runs."""

import os
import random
import time
from pathlib import Path

import pandas as pd
import pytest

pytestmark = pytest.mark.skipif(
    not os.environ.get("LIGHTNING_CLIP_TRIALS"), reason="set LIGHTNING_CLIP_TRIALS=1"
)

# The job says when its imports are done, so that a random moment falls within its own work.
JOB = """
import time
import lightning_clip.pipeline
from lightning_clip import ClipEncoder
from lightning_clip.cli import main as cli
from lightning_clip.embedding import passes as writer

def slowly(self, pixels):
    time.sleep(0.04)
    with open("encoded.log", "a") as log:
        log.write("." * len(pixels))
    return forward(self, pixels)

forward, ClipEncoder.forward = ClipEncoder.forward, slowly
writer.FLUSH_SECONDS = 0.1
print("ready", flush=True)
cli.main()
"""
PREDICT = ("predict", "--config", "pets.yaml", "--data.batch_size", 2)


def ready(start, *words):
    job = start("job.py", *PREDICT, *words)
    assert job.stdout.readline() == "ready\n"
    return job


def read(folder):
    return pd.read_parquet(f"{folder}/predictions.parquet").set_index("key").sort_index()


def test_a_run_killed_at_twenty_random_moments_resumes(cli, predict, start, encoded):
    Path("job.py").write_text(JOB)
    expected = predict()
    job, began = ready(start, "--cache_dir", "timed"), time.monotonic()
    while not job.stdout.readline().startswith("Results"):
        assert job.poll() is None
    duration, moments = time.monotonic() - began, random.Random(0)
    for trial in range(20):
        Path("encoded.log").write_text("")
        job = ready(start, "--cache_dir", f"cache-{trial}")
        time.sleep((trial + moments.random()) / 20 * duration)
        job.kill()
        job.wait()
        if Path("out/metrics.json").exists():
            pd.testing.assert_frame_equal(read("out"), expected, atol=1e-3)
        encoded.clear()
        pd.testing.assert_frame_equal(predict("--cache_dir", f"cache-{trial}"), expected, atol=1e-3)
        redone = len(Path("encoded.log").read_text()) + sum(encoded) - 48
        assert 0 <= redone <= 8  # the batches of one flush interval


def test_two_runs_share_one_cache(predict, start):
    Path("job.py").write_text(JOB)
    jobs = [start("job.py", *PREDICT, "--cache_dir", "both", "--output_dir", name) for name in "ab"]
    assert [job.wait(300) for job in jobs] == [0, 0]
    assert len(list(Path("both/shards").rglob("*.tar"))) == 1
    expected = predict()
    for name in "ab":
        pd.testing.assert_frame_equal(read(name), expected, atol=1e-3)
