"""Parquet and Arrow datasets, as the library `datasets` itself writes them."""

import json
import random

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset
from datasets import Audio, ClassLabel, Dataset, DatasetDict, Features, Image, Value

from lightning_clip.data.load import listing_to_pack
from lightning_clip.data.shards.write import export
from lightning_clip.data.sources.unlabelled import list_unlabelled
from lightning_clip.utils.errors import UserError

PETS = ClassLabel(names=["dog", "cat"])


def cell(name):
    return {"bytes": f"pixels of {name}".encode(), "path": name}


def pets(*names, **columns):
    """Dogs and cats in turn. A further column is a pair of its feature and its values."""
    own = {"image": (Image(), list(map(cell, names))), "label": (PETS, [0, 1] * len(names))}
    columns = own | columns
    values = {name: values[: len(names)] for name, (_, values) in columns.items()}
    return Dataset.from_dict(values, Features({name: kind for name, (kind, _) in columns.items()}))


@pytest.fixture
def save(root):
    def save(name, dataset, **options):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        dataset.to_parquet(root / name, **options)
        return root / name

    return save


SPLITS = {"train": ["a.jpg", "b.jpg"], "validation": ["c.jpg"], "test": ["d.jpg", "e.jpg"]}
EXPECTED = {
    "a.jpg": ("dog", None, "train"),
    "b.jpg": ("cat", None, "train"),
    "c.jpg": ("dog", None, "val"),
    "d.jpg": ("dog", None, "test"),
    "e.jpg": ("cat", None, "test"),
}


@pytest.mark.parametrize(
    "layout",
    [
        "data/{}-00000-of-00001.parquet",
        "data/{}-00000-of-00001-5f3a9c.parquet",
        "default/{}/0000.parquet",
        "default/partial-{}/0000.parquet",
        "{}/part-0.parquet",
        "pets_{}.parquet",
        "save_to_disk",
    ],
)
def test_each_layout_gives_the_same_images(layout, root, save, load, named, contents):
    if layout == "save_to_disk":
        parts = DatasetDict({split: pets(*names) for split, names in SPLITS.items()})
        parts.save_to_disk(root, num_shards={"train": 2, "validation": 1, "test": 1})
        Dataset.load_from_disk(root / "test").flatten_indices()
        assert list(root.glob("test/cache-*.arrow"))
    else:
        for split, names in SPLITS.items():
            save(layout.format(split), pets(*names))
    dataset = load(root)
    assert named(dataset) == EXPECTED
    assert dataset.task.classes == ["dog", "cat"]
    assert contents(dataset.table) == {key: cell(key)["bytes"] for key in EXPECTED}
    assert not dataset.left_out


@pytest.mark.parametrize("name", ["valid", "dev", "val"])
def test_the_names_of_the_validation_split(name, root, save, load):
    save(f"{name}.parquet", pets("a.jpg", "b.jpg"))
    assert set(load(root, evaluate="val").table["split"]) == {"val"}


def test_train_alone_is_split_by_a_draw(root, save, load):
    save("data/train-00000-of-00001.parquet", pets(*"abcdefgh"))
    assert {"train", "test"} <= set(load(root).table["split"])


def test_a_file_a_pattern_and_one_splits_folder(root, save, load, named):
    for split, names in SPLITS.items():
        save(f"{split}/0.parquet", pets(*names))
    test = {key: row for key, row in EXPECTED.items() if row[2] == "test"}
    assert named(load(root / "test/0.parquet")) == named(load(root / "test")) == test
    assert named(load(root / "t*/*.parquet")).keys() == EXPECTED.keys() - {"c.jpg"}


def test_labels_attributes_and_blanks(save, load, named):
    columns = {
        "label": (ClassLabel(names=["none", "crack"]), [1, -1, 0]),
        "place": (ClassLabel(names=["out", "in"]), [None, 1, 0]),
        "camera": (Value("string"), ["x", "y", None]),
        "split": (Value("int64"), [2, 2, 2]),
    }
    path = save("test.parquet", pets("a", "b", "c", **columns))
    dataset = load(path, attribute_column="place")
    assert named(dataset) == {
        "a": ("crack", None, "test"),
        "b": (None, "in", "test"),
        "c": ("none", "out", "test"),
    }
    assert dataset.task.attributes == ["out", "in"]
    by_camera = load(path, {"classes": ["whole", "broken"]}, attribute_column="camera")
    assert named(by_camera)["a"] == ("broken", "x", "test")
    assert by_camera.table["place"].tolist() == ["", "in", "out"]
    assert load(path, attribute_column=["place", "camera"]).task.attributes == ["in, camera=y"]


def test_files_may_order_their_names_differently(root, save, load, named):
    save("train.parquet", pets("a", "b"))
    other = pets("c", "d").cast_column("label", ClassLabel(names=["cat", "fox"]))
    save("test.parquet", other)
    assert [row[0] for _, row in sorted(named(load(root)).items())] == ["dog", "cat", "cat", "fox"]


