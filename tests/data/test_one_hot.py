import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_clip.utils.errors import UserError

PETS = {"classes": ["cat", "dog"]}


def labels(dataset):
    return [[*dataset.task.classes, None][at] for at in dataset.table["label"]]


@settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    names=st.lists(st.sampled_from(["cat", "key", "sea lion", "Bär"]), min_size=2, max_size=9),
    dtype=st.sampled_from([bool, int, float]),
    prefix=st.sampled_from([None, "label"]),
    is_listed=st.booleans(),
)
def test_dummies_give_back_their_labels(names, dtype, prefix, is_listed, root, touch, load):
    names = ["dog", *names]
    files = [f"{i}.jpg" for i in range(len(names))]
    touch(root, *files)
    table = pd.get_dummies(pd.Series(names), prefix=prefix, dtype=dtype)
    table.assign(file=files, split="test", version=1).to_csv(root / "metadata.csv")
    dataset = load(root, {"classes": sorted(set(names), reverse=True)} if is_listed else None)
    assert labels(dataset) == names


def test_roboflows_export(root, touch, load, named, notes):
    tables = {
        "train": "filename, Unlabeled, cat, dog, fox\na.jpg, 0, 1, 0, 0\nb.jpg, 0, 0, 0, 1",
        "valid": "filename, cat, dog\na.jpg, 0, 1\nb.jpg, 0, 1",
        "test": "filename, Unlabeled, cat, dog\na.jpg, 1, 0, 0\nb.jpg, 0, 1, 0",
    }
    for split, text in tables.items():
        touch(root / split, "a.jpg", "b.jpg")
        (root / split / "_classes.csv").write_text(text)
    touch(root, "README.dataset.txt")
    assert named(load(root)) == {
        "train/a.jpg": ("cat", None, "train"),
        "train/b.jpg": ("fox", None, "train"),
        "valid/a.jpg": ("dog", None, "val"),
        "valid/b.jpg": ("dog", None, "val"),
        "test/a.jpg": (None, None, "test"),
        "test/b.jpg": ("cat", None, "test"),
    }
    assert "README" not in notes.text


def test_isics_tables_name_images_without_folder_or_suffix(root, touch, load, named):
    touch(root, "Training_Input/I_0.jpg", "Training_Input/I_1.jpg", "Test_Input/I_2.jpg")
    header = "image,MEL,NV,UNK\n"
    (root / "Training_GroundTruth.csv").write_text(f"{header}I_0,1.0,0.0,0.0\nI_1,0.0,1.0,0.0")
    (root / "Test_GroundTruth.csv").write_text(f"{header}I_2,0.0,1.0,0.0")
    dataset = load(root)
    assert named(dataset) == {
        "I_0": ("MEL", None, "train"),
        "I_1": ("NV", None, "train"),
        "I_2": ("NV", None, "test"),
    }
    assert dataset.task.classes == ["MEL", "NV"] and not dataset.left_out
    touch(root, "masks/I_1.png")
    with pytest.raises(UserError, match=r"row 3 \('I_1'\) may be any of .*masks/I_1.png"):
        load(root)


def test_a_submission_is_no_table_of_labels(root, touch, load):
    touch(root, *(f"images/{name}.jpg" for name in "abcd"))
    (root / "train.csv").write_text("image_id,rust,scab\na,1,0\nb,0,1")
    (root / "test.csv").write_text("image_id\nc\nd")
    (root / "sample_submission.csv").write_text("image_id,rust,scab\nc,0.5,0.5\nd,0.5,0.5")
    dataset = load(root)
    assert labels(dataset) == ["rust", "scab"]
    assert dataset.left_out == {"not in the table": ["images/c.jpg", "images/d.jpg"]}


@pytest.mark.parametrize(
    ("lines", "message", "when_listed"),
    [
        ("cat,dog,dark 1,0,1 0,1,0", r"row 2 .* 1 in each of 'cat', 'dark'", ["cat", "dog"]),
        ("cat,dog 1,0 0,1 0,0", r"row 4 .* no 1 in 'cat', 'dog'", ["cat", "dog", None]),
        ("cat,dog,dx 1,0,a 0,1,b", "may be in the column 'dx', or in", ["cat", "dog"]),
    ],
)
def test_a_doubt_is_named_and_the_tasks_list_settles_it(lines, message, when_listed, listed, load):
    header, *rows = lines.split()
    root = listed(f"file,{header}", *(f"{i}.jpg,{row}" for i, row in enumerate(rows)))
    with pytest.raises(UserError, match=f"{message}.*task.classes"):
        load(root)
    assert labels(load(root, PETS)) == when_listed


@pytest.mark.parametrize(
    ("row", "classes", "message"),
    [
        ("1,1", ["cat", "dog"], "row 3 .* 1 in each of 'cat', 'dog'"),
        ("0.3,0.7", ["cat", "dog"], "row 3 .* '0.3' for the class 'cat'"),
        ("-1,1", ["cat", "dog"], "row 3 .* '-1' for the class 'cat'"),
        ("0,1", ["cat", "dog", "fox"], "none for 'fox'"),
    ],
)
def test_listed_columns_are_checked(row, classes, message, listed, load):
    with pytest.raises(UserError, match=message):
        load(listed("file,cat,dog", "a.jpg,1,0", f"b.jpg,{row}"), {"classes": classes})


def test_marks_are_numbers_in_any_form_and_a_slip_is_named(listed, load):
    lines = ["file,cat,dog", *(f"{i}.jpg,{i % 2:.3e},{i % 2 == 0}" for i in range(8))]
    assert labels(load(listed(*lines))) == ["dog", "cat"] * 4
    with pytest.raises(UserError, match=r"row 10 .* 'l' for the class 'cat'"):
        load(listed(*lines, "x.jpg,l,0"))


def test_columns_with_another_use_are_no_classes(listed, load):
    root = listed("file,cat,dog,old,net", "a.jpg,1,0,1,0", "b.jpg,0,1,0,1", "c.jpg,,NA,1,1")
    dataset = load(root, attribute_column="old", prediction_columns=["net"])
    assert labels(dataset) == ["cat", "dog", None]


def test_flags_never_replace_other_labels(root, touch, listed, load, notes):
    touch(root, "cat/a.jpg", "dog/b.jpg")
    (root / "flags.csv").write_text("file,male,female\ncat/a.jpg,1,0\ndog/b.jpg,0,1")
    assert labels(load(root)) == ["cat", "dog"]
    assert labels(load(root / "flags.csv", PETS)) == [None, None]
    assert "'male', 'female' are not read as labels" in notes.text
    listed("file,label,male,female", "a.jpg,cat,1,0", "b.jpg,dog,0,1")
    assert labels(load(root)) == ["cat", "dog"]
