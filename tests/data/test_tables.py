import subprocess
import sys

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_clip.data import tables
from lightning_clip.utils.errors import UserError

CLEAN = "file,label,attribute,split\nsub/é.jpg,Bär,1e3,train\nb.jpg,dog,007,test\nc.jpg,,1e3,val\n"
EXPECTED = {
    "sub/é.jpg": ("Bär", "1e3", "train"),
    "b.jpg": ("dog", "007", "test"),
    "c.jpg": (None, "1e3", "val"),
}
FORMS = {
    "clean": CLEAN.encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "cp1252": CLEAN.encode("cp1252"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons, crlf": CLEAN.replace(",", ";").replace("\n", "\r\n").encode(),
    "carriage returns": CLEAN.replace("\n", "\r").encode(),
    "title": f'Our "best" pets, by file name\n\n{CLEAN}'.encode(),
    "padding": CLEAN.replace(",", " , ").encode(),
    "empty rows and columns": CLEAN.replace("\n", ",,\n,,,,,\n\n").encode(),
    "capitals": CLEAN.replace("file,label", "File,LABEL").replace("val", "Validation").encode(),
    "joined end to end": CLEAN.replace("b.jpg", f"\ufeff{CLEAN.split()[0]}\nb.jpg").encode(),
    "backslashes": CLEAN.replace("sub/", ".\\sub\\").encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_reads_the_same_however_it_was_saved(form, root, touch, load, named):
    touch(root, *EXPECTED)
    (root / "metadata.csv").write_bytes(FORMS[form])
    dataset = load(root)
    assert named(dataset) == EXPECTED
    assert dataset.table["_path"].tolist() == [(root / key).as_posix() for key in EXPECTED]


@pytest.mark.parametrize("name", ["猫", "Ω", "кот", "Ã©", "{class}", "ça", "🐈", "قطة"])
def test_names_in_any_script_come_back(name, listed, load):
    assert name in load(listed("file,label", f"a.jpg,{name}", "b.jpg,dog")).task.classes


def test_parquet_with_nulls_and_embedded_data(root, touch, load, named):
    touch(root, "a.jpg", "b.jpg", "c.jpg")
    columns = {
        "label": [1.0, None, 0.0],
        "split": "test",
        "vector": [[1], [2], [3]],
        "raw": b"\xff",
    }
    files = pd.Index(["a.jpg", "b.jpg", "c.jpg"], name="file")
    pd.DataFrame(columns, files).to_parquet(root / "metadata.parquet")
    labels = [row[0] for row in named(load(root, {"classes": ["cat", "dog"]})).values()]
    assert labels == ["dog", None, "cat"]


def test_other_columns_travel_as_text_and_cannot_replace_ours(listed, load):
    root = listed("name,y,label,zip,unit,_path", "a.jpg,cat,x,007,kg,p", "b.jpg,dog,z,1e3,g,q")
    table = load(root, file_column="name", label_column="y").table
    assert table["label"].tolist() == [0, 1]
    assert table.iloc[0][["zip", "label_original", "unit_original"]].tolist() == ["007", "x", "kg"]
    assert table["_path"][0].endswith("a.jpg")


@pytest.mark.parametrize("option", ["file_column", "label_column", "attribute_column", "unit"])
def test_a_column_named_in_the_config_must_exist(option, listed, load):
    with pytest.raises(UserError, match=rf"metadata.csv has no column 'sight'.*'site'.*{option}"):
        load(listed("file,label,site", "a.jpg,cat,x", "b.jpg,dog,y"), **{option: "sight"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "cannot be read"),
        ("file,label\n", "lists no images"),
        ("file,label,label\na.jpg,x,y", "two columns named 'label'"),
        ("file,label\na.jpg,x\nb.jpg,dog, big", "Expected 2 fields in line 3"),
        ("file,label\na.jpg,x\n,y", "row 3 names no file"),
        ("file,label\na.jpg,x\n\n./a.jpg,y", r"twice: row 2 \('a.jpg'\), row 4"),
        ("file,label,split\na.jpg,x,test\nb.jpg,y,", r"unknown split '' in row 3"),
        ("file,label,split\na.jpg,x,train\nb.jpg,y,val", "no test images"),
        ("file,label\nx/a.jpg,x\nx/b.jpg,y", "most of the listed images are missing"),
        ("file,class\na.jpg,x\nb.jpg,y", "no labels.*data.label_column"),
        ("a.jpg,x\nfile,label\nb.jpg,y", "rows above its header in line 2"),
        ('file,label\na.jpg,"x\nb.jpg,y', "quote that opens in line 2 is never closed"),
        ("PK\x03\x04\0\0\0\x01", "is not text"),
    ],
)
def test_faults_are_named_in_one_line(text, message, root, touch, load):
    touch(root, "a.jpg", "b.jpg")
    (root / "metadata.csv").write_text(text)
    with pytest.raises(UserError, match=f"metadata.csv.*{message}") as error:
        load(root)
    assert "\n" not in str(error.value)


def test_a_few_missing_files_are_left_to_the_encoder(listed, load):
    root = listed("file,label", "a.jpg,cat", "b.jpg,dog", "c.jpg,dog")
    (root / "c.jpg").unlink()
    assert load(root).table["key"].tolist() == ["a.jpg", "b.jpg", "c.jpg"]


def test_a_table_alone_is_enough_and_a_missing_one_is_named(listed, load):
    root = listed("file,label", "a.jpg,cat", "b.jpg,dog")
    assert len(load(metadata=str(root / "metadata.csv")).table) == 2
    with pytest.raises(UserError, match=r"labels\.csv: no such metadata file"):
        load(root, metadata=str(root / "labels.csv"))


def test_a_table_past_the_limit_is_refused(listed, load, monkeypatch):
    monkeypatch.setattr(tables, "MAX_TABLE_BYTES", 20)
    with pytest.raises(UserError, match="over the limit"):
        load(listed("file,label", "a.jpg,cat", "b.jpg,dog"))


def test_loading_imports_no_torch_and_leaves_the_folder_alone(listed, tmp_path):
    root = listed("file,label", "a.jpg,cat", "b.jpg,dog")
    script = (
        "import sys; from lightning_clip.data.load import Config, list_dataset, split_dataset;"
        "config = Config(data={'root': sys.argv[1]}, cache_dir=sys.argv[2]);"
        "split_dataset(list_dataset(config), config);"
        "assert not {'torch', 'lightning'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, root, tmp_path / "cache"], check=True)
    assert sorted(path.name for path in root.iterdir()) == ["a.jpg", "b.jpg", "metadata.csv"]


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("suffix", [".jpg", ""])
def test_two_ditto_marks_are_named_with_their_lines(separator, suffix, root):
    rows = [[f"{i}{suffix}", "cat", '"' if i in (2, 14) else "fine"] for i in range(40)]
    rows[0][2] = '"a note\nof two lines"'
    lines = [separator.join(row) for row in [["file", "label", "note"], *rows]]
    (root / "t.csv").write_text("\n".join(lines))
    with pytest.raises(UserError, match="line 5 opens a cell that runs to line 17"):
        tables.read_table(root / "t.csv", "file")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    separator=st.sampled_from(",;\t|"),
    order=st.permutations(range(3)),
    notes=st.lists(st.sampled_from(["x", '"', '"a', 'a"', '""', '"a"', '5" x']), max_size=6),
)
def test_no_quote_loses_a_row_in_silence(separator, order, notes, tmp_path_factory):
    rows = [["file", "label", "note"], *([f"{i}.jpg", "cat", n] for i, n in enumerate(notes))]
    path = tmp_path_factory.getbasetemp() / "quotes.csv"
    path.write_text("\n".join(separator.join(row[at] for at in order) for row in rows))
    try:
        assert len(tables.read_table(path, "file")) == len(notes)
    except UserError as error:
        assert "line" in str(error)


def test_a_cell_may_span_lines(root):
    notes = ["one,\ntwo, three, four, five", "see\nbelow"]
    table = pd.DataFrame({"note": notes, "file": ["a.jpg", "b.jpg"], "more": notes})
    table.to_csv(root / "t.csv", index=False)
    assert tables.read_table(root / "t.csv", "file").to_numpy().tolist() == table.values.tolist()


PETS = pd.DataFrame({"file": ["a/1.jpg", "b/2.jpg", "a/3.jpg"], "label": [1, None, 0]})
WRITERS = {
    ".csv": lambda table, path: table.to_csv(path, index=False),
    ".xlsx": lambda table, path: table.to_excel(path, index=False, startrow=2, startcol=1),
    ".jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    ".parquet": lambda table, path: table.to_parquet(path),
}


def write(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    WRITERS[path.suffix.lower()](table, path)


@pytest.mark.parametrize(
    "name", ["Metadata.CSV", "metadata.xlsx", "metadata.jsonl", "x/metadata.csv"]
)
def test_the_metadata_table_is_read_in_any_spelling_and_format(name, root, touch, load):
    touch(root, *PETS["file"])
    write(PETS, root / name)
    assert load(root, {"classes": ["cat", "dog"]}).table["label"].tolist() == [1, -1, 0]


def test_faulty_workbooks_and_json_lines(root):
    with pd.ExcelWriter(root / "t.xlsx") as workbook:
        for sheet in ("train", "test"):
            PETS.to_excel(workbook, sheet_name=sheet)
    (root / "u.xlsx").write_text("file,label")
    (root / "t.jsonl").write_text('{"file": "a.jpg"}\n\n{"file": "b.jpg"')
    messages = {
        "t.xlsx": "'train', 'test' all list",
        "u.xlsx": "cannot be read",
        "t.jsonl": "line 3",
    }
    for name, message in messages.items():
        with pytest.raises(UserError, match=message):
            tables.read_table(root / name, "file")


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv"])
def test_lists_of_labels_are_refused(suffix, root, touch, load):
    touch(root, *PETS["file"])
    write(PETS.assign(label=[["cat"], ["cat", "dog"], ["dog"]]), root / f"metadata{suffix}")
    with pytest.raises(UserError, match="list of labels"):
        load(root)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize("place", ["{split}/metadata", "metadata", "{split}"])
def test_hugging_faces_image_folder(place, suffix, root, touch, load, named):
    expected = {
        f"{split}/{i}.jpg": (["cat", "dog"][i % 2], None, split)
        for split in ("test", "train")
        for i in range(12)
    }
    touch(root, *expected)
    rows = pd.DataFrame(
        (place.format(split=split), key if place == "metadata" else key.split("/")[1], label)
        for key, (label, _, split) in expected.items()
    ).set_axis(["table", "file_name", "label"], axis=1)
    for name, part in rows.groupby("table"):
        write(part.drop(columns="table"), root / f"{name}{suffix}")
    assert named(load(root)) == expected


def test_a_train_folder_alone_gets_a_drawn_split(root, touch, load):
    files = [f"{i}.jpg" for i in range(20)]
    touch(root / "train", *files)
    write(pd.DataFrame({"file_name": files, "label": ["a", "b"] * 10}), root / "train/metadata.csv")
    assert set(load(root).table["split"]) == {"train", "val", "test"}


def test_a_table_of_another_name_is_read_or_named(root, touch, load, notes):
    table = pd.DataFrame({"file": ["batch1/a.jpg", "batch1/b.jpg", "batch2/c.jpg"]})
    touch(root, *table["file"])
    write(table.assign(label=["cat", "dog", "cat"]), root / "labels.csv")
    write(table.assign(size=3), root / "sizes.xlsx")
    assert load(root).table["label"].tolist() == [0, 1, 0]
    assert "'sizes.xlsx' is not read" in notes.text
    write(table.assign(label="cow"), root / "old.csv")
    with pytest.raises(UserError, match=r"'labels\.csv', 'old\.csv' list the same images"):
        load(root)
    notes.clear()
    assert load(root, metadata=str(root / "labels.csv")).task.classes == ["cat", "dog"]
    assert "is not read" not in notes.text
    for name in ("metadata.xlsx", "metadata.jsonl"):
        write(table, root / name)
    with pytest.raises(UserError, match=r"tables 'metadata\.jsonl', 'metadata\.xlsx'"):
        load(root)


@pytest.mark.parametrize("name", ["train.txt", "dataset.json", "annotations.json"])
def test_a_list_that_cannot_be_read_is_named(name, root, touch, load, notes):
    touch(root, "cat/a.jpg", "dog/b.jpg", name)
    load(root)
    assert f"{name!r} is not read" in notes.text


def test_a_metadata_table_in_each_split_needs_no_labels(root, touch, load, named):
    for split in ("train", "test"):
        touch(root / split, "a.jpg")
        (root / split / "metadata.jsonl").write_text('{"file_name": "a.jpg", "attribute": "dark"}')
    rows = named(load(root, {"classes": ["cat", "dog"]}))
    assert rows == {f"{split}/a.jpg": (None, "dark", split) for split in ("train", "test")}


def test_bare_names_that_class_folders_share_do_not_stop_the_run(root, touch, load, notes):
    touch(root, "cat/1.jpg", "dog/1.jpg")
    (root / "labels.csv").write_text("file,label\n1.jpg,cat\n1.jpg,dog")
    assert load(root).task.classes == ["cat", "dog"]
    assert "'labels.csv' is not read" in notes.text


def test_a_sample_submission_gives_no_labels(root, touch, load):
    touch(root, "a.jpg", "b.jpg", "c.jpg")
    (root / "train.csv").write_text("file,label\na.jpg,cat\nb.jpg,dog")
    (root / "sample_submission.csv").write_text("file,label\nc.jpg,cat")
    assert load(root).left_out == {"not in the table": ["c.jpg"]}
    (root / "sample_submission.csv").rename(root / "more.csv")
    with pytest.raises(UserError, match="each list some images"):
        load(root)


def test_an_emptied_table_of_one_split_is_named(root, touch, load):
    for split in ("train", "val", "test"):
        touch(root, f"{split}/a.jpg", f"{split}/b.jpg")
        (root / split / "metadata.csv").write_text("file_name,label\na.jpg,cat\nb.jpg,dog")
    (root / "val/metadata.csv").write_text("")
    with pytest.raises(UserError, match=r"val.metadata\.csv is empty"):
        load(root)


def test_a_table_that_contradicts_the_class_folders_is_a_question(root, touch, load, notes):
    touch(root, "cat/a.jpg", "cat/b.jpg", "dog/c.jpg")
    (root / "labels.csv").write_text("file,label\ncat/a.jpg,0\ndog/c.jpg,1")
    assert load(root).table["label"].tolist() == [0, 0, 1]
    assert "'labels.csv' is not read" in notes.text
    (root / "labels.csv").write_text("file,label\ncat/a.jpg,cat\ncat/b.jpg,dog")
    with pytest.raises(UserError, match=r"labels\.csv and the folders .* different classes"):
        load(root)


@pytest.mark.parametrize("location", [".", "*.tar"])
def test_a_table_beside_shards_is_named(location, root, write_shard, touch, load, notes):
    write_shard("00000.tar", {"a": {"cls": "cat"}, "b": {"cls": "dog"}})
    touch(root, "labels.csv", "00000.parquet")
    load(root / location)
    assert ": 'labels.csv' is not read" in notes.text