def test_two_classes_of_one_name_stay_apart(root, load):
    table = pets("a", "b").data.table  # older versions of datasets allowed it
    described = table.schema.metadata[b"huggingface"].replace(b'"dog", "cat"', b'"crane", "crane"')
    pq.write_table(table.replace_schema_metadata({"huggingface": described}), root / "test.parquet")
    dataset = load(root)
    assert dataset.table["label"].tolist() == [0, 1]
    assert [dataset.task.phrase(name) for name in dataset.task.classes] == ["crane"] * 2


def test_the_only_class_label_is_the_label(save, load, named):
    place = (ClassLabel(names=["out", "in"]), [1, 0])
    path = save("test.parquet", pets("a", "b", place=place).rename_column("label", "species"))
    assert named(load(path, attribute_column="place"))["a"] == ("dog", "in", "test")
    assert named(load(path, label_column="place"))["a"] == ("in", None, "test")
    with pytest.raises(UserError, match=r"'species', 'place'\. Set data\.label_column"):
        load(path)


def test_several_image_columns_ask_for_a_choice(save, load, contents):
    path = save("test.parquet", pets("a", "b", mask=(Image(), [cell("m"), cell("n")])))
    with pytest.raises(UserError, match=r"'image', 'mask'\. Set data\.file_column"):
        load(path)
    assert list(contents(load(path, file_column="mask").table)) == ["m", "n"]


def test_sound_is_not_taken_for_images(root, load):
    features = Features(audio=Audio())
    pq.write_table(pa.table({"audio": [cell("a.wav")]}, features.arrow_schema), root / "a.parquet")
    with pytest.raises(UserError, match="no column of images"):
        load(root / "a.parquet")


def test_a_saved_split_that_lost_its_only_file_is_named(root, load):
    DatasetDict({split: pets(*names) for split, names in SPLITS.items()}).save_to_disk(root)
    (root / "test/data-00000-of-00001.arrow").unlink()
    with pytest.raises(UserError, match="test lacks data-00000-of-00001"):
        load(root)


def test_parquet_of_other_programs(root, load, contents):
    pd.DataFrame({"jpg": [b"1", b"2"], "label": ["cat", "dog"]}).to_parquet(root / "test.parquet")
    assert contents(load(root).table) == {"test.parquet/0": b"1", "test.parquet/1": b"2"}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a/test-00000-of-00001", "b/test-00000-of-00001"], r"configs 'a', 'b'.*images/b\."),
        (["a/test/0000", "b/train/0000"], "configs 'a', 'b'"),
        (["id_test", "ood_test"], r"'id_test', 'ood_test'.* for test.*/id_test\*\.parquet"),
        (["art-00000-of-00001", "photo-00000-of-00001"], "splits 'art', 'photo'"),
        (["test-00000-of-00003", "test-00002-of-00003"], "lacks test-00001-of-00003"),
        (["test-00000-of-00001", "test-00000-of-00002"], "several saves"),
    ],
)
def test_a_folder_that_is_not_one_whole_dataset(names, message, root, save, load):
    for name in names:
        save(f"{name}.parquet", pets("a", "b"))
    with pytest.raises(UserError, match=message):
        load(root)
    assert (
        len(
            load(
                root / "**/*est*.parquet" if "test-" in names[0] else root / f"{names[0]}.parquet"
            ).table
        )
        >= 2
    )


def test_further_splits_are_counted_as_left_out(root, save, load):
    save("test-00000-of-00001.parquet", pets("a", "b"))
    save("extra-00000-of-00001.parquet", pets("c"))
    dataset = load(root)
    assert dataset.table["key"].tolist() == ["a", "b"]
    assert list(dataset.left_out.values()) == [["c"]]


def test_keys_are_file_names_where_those_tell_images_apart(save, load, contents):
    cells = [cell("1.jpg"), {"bytes": b"dog", "path": "1.jpg"}, cell("2.jpg"), cell(None), None]
    path = save("test.parquet", pets(*"abcde", image=(Image(), cells)))
    assert contents(load(path).table) == {
        "test.parquet/0": b"pixels of 1.jpg",
        "test.parquet/1": b"dog",
        "2.jpg": b"pixels of 2.jpg",
        "test.parquet/3": b"pixels of None",
        "test.parquet/4": b"",
    }


def test_a_column_of_names_gives_the_keys(save, load):
    path = save("test.parquet", pets("a", "b", id=(Value("int64"), [7, 8])))
    assert load(path, file_column="id").table["key"].tolist() == ["7", "8"]
    with pytest.raises(UserError, match="no column 'ids'"):
        load(path, file_column="ids")


@pytest.mark.parametrize("further", [[], [cell("c.jpg")]])
def test_cells_that_hold_only_a_path(further, root, save, touch, load, contents, monkeypatch):
    monkeypatch.chdir(root)
    touch(root, "photos/a.jpg", "photos/b.jpg")
    cells = [{"path": "photos/a.jpg"}, {"path": str(root / "photos/b.jpg")}, *further]
    cells = [{"bytes": None} | cell for cell in cells]
    save("data/test.parquet", pets(*"abc"[: len(cells)], image=(Image(), cells)))
    monkeypatch.chdir(root.parent)
    assert contents(load(root).table)["photos/a.jpg"] == b"pixels"
    (root / "photos/a.jpg").write_bytes(b"others")
    found = contents(load(root / "data/test.parquet").table)
    assert list(found.values()) == [b"others", b"pixels", b"pixels of c.jpg"][: len(cells)]


