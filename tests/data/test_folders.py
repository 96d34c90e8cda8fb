import os
import sys
from pathlib import Path
from unicodedata import normalize

import pytest
from PIL import Image

from lightning_clip.data.sources import read_listing
from lightning_clip.data.sources.unlabelled import list_unlabelled
from lightning_clip.utils.errors import UserError


def test_split_and_class_folders(root, touch, load, named, notes):
    touch(root, "train/cat/a.jpg", "Valid/dog/deep/b.PNG", "test/dog/c.webp", "test/d.jpg")
    touch(root, "train/cat/._a.jpg", "train/cat/notes.txt", "test/dog/e.nef", "spare/f.jpg")
    assert named(load(root)) == {
        "train/cat/a.jpg": ("cat", None, "train"),
        "Valid/dog/deep/b.PNG": ("dog", None, "val"),
        "test/dog/c.webp": ("dog", None, "test"),
        "test/d.jpg": (None, None, "test"),
    }
    assert "spare/f.jpg" in notes.text
    assert ".nef" in notes.text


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
    assert list_unlabelled([str(root)], root.parent)["key"].tolist() == ["a.jpg", "b.jpg"]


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
    assert list_unlabelled([str(root)], tmp_path).equals(expected)


def test_classify_mixes_files_patterns_and_shards(root, touch, write_shard, tmp_path):
    touch(root, "x[1]/a.jpg", "x[1]/b.jpg", "y/a.jpg", "scan")
    write_shard("shards/0.tar", {"s": {}})
    locations = ["x[1]/*.jpg", "y", "y/a.jpg", "scan", "shards"]
    table = list_unlabelled([str(root / name) for name in locations], tmp_path / "cache")
    assert table["key"].tolist() == [f"{root}/x[1]/a.jpg", "b.jpg", f"{root}/y/a.jpg", "scan", "s"]
    assert table["_path"].isna().tolist() == table["_shard"].notna().tolist() == [0, 0, 0, 0, 1]


def test_classify_refuses_a_folder_without_images(root, tmp_path):
    with pytest.raises(UserError, match="holds no images"):
        list_unlabelled([str(root)], tmp_path)


def test_a_class_may_be_called_train(root, touch, load):
    touch(root, "bus/a.jpg", "train/b.jpg")
    dataset = load(root)
    assert (dataset.task.classes, dataset.table["label"].tolist()) == (["bus", "train"], [0, 1])


def test_a_named_file_keeps_its_name_as_its_key(root, touch, monkeypatch):
    touch(root, "blobs/0a1b", "~draft.jpg")
    (root / "rex.jpg").symlink_to("blobs/0a1b")
    monkeypatch.chdir(root)
    names = ["rex.jpg", "~draft.jpg"]
    assert list_unlabelled(names, root.parent)["key"].tolist() == names


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
@pytest.mark.parametrize("location", [".", "*.jpg"])
def test_a_name_that_is_not_text_is_refused(location, root, touch):
    touch(root, os.fsdecode(b"caf\xe9.jpg"))
    with pytest.raises(UserError, match="not UTF-8"):
        list_unlabelled([str(root / location)], root.parent)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_such_a_name_can_be_left_out(listed, touch, configure):
    root = listed("file,label", "a.jpg,cat")
    touch(root, os.fsdecode(b"caf\xe9.jpg"))
    assert read_listing(configure(root)).left_out == {"not in the table": ["caf\\udce9.jpg"]}


