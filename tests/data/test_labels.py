import pandas as pd
import pytest

from lightning_clip.config.studies import CoverageConfig
from lightning_clip.config.task import Task, as_words
from lightning_clip.data.labels import is_blank
from lightning_clip.data.load import dataset_of, listing_to_pack
from lightning_clip.studies.coverage.measures import task_terms
from lightning_clip.utils.errors import UserError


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
        (["cat", "dog"], ["0", "-1", "NA", "none", "1"], [0, -1, -1, -1, 1]),
        (["hat", "none"], ["None", "hat", "NA"], [1, 0, -1]),
        ([], ["1", "-1"], [0, 1]),
        ([], ["1", "-1", "0"], [1, -1, 0]),
        ([], ["+", "-"], [0, 1]),
        (["a|b", "c"], ["c", "a|b"], [1, 0]),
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
        (["cat", "dog"], ["1", "-1"], "-1 may be a name or a blank in row 3"),
        ([], ["cat", "dog", "none"], "'none' in row 4 .* may be a name or a blank"),
        ([], ["EU", "NA", "AS"], "'NA' in row 3 .* may be a name or a blank"),
        ([], ["sea_gull", "SeaGull"], "or in punctuation"),
        ([], ["cat", "cat.", "ｃａｔ"], "'cat', 'cat.', 'ｃａｔ' differ"),
        (["door", "gate"], ["2_door", "4_door"], "unknown label '2_door', '4_door'"),
        (["2_door", "gate"], ["4_door", "gate"], "unknown label '4_door'"),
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
    assert listing_to_pack(configure(root)).table["label"].tolist() == ["1", "", "1"]
    listing = listing_to_pack(configure(root, {"classes": ["cat", "dog"]}))
    assert listing.table["label"].tolist() == ["dog", "", "dog"]
    assert (listing.classes, listing.attributes) == (["cat", "dog"], [])
    assert listing.table["attribute"].tolist() == ["", "", ""]


BLANKS = ["NA", "n/a", "#N/A", "-1", "-1.0", "NULL", "nan", "NaN", "<NA>", "?", "-", "\\N"]


def test_spellings_of_a_blank_in_tables_shards_and_arrays(listed, write_shard, load, root):
    cells, indices = ["cat", "dog", *BLANKS], [0, 1] + [-1] * len(BLANKS)
    write_shard(
        "s/0.tar", {f"{i}": {"cls": y, "json": {"attribute": y}} for i, y in enumerate(cells)}
    )
    datasets = [
        load(root / "s"),
        load(listed("file,label,attribute", *(f"{i}.jpg,{y},{y}" for i, y in enumerate(cells)))),
        dataset_of(len(cells), {"label": cells, "attribute": cells}, Task()),
    ]
    for dataset in datasets:
        assert dataset.task.classes == dataset.task.attributes == ["cat", "dog"]
        assert dataset.table["label"].tolist() == dataset.table["attribute"].tolist() == indices
    assert is_blank(pd.Series([*cells, ""])).tolist() == [False] * 2 + [True] * (len(BLANKS) + 1)


def test_a_blank_leaves_the_other_cls_members_indices(root, write_shard, load):
    write_shard("0.tar", {"a": {"cls": "1"}, "b": {"cls": "NA"}})
    assert load(root, {"classes": ["1", "0"]}).table["label"].tolist() == [1, -1]


def test_a_folder_named_none_is_a_class_and_one_named_unlabeled_is_not(root, touch, load):
    touch(root, "crack/a.jpg", "none/b.jpg", "unlabeled/c.jpg")
    assert load(root).table["label"].tolist() == [0, 1, -1]


@pytest.mark.parametrize("separator", ["|", " | ", ";", ",", ", ", "/", "+", " & ", " and ", " "])
@pytest.mark.parametrize("role", ["label", "attribute"])
def test_several_labels_in_a_cell_are_refused(separator, role):
    cells = ["wing", "beak", "tail", f"wing{separator}beak", f"tail{separator}wing"]
    with pytest.raises(UserError, match=f"'row 3' looks like a list of {role}s"):
        dataset_of(5, {"label": list("aabbb")} | {role: cells}, Task())


@pytest.mark.parametrize(
    "names",
    [
        ["maillot", "maillot, tank suit", "tench, Tinca tinca"],
        ["Lyon, France", "Paris, France"],
        ["cat", "tiger", "tiger cat"],
        ["Shirt", "T-shirt/top", "salt & pepper"],
        ["Pneumonia", "Pneumonia/Viral", "Pneumonia/Viral/COVID-19"],
        ["(other)", "0,5", "2,4-D"],
        ["(0, 18]", "(18, 65]"],
        ["(0, 2)", "(25, 32)"],
        ["[0-10)", "[10-20]"],
    ],
)
def test_honest_names_are_not_taken_for_several(names):
    assert sorted(dataset_of(len(names), {"label": names}, Task()).task.classes) == sorted(names)


