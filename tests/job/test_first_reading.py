"""With workers, new images are packed and sketched in the pass that encodes them."""

import shutil
import socket
import threading
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from lightning_clip.data import batches, first_reading
from lightning_clip.data.shards import in_place, index, packing, write
from lightning_clip.utils import digests
from lightning_clip.utils.digests import digest

WORKERS = ("--data.num_workers", 2, "--data.batch_size", 5)


@pytest.fixture
def trace(monkeypatch, tmp_path):
    """Gives what any process has done since the last call: "read" or "hashed", and the image."""
    log = tmp_path / "trace"

    def note(kind, data):
        with log.open("a") as file:
            file.write(f"{kind} {digest(data)}\n")
        return data

    def noting(read):
        return lambda source: note("read", read(source))

    for module in (first_reading, in_place, index, packing):
        monkeypatch.setattr(module, "read_file", noting(module.read_file))
        monkeypatch.setattr(module, "digest", lambda data: digest(note("hashed", data)))
    for module in (first_reading, index, batches):
        monkeypatch.setattr(module, "read_image", noting(module.read_image))

    def trace():
        lines = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return Counter(lines)

    return trace


@pytest.fixture(params=["given split", "drawn split", "archive", "shards"])
def form(request, pets, cli):
    if request.param == "drawn split":
        pets.drop(columns="split").to_csv("pets/metadata.csv", index=False)
    if request.param == "archive":
        return "--data.root", shutil.make_archive("pets", "zip", "pets")
    if request.param == "shards":
        assert cli("pack", "--config", "pets.yaml", "--output", "packed").error is None
        return "--data.root", "packed"
    return ()


def test_each_image_is_read_and_hashed_once_and_the_results_are_the_same(
    form, predict, trace, encoded, monkeypatch
):
    monkeypatch.setattr(write, "SHARD_SAMPLES", 7)
    expected = predict(*form, "--cache_dir", "plain")
    before = trace()
    encoded.clear()
    assert_frame_equal(predict(*form, *WORKERS), expected, atol=1e-3)
    assert sum(encoded) == 48
    after = trace()
    # A user's shard is also hashed as it is indexed, and the page reads the images that it shows.
    for kind, least in (("read", 1), ("hashed", 1 + ("packed" in form))):
        now, earlier = (
            sorted(n for line, n in counts.items() if line.startswith(kind))
            for counts in (after, before)
        )
        assert len(now) == 48
        assert now[23] == least < earlier[0]


def test_the_shards_serve_the_next_model(cli, predict, pets, save_clip, monkeypatch):
    assert "Copied 48 images" in cli("predict", "--config", "pets.yaml", *WORKERS).err
    shards = sorted(Path("cache/shards").rglob("*.tar"))
    assert len(shards) == 2  # one of each worker
    assert not [*Path("cache").rglob("*.partial")]
    other = ("--model.name", save_clip(seed=1))
    expected = predict(*other, "--cache_dir", "plain")
    for module in (first_reading, packing):
        monkeypatch.delattr(module, "read_file")
    assert_frame_equal(predict(*other, *WORKERS), expected, atol=1e-3)
    assert sorted(Path("cache/shards").rglob("*.tar")) == shards


def test_moved_images_are_not_encoded_again(predict, draw, encoded):
    predict(*WORKERS)
    shutil.move("pets", "moved")
    draw(99).save("moved/test.0.png")
    encoded.clear()
    predict(*WORKERS, "--data.root", "moved")
    assert sum(encoded) == 1


def test_a_copy_of_a_test_image_still_leaves_the_pool(cli, pets):
    shutil.copy("pets/test.0.png", "pets/train.0.png")
    run = cli("predict", "--config", "pets.yaml", *WORKERS)
    assert run.error is None
    assert "'train.0.png' in train and 'test.0.png' in test" in run.err


def test_unreadable_images_are_named(cli, predict, encoded):
    Path("pets/test.3.png").write_bytes(b"no picture")
    assert "'test.3.png'" in cli("predict", "--config", "pets.yaml", *WORKERS).error
    assert sum(encoded) == 47
    assert len(predict(*WORKERS, "--data.skip_unreadable", "true")) == 15


@pytest.mark.parametrize("has_splits", [True, False])
def test_a_mistake_in_the_rows_still_stops_the_run_before_encoding(cli, pets, encoded, has_splits):
    pets.drop(columns=[] if has_splits else "split").to_csv("pets/metadata.csv", index=False)
    run = cli("predict", "--config", "pets.yaml", *WORKERS, "--decisions.max_error", 0.01)
    assert "too few images" in run.error
    assert not encoded


def test_a_fault_leaves_no_half_shard_and_the_next_run_finishes(cli, predict, monkeypatch):
    expected, add = predict("--cache_dir", "plain"), packing.Packer.add

    def add_or_fail(packer, *image):
        if len(packer.rows) == 12:
            raise OSError(28, "No space left on device")
        add(packer, *image)

    with monkeypatch.context() as patch:
        patch.setattr(packing.Packer, "add", add_or_fail)
        assert "the disk is full" in cli("predict", "--config", "pets.yaml", *WORKERS).error
    assert not [*Path("cache/shards").rglob("*.tar")]
    assert_frame_equal(predict(*WORKERS), expected, atol=1e-3)


@pytest.mark.parametrize("flags", [(), WORKERS])
def test_the_half_shards_of_a_killed_run_are_removed(predict, flags):
    predict(*flags)
    folder = next(Path("cache/shards").rglob("*.tar")).parent
    (left := folder / f".{'0' * 32}.partial").write_bytes(b"half a shard")
    predict(*flags)
    assert not left.exists()


def test_missing_files_are_not_new_on_each_run(predict, monkeypatch):
    flags = *WORKERS, "--data.skip_unreadable", "true"
    for number in range(6):
        Path(f"pets/test.{number}.png").unlink()
    expected = predict(*flags)
    monkeypatch.delattr(first_reading.FirstReading, "__init__")
    assert_frame_equal(predict(*flags), expected)


def test_a_mistake_about_captions_stops_the_run_before_encoding(cli, pets, encoded):
    flags = "--methods", "blip_clip_image", "--blip.model", "./nowhere"
    assert "nowhere" in cli("predict", "--config", "pets.yaml", *WORKERS, *flags).error
    assert not encoded


def test_a_run_that_waits_for_another_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr(digests, "SILENT_SECONDS", 0.01)
    told, entered = threading.Event(), threading.Event()
    monkeypatch.setattr(digests.log, "info", lambda text: "Waiting" in text and told.set())

    def second():
        with digests.source_lock("pets", tmp_path):
            entered.set()

    with digests.source_lock("pets", tmp_path):
        assert not told.is_set()
        threading.Thread(target=second).start()
        assert told.wait(30)
        assert not entered.is_set()
    assert entered.wait(30)


@pytest.mark.parametrize("launcher", ["lightning", "torchrun"])
def test_each_rank_packs_its_own_share(predict, start, launcher):
    expected = predict("--cache_dir", "plain")
    before, after = (), ("--trainer.devices", 2)
    if launcher == "torchrun":
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        node = ("--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}")
        before, after = ("-m", "torch.distributed.run", *node), ()
    words = ("-m", "lightning_clip", "predict", "--config", "pets.yaml", "--output_dir", "ranks")
    process = start(*before, *words, *WORKERS, *after)
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 0, output
    assert "Copied 48 images" in output
    assert len([*Path("cache/shards").rglob("*.tar")]) == 4
    found = pd.read_parquet("ranks/predictions.parquet").set_index("key").sort_index()
    assert_frame_equal(found, expected, atol=1e-3)
