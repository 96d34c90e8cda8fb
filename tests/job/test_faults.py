"""Each fault is one clear line, and finished work is kept."""

import errno
import json
import signal
import socket
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pandas as pd
import pytest
import torch

import lightning_clip
from lightning_clip.data import batches
from lightning_clip.models.clip import ClipEncoder
from lightning_clip.utils.errors import UserError

PREDICT = ("predict", "--config", "pets.yaml")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--data.label_column", "kind"], "'kind'"),
        (["--model.name", "ViT-B-33"], "Did you mean 'ViT-B-32'?"),
        (["--model.name", "ViT-B-32", "--model.pretrained", "opnai"], "Did you mean 'openai'?"),
        (["--model.name", "ViT-S-32-alt"], "neither a file nor a tag"),
        (["--model.name", "hf-hub:nobody/nothing"], "lightning_clip download"),
        (["--task.class_prompts", "a " * 30 + "{class}"], "too long"),
        (["--task.phrases.cats", "kitten"], "Did you mean 'cat'?"),
        (["--report.audit", "site"], "'site'"),
        (["--output_dir", "pets.yaml"], "output_dir"),
        (["--cache_dir", "pets.yaml"], "cache_dir"),
    ],
)
def test_a_mistake_stops_the_run_before_encoding(cli, pets, encoded, words, expected):
    error = cli(*PREDICT, *words).error
    assert expected in error
    assert "\n" not in error
    assert not encoded


def test_without_a_network_missing_weights_stop_the_run_at_once(cli, pets, monkeypatch, tmp_path):
    waits = []
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name, value in {
            "HF_HUB_OFFLINE": False,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        }.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("time.sleep", waits.append)
        error = cli(*PREDICT, "--model.name", "ViT-B-32").error
    assert "lightning_clip download" in error
    assert not waits
    assert not Path("cache/shards").exists()


def test_unreadable_images_are_named_after_the_rest_is_cached(cli, pets, encoded):
    cut = Path("pets/test.1.png")
    cut.write_bytes(cut.read_bytes()[:200])
    Path("pets/test.2.png").unlink()
    Path("pets/train.3.png").write_text("<html>")
    error = cli(*PREDICT).error
    assert all(name in error for name in ("test.1.png", "test.2.png", "train.3.png"))
    assert not Path("out").exists()
    assert sum(encoded) == 45

    assert cli(*PREDICT, "--data.skip_unreadable", "true").error is None
    samples = json.loads(Path("out/metrics.json").read_text())["samples"]
    assert (samples["read"], samples["skipped"], sum(encoded)) == (14, 2, 45)


def test_a_cut_shard_is_named_and_gives_no_metrics(cli, pets):
    cli("pack", "--config", "pets.yaml", "--output", "shards")
    shard = Path("shards/test/000000.tar")
    shard.write_bytes(shard.read_bytes()[:20480])
    assert "000000.tar" in cli(*PREDICT, "--data.root", "shards").error
    assert not Path("out/metrics.json").exists()


@pytest.mark.parametrize("part", ["embeddings", "texts", "indexes", "shards", "digests"])
def test_a_damaged_cache_is_rebuilt(predict, part):
    expected = predict()
    files = [path for path in Path("cache", part).rglob("*") if path.is_file()]
    assert files
    for path in files:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    pd.testing.assert_frame_equal(predict(), expected, atol=1e-3)


def test_a_changed_byte_in_the_packed_copy_is_not_taken_for_the_image(predict):
    expected = predict()
    (shard,) = Path("cache/shards").rglob("*.tar")
    image = Path("pets/test.0.png").read_bytes()
    shard.write_bytes(shard.read_bytes().replace(image, image[:200] + bytes(9) + image[209:]))
    pd.testing.assert_frame_equal(predict(), expected)


