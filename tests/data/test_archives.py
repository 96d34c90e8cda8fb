"""Zip and tar archives of folders."""

import gzip
import io
import os
import shutil
import stat
import tarfile
import zipfile
from types import SimpleNamespace

import pytest

from lightning_clip.cli import cache
from lightning_clip.data.archives import is_archive
from lightning_clip.data.sources.unlabelled import list_unlabelled
from lightning_clip.utils.errors import UserError

IMAGES = ["train/cat/1.jpg", "train/dog/1.jpg", "valid/dog/im.2.jpg", "test/cat/Größe 猫.jpg"]
FILES = {name: f"pixels of {name}" for name in IMAGES}
EXTRAS = {"README.dataset.txt": "x", "README.roboflow.txt": "x", "train/.DS_Store": "x"}


def zip_bytes(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, text in members.items():
            zipped.writestr(name, text)
    return buffer.getvalue()


def inside(folder, members):
    return {folder + name: text for name, text in members.items()}


def write_folder(folder, members):
    for name, text in members.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")


@pytest.fixture
def archive(tmp_path, tar_bytes):
    def archive(members, name="pets.zip"):
        mode = "w" if name.endswith(".tar") else "w:gz"
        content = tar_bytes(members, mode) if ".t" in name else zip_bytes(members)
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return archive


@pytest.mark.parametrize("name", ["pets.zip", "PETS.ZIP", "download", "pets.tgz", "pets.tar"])
@pytest.mark.parametrize("wrapper", ["", "./", "archive/pets/"])
def test_an_archive_gives_what_its_folder_does(
    name, wrapper, archive, root, load, named, contents, notes, tmp_path
):
    write_folder(root, FILES)
    junk = {"__MACOSX/train/cat/._1.jpg": "x", "LICENSE": "x"}
    path = archive(inside(wrapper, FILES | EXTRAS) | junk, name)
    dataset = load(path)
    assert named(dataset) == named(load(root))
    assert contents(dataset.table) == {key: text.encode() for key, text in FILES.items()}
    assert "WARNING" not in notes.text
    assert list_unlabelled([path], tmp_path / "cache")["key"].tolist() == sorted(FILES)


@pytest.mark.parametrize("form", ["zip", "gztar", "xztar"])
def test_roboflows_tables_of_classes(form, root, load, named, tmp_path):
    table = "filename, cat, dog\n{0}1.jpg, 1, 0\n{0}2.jpg, 0, 1\n"
    for split in ("train", "valid", "test"):
        images = {f"{split}{number}.jpg": split + number for number in "12"}
        write_folder(root / split, images | {"_classes.csv": table.format(split)})
    found = named(load(shutil.make_archive(tmp_path / "pets", form, root)))
    assert found["valid/valid2.jpg"] == ("dog", None, "val")
    assert len(found) == 6


def test_a_table_inside_beside_or_chosen_within(archive, load, named, tmp_path):
    images = {"images/a.jpg": "a", "images/b.jpg": "b"}
    table = "file,label,split\n{0}a.jpg,cat,test\n{0}b.jpg,dog,test\n"
    path = archive(inside("top/", images | {"metadata.csv": table.format("images/")}))
    assert named(load(path))["images/b.jpg"] == ("dog", None, "test")
    for start in ("", "images/"):
        (tmp_path / "own.csv").write_text(table.format(start))
        found = named(load(archive(images), metadata=str(tmp_path / "own.csv")))
        assert found[f"{start}b.jpg"] == ("dog", None, "test")
    path = archive({"a.csv": table.format(""), "inner.zip": zip_bytes(images), "x/y.jpg": "y"})
    assert len(load(path / "inner.zip/images", metadata=str(path / "a.csv")).table) == 2


def test_a_wrapping_train_folder_is_no_split(archive, load):
    path = archive({f"train/{kind}/{n}.jpg": kind + n for kind in ("cat", "dog") for n in "123"})
    assert "test" in set(load(path).table["split"])


def test_one_part_of_an_archive_and_a_pattern_of_archives(archive, load, tmp_path):
    path = archive(inside("one/one/", FILES) | {"two/a.jpg": "a"})
    assert set(load(path / "one").table["key"]) == set(FILES)
    archive({"b.jpg": "b"}, "more.zip")
    assert len(list_unlabelled([tmp_path / "*.zip"], tmp_path / "cache")) == len(FILES) + 2


def test_a_folder_of_archives_says_to_name_one(archive, load, tmp_path):
    archive(FILES, "pets.tar.gz")
    with pytest.raises(UserError, match=r"Add one to the path, as in .*/pets\.tar\.gz"):
        load(tmp_path)
    with pytest.raises(UserError, match=r"^outer\.zip holds the archives 'a\.zip', 'b\.zip'"):
        load(archive({"a.zip": zip_bytes(FILES), "b.zip": zip_bytes(FILES)}, "outer.zip"))


def test_names_as_macos_and_powershell_write_them(load, tmp_path):
    name = "test/cat/猫.jpg".encode()
    content = zip_bytes({"test/cat/XXX.jpg": "a", "test\\dog\\b.jpg": "b"})
    (tmp_path / "pets.zip").write_bytes(content.replace(b"test/cat/XXX.jpg", name))
    assert load(tmp_path / "pets.zip").table["key"].tolist() == [name.decode(), "test/dog/b.jpg"]


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        (["a.jpg", "a.cls", "b.jpg", "b.cls"], False),
        (["x/", "x/b.jpg", "y/a.jpg", "y/a.cls", "x/b.cls"], False),
        (["x/", "x/a.jpg", "x/a.json:label"], False),
        (["a.jpg", "a.txt", "a.json:url", "b.jpg", "b.json:url"], False),
        (["x/a.jpg", "x/a.json:url", "y/b.jpg", "y/b.json:url"], False),
        (["a.jpg", "b.jpg"], False),
        ([], False),
        (["cat/a.jpg", "dog/b.jpg"], True),
        (["photos/", "photos/a.jpg"], True),
        (["cat/", "cat/a.jpg", "cat/a.json:shapes", "cat/b.jpg", "cat/b.txt"], True),
        (["cat.1.jpg", "cat.2.jpg"], True),
        (["a.jpg", "a.txt", "metadata.csv"], True),
        ([*(f"{number}.jpg" for number in range(2500)), "labels.csv"], True),
        (["0.tar", "1.tar"], True),
    ],
    ids=lambda value: " ".join(value[-3:]) if isinstance(value, list) else None,
)
def test_a_tar_is_told_from_a_shard(members, expected, tmp_path):
    with tarfile.open(tmp_path / "x.tar", "w") as tar:
        for name, _, field in (member.partition(":") for member in members):
            header, content = tarfile.TarInfo(name), f'{{"{field}": 0}}'.encode()
            header.type, header.size = (
                (tarfile.DIRTYPE, 0) if name[-1] == "/" else (tarfile.REGTYPE, len(content))
            )
            tar.addfile(header, io.BytesIO(content))
    assert is_archive(tmp_path / "x.tar", tmp_path / "cache") is expected