def test_a_table_labels_a_dataset(root, save, load, named, tmp_path):
    save("test.parquet", pets("a.jpg", "b.jpg"))
    (tmp_path / "own.csv").write_text("file,label\nb.jpg,young\na.jpg,old\n")
    found = named(load(root, metadata=str(tmp_path / "own.csv")))
    assert found == {"a.jpg": ("old", None, "test"), "b.jpg": ("young", None, "test")}


def test_class_folders_outrank_a_stray_file_but_not_a_numbered_one(root, save, touch, load):
    touch(root, "test/cat/1.jpg", "test/dog/2.jpg")
    save("sample.parquet", pets("a", "b"))
    assert load(root).table["key"].tolist() == ["test/cat/1.jpg", "test/dog/2.jpg"]
    (root / "sample.parquet").rename(root / "test-00000-of-00001.parquet")
    dataset = load(root)
    assert dataset.table["key"].tolist() == ["a", "b"]
    assert list(dataset.left_out.values()) == [["test/cat/1.jpg", "test/dog/2.jpg"]]


def test_a_file_is_copied_once_for_each_version(save, load, contents, monkeypatch):
    path = save("test.parquet", pets("a", "b"))
    load(path)
    save("test.parquet", pets("a", "b", image=(Image(), [cell("b"), cell("a")])))
    assert contents(load(path).table) == {"b": b"pixels of b", "a": b"pixels of a"}
    monkeypatch.delattr(pq.ParquetFile, "iter_batches")
    assert len(contents(load(path).table)) == 2


@pytest.mark.parametrize("seed", range(4))
def test_any_rows_in_any_row_groups_come_back(seed, root, save, load, contents, monkeypatch):
    monkeypatch.setattr("lightning_clip.data.shards.write.SHARD_SAMPLES", 40)
    draw = random.Random(seed)
    sizes = [draw.choice([1, 511, 512, 513, 3000]) for _ in range(draw.randint(2, 150))]
    images = {f"{at} é.jpg": draw.randbytes(size) for at, size in enumerate(sizes)}
    cells = [{"bytes": data, "path": name} for name, data in images.items()]
    dataset = pets(*images, image=(Image(), cells))
    if seed % 2:
        dataset.save_to_disk(root / "test", num_shards=2)
    else:
        save("test.parquet", dataset, batch_size=draw.randint(1, 70))
    assert contents(load(root).table) == images


@pytest.mark.parametrize("form", ["parquet", "arrow"])
def test_every_cut_is_one_line_that_names_the_file(form, root, save, load):
    if form == "arrow":
        pets("a", "b").save_to_disk(root)
    (path,) = [save("test.parquet", pets("a", "b"))] if form == "parquet" else root.glob("*.arrow")
    whole = path.read_bytes()
    for length in [*range(0, len(whole), 97), len(whole) - 8]:
        path.write_bytes(whole[:length])
        for location in (root, path):
            with pytest.raises(UserError, match=rf"^[^\n]*{path.name} cannot be read.*again\.$"):
                load(location)


def test_a_clone_without_its_large_files(root, load):
    (root / "test.parquet").write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    with pytest.raises(UserError, match=r"test\.parquet .* git lfs pull"):
        load(root)


def test_a_label_without_a_name(root, load):
    table = pets("a", "b").data.table
    pq.write_table(table.set_column(1, table.field(1), [[0, 7]]), root / "test.parquet")
    with pytest.raises(UserError, match=r"test\.parquet: row 1 has the label 7"):
        load(root)


def test_classify_takes_every_image_of_a_folder(root, save, contents, tmp_path):
    save("data/test-00000-of-00001.parquet", pets("a", "b"))
    save("data/extra-00000-of-00001.parquet", pets("c"))
    for location in (root, root / "data/*.parquet"):
        table = list_unlabelled([location], tmp_path)
        assert contents(table) == {key: cell(key)["bytes"] for key in "abc"}


def test_pack_writes_the_cells_as_plain_shards(save, configure, load, named, tmp_path):
    jpeg = b"\xff\xd8\xff" + bytes(20)
    path = save(
        "test.parquet",
        pets("a.png", "b", image=(Image(), [cell("a.png"), {"bytes": jpeg, "path": None}])),
    )
    config = configure(path)
    export(listing_to_pack(config), tmp_path / "packed", config.data)
    assert named(load(tmp_path / "packed")) == named(load(path))
    first, second = webdataset.WebDataset(
        [str(tmp_path / "packed/test/000000.tar")], shardshuffle=False
    )
    assert (first["png"], second["jpg"]) == (b"pixels of a.png", jpeg)
    assert not [name for name in json.loads(first["json"]) if name.startswith("_")]
