import os
import sys
from pathlib import Path
from unicodedata import normalize

import pytest

from lightning_clip.data.unlabelled import load_unlabelled
from lightning_clip.errors import UserError


def test_split_and_class_folders(root, touch, load, named, notes):
    touch(root, "train/cat/a.jpg", "Valid/dog/deep/b.PNG", "test/dog/c.webp", "test/d.jpg")
    touch(root, "train/cat/._a.jpg", "train/cat/notes.txt", "test/dog/e.heic", "spare/f.jpg")
    assert named(load(root)) == {
        "train/cat/a.jpg": ("cat", None, "train"),
        "Valid/dog/deep/b.PNG": ("dog", None, "val"),
        "test/dog/c.webp": ("dog", None, "test"),
        "test/d.jpg": (None, None, "test"),
    }
    assert "spare/f.jpg" in notes.text
    assert ".heic" in notes.text


def test_class_folders_go_by_name_not_by_order(root, touch, load):
    touch(root, "cat/a.jpg", "dog/b.jpg")
    assert load(root, {"classes": ["dog", "cat"]}).table["label"].tolist() == [1, 0]
    with pytest.raises(UserError, match="unknown label 'cat'"):
        load(root, {"classes": ["dog", "kitten"]})


def test_linked_folders_are_followed_but_not_in_circles(root, touch, load, tmp_path):
    touch(tmp_path, "images/cat/a.jpg", "elsewhere/b.jpg")
    (root / "dog").symlink_to(tmp_path / "elsewhere")
    (root / "cat" / "loop").symlink_to(root)
    assert load(root).table["key"].tolist() == ["cat/a.jpg", "dog/b.jpg"]


def test_an_archive_beside_the_images_is_not_taken_for_a_shard(listed, touch, load):
    root = listed("file,label", "a.jpg,cat", "b.jpg,dog")
    touch(root, "backup.tar")
    assert load(root).table["key"].tolist() == ["a.jpg", "b.jpg"]
    assert load_unlabelled([str(root)], root.parent)["key"].tolist() == ["a.jpg", "b.jpg"]


def test_wrong_roots_say_what_is_expected(root, touch, load):
    touch(root, "a.jpg")
    for location, message in [
        (None, "Set data.root"),
        (root, r"no metadata\.csv"),
        (root / "absent", "no such file or folder"),
        (root / "a.jpg", r"neither a folder nor \.tar shards"),
    ]:
        with pytest.raises(UserError, match=message):
            load(location)


def test_classify_lists_a_folder_under_the_keys_of_predict(root, touch, load, tmp_path):
    touch(root, "train/cat/a.v2.jpg", "test/dog/b.png")
    expected = load(root).table[["key", "_path"]]
    assert load_unlabelled([str(root)], tmp_path).equals(expected)


def test_classify_mixes_files_patterns_and_shards(root, touch, write_shard, tmp_path):
    touch(root, "x[1]/a.jpg", "x[1]/b.jpg", "y/a.jpg", "scan")
    write_shard("shards/0.tar", {"s": {}})
    locations = ["x[1]/*.jpg", "y", "y/a.jpg", "scan", "shards"]
    table = load_unlabelled([str(root / name) for name in locations], tmp_path / "cache")
    assert table["key"].tolist() == [f"{root}/x[1]/a.jpg", "b.jpg", f"{root}/y/a.jpg", "scan", "s"]
    assert table["_path"].isna().tolist() == table["_shard"].notna().tolist() == [0, 0, 0, 0, 1]


def test_classify_refuses_a_folder_without_images(root, tmp_path):
    with pytest.raises(UserError, match="holds no images"):
        load_unlabelled([str(root)], tmp_path)


def test_a_class_may_be_called_train(root, touch, load):
    touch(root, "bus/a.jpg", "train/b.jpg")
    dataset = load(root)
    assert (dataset.task.classes, dataset.table["label"].tolist()) == (["bus", "train"], [0, 1])


def test_a_named_file_keeps_its_name_as_its_key(root, touch, monkeypatch):
    touch(root, "blobs/0a1b", "~draft.jpg")
    (root / "rex.jpg").symlink_to("blobs/0a1b")
    monkeypatch.chdir(root)
    names = ["rex.jpg", "~draft.jpg"]
    assert load_unlabelled(names, root.parent)["key"].tolist() == names


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
@pytest.mark.parametrize("location", [".", "*.jpg"])
def test_a_name_that_is_not_text_is_refused(location, root, touch):
    touch(root, os.fsdecode(b"caf\xe9.jpg"))
    with pytest.raises(UserError, match="not UTF-8"):
        load_unlabelled([str(root / location)], root.parent)


@pytest.mark.parametrize(("on_disk", "in_table"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_accents_may_be_spelled_otherwise_than_on_disk(root, touch, load, on_disk, in_table):
    names = [normalize(on_disk, name) for name in ("é.jpg", "ü.jpg", "c.jpg")]
    touch(root, *names)
    rows = "file,label\né.jpg,cat\nü.jpg,dog\nc.jpg,dog\n"
    (root / "metadata.csv").write_text(normalize(in_table, rows), "utf-8")
    table = load(root).table
    assert [Path(path).is_file() for path in table["_path"]] == [True] * 3
    assert table["key"][0] == normalize(in_table, "é.jpg"), "so that results join to the table"