@pytest.mark.parametrize("cell", ["[0, 1]", "[0 1]", "[1]", "[]", "('a', 'b')", "(1,)", "{a, b}"])
def test_a_list_in_brackets_is_refused(cell):
    with pytest.raises(UserError, match="looks like a list"):
        dataset_of(2, {"label": ["cat", cell]}, Task())


@pytest.mark.parametrize("separator", ["|", ", "])
def test_an_attribute_may_cross_two_columns(separator):
    names = [f"{sex}{separator}{age}" for sex in ("female", "male") for age in ("old", "young")]
    columns = {"label": list("abab"), "attribute": names}
    assert dataset_of(4, columns, Task()).task.attributes == names


def test_one_image_for_each_class_is_scored_and_named(labelled, load, notes):
    assert len(load(labelled([f"flag of {name}" for name in "ABCDEFGHIJKL"])).task.classes) == 12
    assert "nearly every image has a class of its own" in notes.text


@pytest.mark.parametrize("codes", [("n01440764", "n01443537"), ("class_0", "class_1")])
def test_classes_that_are_codes_are_named_until_they_have_words(codes, labelled, load, notes):
    folder = labelled(list(codes))
    load(folder, {"phrases": dict(zip(codes, ["tench", "goldfish"], strict=True))})
    assert "The prompts will name" not in notes.text
    load(folder)
    assert f"The prompts will name the classes {codes[0]!r}" in notes.text


def test_a_class_that_looks_like_a_typo_is_named(labelled, load, notes):
    load(labelled(["cat", "dog"] * 5 + ["dgo"]))
    assert "'dgo' in row 12 ('10.jpg'), perhaps 'dog'." in notes.text
    notes.clear()
    load(labelled(["normal"] * 30 + ["nromal", "abnormal"] * 3))
    assert "slips: 'nromal' in row 32 ('30.jpg'), perhaps 'normal'." in notes.text


@pytest.mark.parametrize(
    "spelling", ["blue_grosbeak", "BlueGrosbeak", "blue-grosbeak", "001.Blue_Grosbeak"]
)
def test_a_folders_name_matches_its_words(spelling, root, touch, load):
    touch(root, f"{spelling}/a.jpg", "crow/b.jpg")
    assert load(root, {"classes": ["crow", "blue grosbeak"]}).table["label"].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("001.Black_footed_Albatross n02085620-Shih-Tzu", "Black footed Albatross|Shih Tzu"),
        ("0_cat 1_sea-lion", "cat|sea lion"),
        ("2_door 4_door 7_up", "2 door|4 door|7 up"),
        ("1_star 2_stars", "1 star|2 stars"),
        ("134.crane 517.crane", "134.crane|517.crane"),
        ("Apple___Black_rot Black-footed_ferret", "Apple Black rot|Black-footed ferret"),
        ("NoFinding seaLake ÉlanÉtoilé HTMLPage", "No Finding|sea Lake|Élan Étoilé|HTML Page"),
        ("long-sleeve-t-shirt _", "long sleeve t-shirt|_"),
        ("McDonald iPhone COVID-19 T-shirt MacBook x-ray SARS-CoV-2 NaCl mRNA -1 A- 1.5", None),
    ],
)
def test_names_as_words(names, words):
    assert as_words(names.split()) == (words.split("|") if words else names.split())


def test_a_list_that_is_written_in_words_stays_as_it_is():
    names = ["go-kart", "sea lion", "PlayStation", "tennis ball"]
    assert as_words(names) == names


def test_prompts_get_words_and_results_keep_the_spelling(listed, load):
    root = listed("file,label,attribute", "a.jpg,BlueJay,on_land", "b.jpg,sea_gull,at-sea")
    task = load(root, {"phrases": {"sea_gull": "big_gull"}}).task
    assert (task.classes, task.attributes) == (["BlueJay", "sea_gull"], ["at-sea", "on_land"])
    assert task.class_texts() == [["a photo of a Blue Jay."], ["a photo of a big_gull."]]
    assert task.attribute_texts() == [["a photo taken at sea."], ["a photo taken on land."]]


def test_coverage_counts_the_words_too():
    terms = task_terms(Task(classes=["BlueJay", "001.Crow"]), CoverageConfig())
    assert terms.classes == {"BlueJay": "blue jay", "001.Crow": "crow"}


def test_a_task_that_was_saved_without_phrases_keeps_its_prompts():
    assert Task(classes=["BlueJay", "crow"]).class_texts()[0] == ["a photo of a BlueJay."]


def test_arrays_whose_splits_are_all_blank_are_train():
    dataset = dataset_of(2, {"label": ["a", "b"], "split": [None, None]}, Task())
    assert dataset.table["split"].tolist() == ["train", "train"]