def test_a_table_of_keys_makes_bare_images_a_shard(archive, load, tmp_path):
    (tmp_path / "own.csv").write_text("key,label,split\nx/a,cat,test\ny/b,dog,test\n")
    path = archive({"x/a.jpg": "a", "y/b.jpg": "b"}, "0.tar")
    assert load(path, metadata=str(tmp_path / "own.csv")).table["key"].tolist() == ["x/a", "y/b"]


def test_it_is_unpacked_once_for_each_version(archive, load, contents, monkeypatch):
    path = archive(FILES)
    load(path)
    before = path.stat()
    archive(FILES | {IMAGES[0]: FILES[IMAGES[0]].upper()})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert contents(load(path).table)[IMAGES[0]] == b"PIXELS OF TRAIN/CAT/1.JPG"
    monkeypatch.delattr(zipfile, "ZipFile")
    assert len(load(path).table) == len(FILES)


def test_a_changed_copy_is_neither_used_nor_cleared(archive, load, configure, contents, tmp_path):
    path = archive(FILES)
    load(path)
    (edited,) = (tmp_path / "cache").rglob("im.2.jpg")
    edited.write_text("mine")
    assert contents(load(path).table)[IMAGES[2]] == FILES[IMAGES[2]].encode()
    assert not list((tmp_path / "cache").rglob("*.tar"))  # our copy is not copied again
    cache.run(configure(), [])
    assert list((tmp_path / "cache").rglob("im.2.jpg")) == [edited]


