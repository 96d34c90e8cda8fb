import pytest

from lightning_clip.data.load import load_listing
from lightning_clip.errors import UserError


@pytest.fixture
def labelled(listed):
    def labelled(labels):
        return listed("file,label,split", *(f"{i}.jpg,{y},test" for i, y in enumerate(labels)))

    return labelled


@pytest.mark.parametrize(
    ("classes", "labels", "indices"),
    [
        (["dog", "cat"], ["cat", "dog", ""], [1, 0, -1]),
        (["dog", "cat"], ["1", "0.0", '"1,0"', "Cat"], [1, 0, 1, 1]),
        (["1", "2"], ["1", "2", "2.0"], [0, 1, 1]),
        (["1", "0"], ["1", "0"], [0, 1]),
        (["1.0", "1.5"], ["1.5", "1"], [1, 0]),
        (["NA", "None", "nan"], ["nan", "None", "NA"], [2, 1, 0]),
        (["a", "A"], ["A", "a"], [1, 0]),
        (["false", "true"], ["TRUE", "FALSE"], [1, 0]),
        (["caf\u00e9", "tea pot"], ["cafe\u0301", "tea\u00a0pot"], [0, 1]),
    ],
)
def test_a_label_is_a_name_first_and_an_index_second(classes, labels, indices, labelled, load):
    assert load(labelled(labels), {"classes": classes}).table["label"].tolist() == indices


@pytest.mark.parametrize(
    ("classes", "labels", "message"),
    [
        (["cat", "dog"], ["cat", "dogs"], r"unknown label 'dogs' in row 3 \('1.jpg'\).*'dog'"),
        (["cat", "dog"], ["1", "2"], "unknown label '2'"),
        (["cat", "dog"], ["0", "-1"], "unknown label '-1'"),
        (["cat", "dog"], ["0", "NA"], "unknown label 'NA'"),
        (["1", "2"], ["0", "1"], "'1' may be an index or a name"),
        ([], ["cat", "Cat", "dog"], "differ in case alone"),
        ([], ["cat", "cat"], "only the class 'cat'"),
    ],
)
def test_labels_are_never_guessed(classes, labels, message, labelled, load):
    with pytest.raises(UserError, match=message):
        load(labelled(labels), {"classes": classes})


def test_classes_come_from_the_data_in_natural_order(labelled, load, notes):
    dataset = load(labelled(["10", "9.0", "2", "9"]))
    assert dataset.task.classes == ["2", "9", "10"]
    assert dataset.table["label"].tolist() == [2, 1, 0, 1]
    assert "list the names in task.classes" in notes.text


def test_prompts_are_checked_against_classes_from_the_data(labelled, load):
    with pytest.raises(UserError, match="class_prompts has no prompts for 'dog'"):
        load(labelled(["cat", "dog"]), {"class_prompts": {"cat": ["a cat"]}})


def test_packing_needs_no_task_and_uses_one_that_is_there(labelled, configure):
    root = labelled(["1", "", "1"])
    assert load_listing(configure(root)).table["label"].tolist() == ["1", "", "1"]
    listing = load_listing(configure(root, {"classes": ["cat", "dog"]}))
    assert listing.table["label"].tolist() == ["dog", "", "dog"]
    assert (listing.classes, listing.attributes) == (["cat", "dog"], [])
    assert listing.table["attribute"].tolist() == ["", "", ""]
