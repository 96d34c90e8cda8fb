import traceback
from pathlib import Path

import fsspec
import pytest

from lightning_clip.utils.errors import UserError

PETS = {"classes": ["cat", "dog"]}
EXPECTED = {"a": ("cat", None, "test"), "b": ("dog", None, "test")}


@pytest.fixture
def url(server, shard_bytes):
    server.files["pets/test/0.tar"] = shard_bytes({"a": {"cls": 0}})
    server.files["pets/test/1.tar"] = shard_bytes({"b": {"cls": 1}})
    return f"{server.url}/pets/test/{{0..1}}.tar"


def test_shards_are_fetched_once_and_serve_offline(server, url, load, named, notes):
    assert named(load(url, PETS)) == named(load(url, PETS)) == EXPECTED
    assert server.sent == ["pets/test/0.tar", "pets/test/1.tar"]
    server.is_down = True
    assert named(load(url, PETS)) == EXPECTED
    assert "last copy" in notes.text
    with pytest.raises(UserError, match="Check the connection"):
        load(url.replace("0..1", "0..2"), PETS)


@pytest.mark.parametrize("sends_etag", [True, False])
def test_a_changed_shard_of_the_same_size_is_seen(sends_etag, server, url, load, shard_bytes):
    server.sends_etag = sends_etag
    load(url, PETS)
    server.files["pets/test/1.tar"] = shard_bytes({"c": {"cls": 1}})
    assert load(url, PETS).table["key"].tolist() == ["a", "c"]


def test_a_drop_mid_shard_is_retried(server, url, load, named):
    server.drops = 2
    assert named(load(url, PETS)) == EXPECTED


def test_endless_drops_leave_the_old_copy_whole_and_unused(server, url, load):
    before = load(url, PETS).table["_shard"][1]
    whole = server.files["pets/test/1.tar"]
    server.files["pets/test/1.tar"], server.drops = whole + bytes(512), 99
    with pytest.raises(UserError, match=r"1\.tar.*4 attempts"):
        load(url, PETS)
    assert Path(before).read_bytes() == whole


def test_no_damaged_copy_or_note_is_trusted(server, url, load, named, tmp_path):
    server.files["pets/classnames.txt"] = b"cat\ndog"
    load(url)
    files = [path for path in (tmp_path / "cache/remote").rglob("*") if path.is_file()]
    assert len(files) == 7  # three copies, a note for each, and the location's
    for path in files:
        content = bytearray(path.read_bytes())
        content[content.find(b"pixels") if path.suffix == ".tar" else 5] ^= 1
        path.write_bytes(content)
        server.is_down = True
        with pytest.raises(UserError, match="Cannot fetch"):
            load(url)
        server.is_down = False
        found = load(url)
        assert named(found) == EXPECTED
        assert Path(found.table["_shard"][0]).read_bytes() == server.files["pets/test/0.tar"]


def test_a_folder_url_is_read_through_its_sidecars(server, url, load, named):
    with pytest.raises(UserError, match="cannot be searched"):
        load(f"{server.url}/pets")
    server.files |= {"pets/test/nshards.txt": b"2", "pets/classnames.txt": b"cat\ndog"}
    assert named(load(f"{server.url}/pets/")) == named(load(url)) == EXPECTED


def test_a_remote_table(server, url, load):
    server.files["labels.csv"] = b"key,label\na,y\nb,x"
    assert load(url, metadata=f"{server.url}/labels.csv").table["label"].tolist() == [1, 0]


def test_secrets_reach_the_server_and_nothing_else(server, url, load, tmp_path, notes):
    signed = url.replace("://", "://me:hunter2@") + "?sig="
    for token in ("hunter2", "hunter2%2Frenewed"):
        server.token = token
        table = load(signed + token, PETS).table
    assert len(server.sent) == 2
    server.token = "other"
    with pytest.raises(UserError, match=r"0\.tar \(HTTP status 403\)") as error:
        load(signed + token, PETS)
    stored = [f"{path}{path.is_file() and path.read_bytes()}" for path in tmp_path.rglob("*")]
    shown = [*traceback.format_exception(error.value), notes.text, table.to_csv()]
    assert "hunter2" not in "".join(stored + shown)


def test_a_missing_shard_is_an_error_even_with_a_copy(server, url, load):
    load(url, PETS)
    del server.files["pets/test/1.tar"]
    with pytest.raises(UserError, match=r"1\.tar \(HTTP status 404\)"):
        load(url, PETS)


@pytest.mark.parametrize("tail", ["", "/test/*.tar", "/*/{0,1}.tar"])
def test_an_object_store_is_searched(tail, shard_bytes, load, named, tmp_path):
    bucket = f"memory://{tmp_path.name}"
    for number, key in enumerate("ab"):
        shard = shard_bytes({key: {"cls": number}})
        fsspec.filesystem("memory").pipe(f"{bucket}/test/{number}.tar", shard)
    assert named(load(bucket + tail, PETS)) == EXPECTED


def test_an_unknown_scheme_is_named(load):
    with pytest.raises(UserError, match="Protocol not known: nope"):
        load("nope://bucket/0.tar")


@pytest.mark.parametrize("tail", ["", "/part#?.tar"])
def test_marks_in_an_objects_name_lose_no_shard(tail, shard_bytes, load, tmp_path):
    folder = f"memory://{tmp_path.name}"
    for n in "01":
        fsspec.filesystem("memory").pipe(f"{folder}/part#{n}.tar", shard_bytes({n: {"cls": n}}))
    assert load(folder + tail).table["key"].tolist() == ["0", "1"]


def test_a_malformed_url_is_a_users_mistake(load):
    with pytest.raises(UserError, match="malformed"):
        load("http://[127.0.0.1/0.tar")