def test_ctrl_c_reaches_a_python_caller_and_still_works_afterwards(pets, monkeypatch):
    handler = signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(ClipEncoder, "forward", lambda *_: signal.default_int_handler(2, None))
    with pytest.raises(KeyboardInterrupt):
        lightning_clip.predict("pets.yaml")
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.fixture
def in_the_foreground():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("in_the_foreground")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_resumes_where_it_stopped(cli, predict, encoded, monkeypatch, stop):
    forward = ClipEncoder.forward
    with monkeypatch.context() as patch:
        patch.setattr(
            ClipEncoder,
            "forward",
            lambda self, x: signal.raise_signal(stop) if sum(encoded) >= 32 else forward(self, x),
        )
        assert cli(*PREDICT).error == 128 + stop
    resumed = predict()
    assert sum(encoded) == 48
    pd.testing.assert_frame_equal(resumed, predict("--cache_dir", "fresh"), atol=1e-3)


def test_a_full_disk_leaves_earlier_results_whole(cli, predict, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}

    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    predict()
    before = contents()
    monkeypatch.setattr(Path, "write_bytes", fail)
    assert "disk is full" in cli(*PREDICT, "--data.max_per_group", 2).error
    assert contents() == before


def allocate_on_mps(size):
    raise RuntimeError(f"MPS backend out of memory. Tried to allocate {size} bytes.")


@pytest.mark.parametrize("allocate", [bytes, torch.empty, allocate_on_mps])
def test_running_out_of_memory_is_one_line(cli, pets, monkeypatch, allocate):
    monkeypatch.setattr(ClipEncoder, "forward", lambda *_: allocate(2**60))
    assert cli(*PREDICT).error.startswith("error: out of memory. Lower data.batch_size")


@pytest.mark.skipif(sys.platform != "linux", reason="only a forked worker inherits the patch")
def test_a_workers_fault_comes_without_its_traceback(cli, pets, monkeypatch):
    def fail(_):
        raise UserError("a.tar: it changed.")

    monkeypatch.setattr("lightning_clip.data.batches.read_image", fail)
    assert cli(*PREDICT, "--data.num_workers", 1).error == "error: a.tar: it changed."


@pytest.mark.skipif(sys.platform != "linux", reason="only a forked worker inherits the patch")
@pytest.mark.parametrize("free", [0, 2**40], ids=["full", "filled meanwhile"])
def test_workers_do_without_shared_memory(predict, monkeypatch, free):
    def full(*_):
        raise RuntimeError("unable to allocate shared memory(shm): No space left on device (28)")

    expected = predict("--cache_dir", "threads")
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", full)
    monkeypatch.setattr(batches, "_free_shared_memory", lambda: free)
    monkeypatch.setattr(batches, "DataLoader", partial(batches.DataLoader, timeout=60))
    pd.testing.assert_frame_equal(predict("--data.num_workers", 2), expected, atol=1e-3)


def test_a_users_own_config_is_not_overwritten(cli, pets):
    Path("config.yaml").write_text("extends: pets.yaml\noutput_dir: .\n")
    assert "would be lost" in cli("predict", "--config", "config.yaml").error


def test_clearing_the_cache_removes_its_files_and_no_others(cli, predict, encoded):
    predict()
    mine = Path("cache/datasets/v1/mine.txt")
    mine.parent.mkdir(parents=True)
    mine.write_text("kept")
    assert "0.00B" not in cli("cache").out.splitlines()[-1]
    assert "0.00B" in cli("cache", "--clear").out.splitlines()[-1]
    predict()
    assert sum(encoded) == 96
    assert mine.exists()


def test_after_download_a_run_needs_no_server(cli, predict, tmp_path):
    expected = predict()
    cli("pack", "--config", "pets.yaml", "--output", "shards")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr("lightning_clip.data.remote.transfer.FIRST_WAIT_SECONDS", 0)
        with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
            Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            remote = ("--data.root", f"http://127.0.0.1:{server.server_port}/shards")
            fetched = cli("download", "--config", "pets.yaml", *remote)
            server.shutdown()
        assert "48 images" in fetched.out
        pd.testing.assert_frame_equal(predict(*remote), expected)
        assert "lightning_clip download" in cli(*PREDICT, *remote, "--cache_dir", "empty").error


def test_a_pool_without_labels_stops_the_run_before_encoding(cli, pets, encoded):
    pets.assign(label=pets.label.where(pets.split == "test")).to_csv(
        "pets/metadata.csv", index=False
    )
    assert "balanced needs class labels" in cli(*PREDICT).error
    assert not encoded
    assert cli(*PREDICT, "--methods", "auto").error is None
