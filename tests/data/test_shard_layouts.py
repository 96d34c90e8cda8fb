import json
import shutil

import pytest

from lightning_clip.data.load import listing_to_pack
from lightning_clip.data.shards.write import export
from lightning_clip.data.sources.unlabelled import list_unlabelled
from lightning_clip.utils.errors import UserError

PETS = {"classes": ["cat", "dog"]}


@pytest.fixture
def benchmark(root, write_shard):
    """CLIP_benchmark's layout, with 11 test shards."""
    for number in range(11):
        write_shard(f"test/{number}.tar", {f"s{number}": {"cls": number % 3}})
    write_shard("train/0.tar", {"s0": {"cls": 1}})
    (root / "test/nshards.txt").write_text("11\n")
    (root / "classnames.txt").write_text("2\n1\n0\n")
    (root / "zeroshot_classification_templates.txt").write_text("a {c}\r\nthe {c}\r\n")
    return root


def test_clip_benchmark_folder(benchmark, load):
    dataset = load(benchmark)
    keys = ["test/0.tar/s0", *(f"s{number}" for number in range(1, 11)), "train/0.tar/s0"]
    assert dataset.table["key"].tolist() == keys
    assert dataset.table["label"].tolist() == [0, 1, 2] * 3 + [0, 1, 1]  # indices, never names
    assert dataset.table["split"].tolist() == ["test"] * 11 + ["train"]
    assert dataset.task.class_texts()[0] == ["a 2", "the 2"]
    assert list_unlabelled([str(benchmark)], benchmark.parent)["key"].tolist() == keys


def test_a_preview_image_does_not_hide_the_shards(benchmark, touch, load):
    touch(benchmark, "test/preview.png")
    assert len(load(benchmark).table) == 12


def test_the_config_overrides_names_and_templates(benchmark, load):
    own = {"classes": ["x", "y", "z"], "class_prompts": ["a photo of a {class}."]}
    assert load(benchmark, own).task.class_texts()[2] == ["a photo of a z."]
    assert load(benchmark, {"classes": ["0", "1", "2"]}).table["label"][:3].tolist() == [2, 1, 0]
    for classes in (["x", "y"], ["1", "y", "z"]):
        with pytest.raises(UserError, match=r"task\.classes does not fit"):
            load(benchmark, {"classes": classes})


def test_a_repeated_class_name_stays_two_classes(benchmark, load):
    (benchmark / "classnames.txt").write_text("missile\ncat\nmissile")
    task = load(benchmark).task
    assert len(set(task.classes)) == 3
    assert [texts[0] for texts in task.class_texts()] == ["a missile", "a cat", "a missile"]


@pytest.mark.parametrize(
    ("pattern", "keys"),
    [
        ("test/{9..10}.tar", ["s9", "s10"]),
        ("test/1*", ["s1", "s10"]),
        ("{test,train}/0.tar", ["test/0.tar/s0", "train/0.tar/s0"]),
        ("test/{3,3}.tar", ["s3"]),
        ("test/4.tar", ["s4"]),
    ],
)
def test_patterns_keep_the_split_and_the_names(pattern, keys, benchmark, load):
    dataset = load(benchmark / pattern)
    assert dataset.table["key"].tolist() == keys
    assert (dataset.table["split"][0], dataset.task.classes) == ("test", ["2", "1", "0"])


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("test/{9..11}.tar", "11.tar matches no file"),
        ("test/{0..3.tar", "unbalanced"),
        ("test/{0..999}{0..999}.tar", "over the limit"),
    ],
)
def test_faulty_patterns(pattern, message, benchmark, load):
    with pytest.raises(UserError, match=message):
        load(benchmark / pattern)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("test/nshards.txt", "12", "lacks the shards.*11.tar"),
        ("test/nshards.txt", "many", "nshards.txt is damaged"),
        ("dataset_type.txt", "retrieval\n", "one class per image"),
        ("classnames.txt", "a\nb", "'s2'.*index past the 2 names"),
    ],
)
def test_faulty_sidecars(name, text, message, benchmark, load):
    (benchmark / name).write_text(text)
    with pytest.raises(UserError, match=message):
        load(benchmark)


@pytest.fixture
def downloaded(root, write_shard):
    """img2dataset's layout."""
    fields = [{"kind": 1, "exif": {"a": 1}}, {"kind": None}, {"kind": 0}]
    samples = {f"00{i}": {"json": {"key": f"00{i}"} | own} for i, own in enumerate(fields)}
    write_shard("00000.tar", samples)
    (root / "00000_stats.json").write_text('{"count": 5, "successes": 3, "duration": NaN}')
    return root


