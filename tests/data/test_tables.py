import subprocess
import sys

import pandas as pd
import pytest

from lightning_clip.data import tables
from lightning_clip.errors import UserError

CLEAN = "file,label,attribute,split\nsub/é.jpg,Bär,NA,train\nb.jpg,dog,None,test\nc.jpg,,NA,val\n"
EXPECTED = {
    "sub/é.jpg": ("Bär", "NA", "train"),
    "b.jpg": ("dog", "None", "test"),
    "c.jpg": (None, "NA", "val"),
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
        "import sys; from lightning_clip.data.load import Config, load_dataset;"
        "load_dataset(Config(data={'root': sys.argv[1]}, cache_dir=sys.argv[2]));"
        "assert not {'torch', 'lightning'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, root, tmp_path / "cache"], check=True)
    assert sorted(path.name for path in root.iterdir()) == ["a.jpg", "b.jpg", "metadata.csv"]
