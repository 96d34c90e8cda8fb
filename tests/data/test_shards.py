import gzip
import io
import os
import tarfile
from itertools import count

import pytest
import webdataset

from lightning_clip.data.shards import write
from lightning_clip.data.shards.index import addresses, index_shard, read_image
from lightning_clip.utils.errors import UserError

MEMBERS = [(f"{i}.{kind}", f"{i}".encode() * 300) for i in range(4) for kind in ("jpg", "cls")]


def archive(members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as tar:
        for name, data in members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return file.getvalue()


@pytest.fixture
def index(tmp_path):
    numbers = count()

    def index(data, suffix=".tar"):
        path = tmp_path / f"shard-{next(numbers)}{suffix}"
        path.write_bytes(data)
        return index_shard(path, tmp_path / "cache")

    return index


def images(table):
    return dict(zip(table["key"], map(read_image, addresses(table)), strict=True))


def test_images_come_back_under_their_keys(index):
    long = "dossier.été/" + "x" * 200
    members = [("./a.JPG", b"1"), ("s1.input.jpg", b"22"), (f"{long}.png", b"3" * 512)]
    members += [("d/._b.jpg", b"resource fork"), (".DS_Store", b"")]
    expected = {"a": b"1", "s1": b"22", long: b"3" * 512}
    assert images(index(archive(members))) == expected
    assert images(index(gzip.compress(archive(members)), ".tar.gz")) == expected


@pytest.mark.parametrize("length", range(0, 9 * 1024, 256))
def test_every_cut_is_noticed(index, length):
    with pytest.raises(UserError, match=r"shard-0\.tar: the shard is damaged"):
        index(archive(MEMBERS)[:length])


@pytest.mark.parametrize("header", range(8))
def test_every_corrupt_header_is_noticed(index, header):
    data = bytearray(archive(MEMBERS))
    data[header * 1024] ^= 1
    with pytest.raises(UserError, match=r"shard-0\.tar"):
        index(bytes(data))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (archive(MEMBERS) * 2, "second archive"),
        (archive([("im.1.jpg", b"1"), ("im.2.jpg", b"2")]), "'1.jpg', '2.jpg'"),
        (archive([("a.jpg", b"1"), ("a.jpg", b"2")]), "'a.jpg' occurs twice"),
        (archive([("a.pkl", b"1")]), "needs one image"),
        (archive([("a.jpg", b"1"), ("a.json", bytes(2**24 + 1))]), "limit of 16 MiB"),
    ],
    ids=["joined", "two_images", "repeated", "no_image", "huge_member"],
)
def test_what_webdataset_would_misread_is_refused(index, data, message):
    with pytest.raises(UserError, match=message):
        index(data)


def test_an_empty_shard_is_reported(index, notes):
    assert index(archive([])).empty
    assert "holds no samples" in notes.text


def test_an_unchanged_shard_is_not_read_again(index, tmp_path, monkeypatch):
    first = index(archive(MEMBERS))
    monkeypatch.delattr(tarfile, "open")
    assert index_shard(tmp_path / "shard-0.tar", tmp_path / "cache").equals(first)


def test_a_shard_that_changes_while_in_use_is_not_misread(index, tmp_path):
    table = index(archive(MEMBERS))
    (tmp_path / "shard-0.tar").write_bytes(archive(MEMBERS[2:]))
    with pytest.raises(UserError, match="changed"):
        images(table)


def test_written_shards_are_plain_webdataset(tmp_path, monkeypatch):
    monkeypatch.setattr(write, "SHARD_SAMPLES", 3)
    samples = [{"__key__": str(i), "jpg": os.urandom(700)} for i in range(6)]
    counts = write.write_shards(samples, (tmp_path / f"{i}.tar" for i in count()))
    assert list(counts.values()) == [3, 3]
    read = webdataset.WebDataset([str(path) for path in counts], shardshuffle=False)
    assert [{name: sample[name] for name in ("__key__", "jpg")} for sample in read] == samples


def test_a_header_past_the_limit_is_not_read(index):
    header = tarfile.TarInfo("a")
    header.type, header.size = tarfile.XHDTYPE, 2**32
    refusal = "claims 4,294,967,296 bytes|damaged .empty header"  # newer Pythons read it in parts
    with pytest.raises(UserError, match=refusal):
        index(header.tobuf(tarfile.GNU_FORMAT))