def test_img2dataset_with_and_without_labels(downloaded, load):
    table = load(downloaded, PETS).table
    assert table[["label", "split"]].to_numpy().tolist() == [[-1, "test"]] * 3
    assert table["exif"].tolist() == ['{"a": 1}', "", ""]
    assert load(downloaded, PETS, label_column="kind").table["label"].tolist() == [1, -1, 0]
    (downloaded / "00000_stats.json").write_text('{"successes": 4}')
    with pytest.raises(UserError, match=r"holds 3 samples, and 00000_stats\.json says 4"):
        load(downloaded, PETS)


def test_a_table_labels_some_samples(downloaded, load, named, notes):
    text = "key,label,split\n002.jpg,cat,train\n000,dog,val\n009,dog,test\n"
    (downloaded / "metadata.csv").write_text(text)
    assert named(load(downloaded)) == {
        "000": ("dog", None, "val"),
        "001": (None, None, "test"),
        "002": ("cat", None, "train"),
    }
    assert "1 left out (a row that matches no sample): '009'" in notes.text


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("0,cat\n1,dog", "keep leading zeros"),
        ("000,cat\n000.jpg,dog", "twice: row 2"),
        ("001,cat\n000,cow", r"unknown label 'cow' in row 3 \('000'\)"),
    ],
)
def test_faulty_joins(rows, message, downloaded, load):
    (downloaded / "metadata.csv").write_text(f"file,label\n{rows}")
    with pytest.raises(UserError, match=message):
        load(downloaded, PETS)


def test_splits_from_file_names_and_an_empty_shard(root, write_shard, load, named):
    write_shard("pets-train-0.tar", {"a": {"cls": 0}})
    write_shard("pets-test-0.tar", {})
    write_shard("pets-test-1.tar", {"b": {"cls": "1\n"}})
    assert named(load(root, PETS)) == {"a": ("cat", None, "train"), "b": ("dog", None, "test")}


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ({}, "no samples"),
        ({"a": {"json": "{"}}, "JSON of sample 'a' is invalid"),
        ({"a": {"json": {"key": "x"}}, "b": {"json": {"key": "x"}}}, "the key 'x' twice"),
    ],
)
def test_faulty_samples(samples, message, root, write_shard, load):
    write_shard("0.tar", samples)
    with pytest.raises(UserError, match=message):
        load(root, PETS)


OWN_COLUMNS = {"file_column": "name", "label_column": "y", "attribute_column": "label"}


@pytest.fixture
def packed(listed, configure, load, tmp_path):
    """A folder's Dataset, and the folder as `pack` writes it."""
    rows = [f"im.{i}.jpg,{i % 2},{'in' if i % 3 else 'out'},00{i // 2}" for i in range(12)]
    root = listed("name,y,label,unit", *rows)
    config, out = configure(root, PETS, unit="unit", **OWN_COLUMNS), tmp_path / "packed"
    export(listing_to_pack(config), out, config.data)
    return load(root, PETS, unit="unit", **OWN_COLUMNS), out


def test_a_pack_reads_back_with_the_original_config_or_none(packed, load, named):
    original, out = packed
    again = load(out, PETS, unit="unit", **OWN_COLUMNS)
    columns = original.table.columns.drop(["_path", "_spare"])  # a pack has a given split
    assert (
        again.table[columns]
        .set_index("key")
        .sort_index()
        .equals(original.table[columns].set_index("key").sort_index())
    )
    assert "cls" not in again.table
    assert again.task == original.task
    assert named(load(out)) == named(load(out, dataset="waterbirds")) == named(original)
    with pytest.raises(UserError, match="no column 'yy'"):
        load(out, PETS, label_column="yy")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2, "shards": None}, "has version 2"),
        ({"shards": {"test/000000.tar": 99}}, "pack.json says 99"),
        ({"shards": {"../x.tar": 1}}, "outside the folder"),
    ],
)
def test_a_pack_is_checked_against_its_record(change, message, packed, load):
    path = packed[1] / "pack.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        load(packed[1])


def test_a_pack_with_a_shard_missing_is_refused(packed, load):
    shutil.rmtree(packed[1] / "train")
    with pytest.raises(UserError, match=r"lacks the shards.*train/000000\.tar"):
        load(packed[1])