@pytest.mark.parametrize("name", ["pets.zip", "pets.tar.gz", "ds/a1B2"])
def test_by_url(name, archive, server, load):
    server.token, url = "?key=secret", f"{server.url}/{name}?key=secret"
    for files in (FILES, FILES | {"test/dog/new.jpg": "new"}):
        server.files[name] = archive(files, name.replace("/", "")).read_bytes()
        for _ in range(2):
            assert set(load(url).table["key"]) == set(files)
    server.is_down = True
    dataset = load(url)
    assert "test/dog/new.jpg" in set(dataset.table["key"])
    assert (server.sent, dataset.source) == ([name] * 2, name.rpartition("/")[2])


def test_messages_name_the_archive_and_not_the_cache(archive, load, notes):
    with pytest.raises(UserError, match=r"^pets\.zip/metadata\.csv: row 2 names no file"):
        load(archive({"metadata.csv": "file,label\n,cat\n"}))
    assert load(archive(FILES | {"stray.jpg": "x"})).source == "pets.zip"
    assert " pets.zip: 1 left out" in notes.text


@pytest.mark.parametrize("name", ["pets.zip", "pets.tar.gz", "pets.tar"])
def test_damage_is_one_line_and_leaves_nothing(name, archive, load, contents, tmp_path):
    path = archive(FILES, name)
    whole = path.read_bytes()
    end = len(whole.rstrip(b"\0")) if name == "pets.tar" else len(whole)
    for length in range(1, end, end // 23):
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match=rf"^[^\n]*/{name}[^\n]* again[^\n]*$"):
            load(path)
    assert not list(tmp_path.rglob("*.jpg"))


def test_a_changed_byte_names_its_member(archive, load):
    path = archive({})
    with zipfile.ZipFile(path, "w") as stored:
        stored.writestr("cat/a.jpg", "pixels")
    path.write_bytes(path.read_bytes().replace(b"pixels", b"pixelz"))
    with pytest.raises(UserError, match=r"pets\.zip cannot be unpacked: Bad CRC.*cat/a\.jpg"):
        load(path)


def test_a_corrupt_header_does_not_end_a_tar_in_silence(tar_bytes, load, tmp_path):
    content = tar_bytes(FILES).replace(b"valid/dog", b"valid/dug", 1)
    (tmp_path / "pets.tgz").write_bytes(gzip.compress(content))
    with pytest.raises(UserError, match="corrupt header"):
        load(tmp_path / "pets.tgz")


def test_a_password(archive, load):
    path = archive({"a.jpg": "a"})
    content = bytearray(path.read_bytes())
    content[content.index(b"PK\x01\x02") + 8] |= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match="needs a password"):
        load(path)


@pytest.mark.parametrize("name", ["pets.zip", "pets.tgz"])
def test_no_member_lands_outside(name, archive, load, tmp_path):
    for escaping in ("../escaped.jpg", "a/../../escaped.jpg", str(tmp_path / "escaped.jpg")):
        with pytest.raises(UserError, match="outside the destination"):
            load(archive(FILES | {escaping: "x"}, name))
    assert not list(tmp_path.rglob("*.jpg"))


def test_an_archive_that_would_fill_the_disk(archive, load, monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**5))
    with pytest.raises(UserError, match=r"pets\.zip .* No space left"):
        load(archive(FILES | {"zeros.jpg": "\0" * 10**6}))
    assert not list(tmp_path.rglob("*.jpg"))


def test_links_are_followed_within_the_archive_alone(root, load, contents, tmp_path):
    write_folder(root, {"test/cat/a.jpg": "a", "test/dog/b.jpg": "b"})
    (root / "test/dog/soft.jpg").symlink_to("../cat/a.jpg")
    (root / "test/dog/hard.jpg").hardlink_to(root / "test/dog/b.jpg")
    found = contents(load(shutil.make_archive(tmp_path / "pets", "gztar", root)).table)
    assert (found["test/dog/soft.jpg"], found["test/dog/hard.jpg"]) == (b"a", b"b")

    link = zipfile.ZipInfo("test/dog/out.jpg")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    (tmp_path / "pets.zip").write_bytes(zip_bytes(FILES | {link: str(root / "test/cat/a.jpg")}))
    with pytest.raises(UserError, match=r"out\.jpg' is a link to no file in it"):
        load(tmp_path / "pets.zip")
