"""Damage to the cache is noticed and mended, and clearing it takes only what is ours."""

import gzip
import io
import tarfile
from pathlib import Path

import pyarrow as pa
import pytest
import xxhash

from lightning_clip.data.shards.index import addresses, index_shard, read_image
from lightning_clip.data.sources.known.demo import draw_demo
from lightning_clip.utils.cache import Cache, read_entry, write_entry
from lightning_clip.utils.digests import digest_file

CACHE = Path("cache")


def flipped(data, position, bit):
    return data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :]


def test_no_flipped_bit_in_a_files_note_is_trusted():
    weights = Path("weights")
    weights.write_bytes(b"numbers")
    digest_file(weights, CACHE)
    (note,) = (path for path in CACHE.rglob("*") if path.is_file())
    intact = note.read_bytes()
    for position in range(len(intact)):
        note.write_bytes(flipped(intact, position, position % 8))
        assert digest_file(weights, CACHE) == xxhash.xxh3_128_hexdigest(b"numbers")


def test_no_flipped_bit_in_the_headers_of_an_index_is_trusted():
    table = pa.table({"key": ["a", "b", "c"], "_digest": [letter * 32 for letter in "xyz"]})
    entry = Path("index.parquet")
    write_entry(entry, table)
    intact = entry.read_bytes()
    for position in range(100):  # the first column, and the second's header
        for bit in range(8):
            entry.write_bytes(flipped(intact, position, bit))
            found = read_entry(entry, table.column_names)
            assert found is None or found.to_pydict() == table.to_pydict()


@pytest.mark.parametrize("suffix", [".tar", ".digest"])
def test_a_damaged_copy_of_a_compressed_shard_is_made_again(suffix):
    buffer, member = io.BytesIO(), tarfile.TarInfo("a.jpg")
    member.size = 6
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        tar.addfile(member, io.BytesIO(b"pixels"))
    shard = Path("0.tar.gz").resolve()
    shard.write_bytes(gzip.compress(buffer.getvalue()))
    index_shard(shard, CACHE)
    (path,) = CACHE.rglob(f"*{suffix}")
    path.write_bytes(flipped(path.read_bytes(), 512 if suffix == ".tar" else 0, 0))
    assert read_image(addresses(index_shard(shard, CACHE))[0]) == b"pixels"


def test_clearing_leaves_what_a_user_put_inside_the_cache(cli, monkeypatch):
    monkeypatch.setattr("lightning_clip.data.sources.known.demo.COUNTS", {"test": (1, 1)})
    cache = Cache(CACHE, "captions", {})
    cache.append(["a"], ["a cat"])
    backup = cache.folder.parent.with_name("lightning_clip.v1.backup") / f"{'0' * 32}.parquet"
    backup.parent.mkdir()
    demo = draw_demo(CACHE)
    mine = [cache.folder / "notes.txt", backup, demo / "metadata.csv"]
    for path in mine:
        path.write_text("mine")
    assert "notes.txt" in cli("cache", "--clear").err
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert len(list(demo.glob("*.jpg"))) == 4
    assert cache.missing(["a"]).all()

    untouched = draw_demo(Path("other"))
    assert cli("cache", "--clear", "--cache_dir", "other").err == ""
    assert not untouched.parent.exists()