@pytest.mark.parametrize(("on_disk", "in_table"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_accents_may_be_spelled_otherwise_than_on_disk(root, touch, load, on_disk, in_table):
    names = [normalize(on_disk, name) for name in ("é.jpg", "ü.jpg", "c.jpg")]
    touch(root, *names)
    rows = "file,label\né.jpg,cat\nü.jpg,dog\nc.jpg,dog\n"
    (root / "metadata.csv").write_text(normalize(in_table, rows), "utf-8")
    table = load(root).table
    assert [Path(path).is_file() for path in table["_path"]] == [True] * 3
    assert table["key"][0] == normalize(in_table, "é.jpg"), "so that results join to the table"


def test_our_results_and_the_folders_of_tools_are_no_classes(root, touch, load, notes):
    touch(root, "cat/a.jpg", "dog/b.jpg", "__MACOSX/cat/a.jpg", "wandb/run-1/media/c.png")
    touch(root, "runs/run/diagnose/diagnose.html", "runs/run/diagnose/pca.png")
    touch(root, "tried/sweep/sweep.json", "tried/sweep/curves.png", "tried/sweep/sweep.parquet")
    touch(root, "cache/datasets/lightning_clip.v1/demo/0.jpg", "env/pyvenv.cfg", "env/lib/d.png")
    (root / "runs/run/diagnose/diagnose.html").write_text('<meta name="format_version"')
    (root / "tried/sweep/sweep.json").write_text('{"format_version": 1,')
    assert load(root).task.classes == ["cat", "dog"]
    assert list_unlabelled([str(root)], root.parent)["key"].tolist() == ["cat/a.jpg", "dog/b.jpg"]
    assert "WARNING" not in notes.text


@pytest.mark.parametrize(
    "folders",
    [
        ("batch1", "batch2"),
        ("images", "masks"),
        ("train/images", "test/images"),
        ("HAM10000_images_part_1", "HAM10000_images_part_2"),
    ],
)
def test_folders_that_only_store_images_are_no_classes(folders, root, touch, load):
    touch(root, *(f"{folder}/a.jpg" for folder in folders))
    with pytest.raises(UserError, match="do not look like classes"):
        load(root)
    assert len(load(root, {"classes": [*{"images", *folders}]}).table) == 2


@pytest.mark.parametrize(
    ("train", "test"),
    [("training_set", "test_set"), ("seg_train/seg_train", "seg_test"), ("train/train", "test")],
)
def test_splits_as_kaggle_names_them(train, test, root, touch, load, named):
    wanted = {
        f"{folder}/{name}/a.jpg": (name, None, split)
        for split, folder in {"train": train, "test": test}.items()
        for name in ("bus", "train")
    }
    touch(root, *wanted, "seg_pred/seg_pred/a.jpg")
    dataset = load(root)
    assert named(dataset) == wanted
    assert [*dataset.left_out.values()] == [["seg_pred/seg_pred/a.jpg"]]


def test_such_folders_without_classes_in_common_are_refused_unless_listed(root, touch, load):
    touch(root, "test_tube/2023/a.jpg", "train_station/2023/a.jpg")
    with pytest.raises(UserError, match="look like splits"):
        load(root)
    touch(root, "test_tube/2024/a.jpg", "train_station/2024/a.jpg")
    table = load(root, {"classes": ["test_tube", "train_station"]}).table
    assert table["label"].tolist() == [0, 0, 1, 1]


def test_a_class_may_have_a_splits_word_in_it(root, touch, load):
    names = ["bullet_train", "cat", "dog", "hen", "test_tube"]
    touch(root, *(f"{name}/a.jpg" for name in names))
    assert load(root).task.classes == names


def test_one_such_folder_among_classes_is_named(root, touch, load, notes):
    touch(root, "cat/a.jpg", "dog/b.jpg", "thumbnails/a.jpg")
    load(root)
    assert "'thumbnails' is read as a class" in notes.text


def test_every_picture_is_read_or_counted(root, touch, configure, notes):
    read = ["cat/a.jpe", "cat/b.jp2", "cat/c.mpo", "dog/IMG.2024", "dog/d.tga", "dog/scan"]
    counted = ["cat/e.CR2", "cat/f.arw", "dog/IM0001", "dog/g.nii.gz"]
    touch(root, *read, *counted, "loose.jpg", "dog/README", "dog/notes.txt")
    for name in ("dog/IMG.2024", "dog/scan"):
        Image.new("RGB", (4, 4)).save(root / name, "JPEG")
    (root / "dog/IM0001").write_bytes(bytes(128) + b"SCAN")
    listing = read_listing(configure(root))
    assert listing.table["key"].tolist() == read
    assert listing.left_out == {
        "not in a format that can be read": counted,
        "not in a split's or class's folder": ["loose.jpg"],
    }
    for location, found, lost in [(root, 7, 4), (root / "cat/*", 3, 2)]:
        notes.clear()
        assert len(list_unlabelled([str(location)], root.parent)) == found
        assert f"{lost} left out (not in a format that can be read)" in notes.text


def test_images_that_the_table_does_not_list_are_counted(root, touch, configure, tmp_path):
    touch(root, "a.jpg", "b.jpg", "more/c.jpg", "d.nef")
    (tmp_path / "link").symlink_to(root)
    (root / "metadata.csv").write_text(f"file,label\na.jpg,cat\n{tmp_path}/link/b.jpg,dog")
    for config in (configure(root), configure(metadata=str(root / "metadata.csv"))):
        assert read_listing(config).left_out == {"not in the table": ["d.nef", "more/c.jpg"]}


def test_what_shards_leave_out_is_counted(root, touch, write_shard, configure):
    write_shard("0.tar", {"a": {}})
    touch(root, "preview.png")
    (root / "metadata.csv").write_text("key,label\na,cat\nb,dog")
    assert read_listing(configure(root)).left_out == {
        "a row that matches no sample": ["b"],
        "beside the shards, and not in one": ["preview.png"],
    }
