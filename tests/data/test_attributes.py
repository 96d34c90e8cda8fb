"""Attributes of several columns, and of numbers."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_clip.cli.arguments import parse
from lightning_clip.config.load import dump_config, load_config
from lightning_clip.config.task import Task
from lightning_clip.data.bins import binned, find_edges
from lightning_clip.data.load import dataset_of, list_dataset, listing_to_pack
from lightning_clip.data.shards.write import export
from lightning_clip.utils.errors import UserError

AGES = list(range(90))
THIRDS = ["age under 30", "age 30 to under 60", "age 60 and over"]


@pytest.fixture
def table(root, touch):
    """Write a metadata.csv with these further columns."""

    def table(**columns):
        rows = pd.DataFrame(columns)
        files = [f"{row}.jpg" for row in rows.index]
        labels = [["cat", "dog"][row % 2] for row in rows.index]
        touch(root, *files)
        rows.assign(file=files, label=labels, split="test").to_csv(root / "metadata.csv", sep=";")
        return root

    return table


def attributes(dataset):
    names = [*dataset.task.attributes, None]
    rows = sorted(dataset.table.itertuples(), key=lambda row: int(row.key.removesuffix(".jpg")))
    return [names[row.attribute] for row in rows]


def test_columns_make_the_combinations_that_occur(table, load):
    root = table(
        sex=["male", "female", "male", "NA", "male"],
        Hat=["1", "0", "1.0", "1", "0"],
        glasses=["none", "sun", "none", "sun", ""],
    )
    dataset = load(root, attribute_column=["sex", "Hat", "glasses"])
    male, female = "male, Hat=1, glasses=none", "female, Hat=0, glasses=sun"
    assert attributes(dataset) == [male, female, male, None, None]
    assert dataset.task.attributes == [female, male]
    assert dataset.table["sex"].tolist()[:2] == ["male", "female"]  # for report.audit


def test_a_value_of_two_columns_is_named_with_its_column(table, load):
    root = table(hair=["brown", "red"], attribute=["blue", "brown"])
    dataset = load(root, attribute_column=["hair", "attribute"])
    assert attributes(dataset) == ["hair=brown, attribute=blue", "hair=red, attribute=brown"]


def test_the_task_may_reorder_combinations_but_not_rename_them(table, load):
    root, columns = table(sex=["male", "female"], place=["in", "out"]), ["sex", "place"]
    listed = ["male, out", "male, in", "female, out"]
    dataset = load(root, {"attributes": listed}, attribute_column=columns)
    assert dataset.table["attribute"].tolist() == [1, 2]
    with pytest.raises(UserError, match=r"'female, out'.* which task.attributes lacks"):
        load(root, {"attributes": ["female", "male"]}, attribute_column=columns)


def test_the_flag_takes_a_list_and_one_column_is_no_list(root):
    def config(*flags):
        return parse(["predict", "--data.root", str(root), *flags])[1]["config"]

    assert config("--data.attribute_column", "[a, b]").data.attribute_column == ["a", "b"]
    assert config("--data.attribute_column", "[a]") == config("--data.attribute_column", "a")
    assert config("--task.bins.age", "[18, 65]").task.bins == {"age": [18, 65]}
    for flags in (["--data.attribute_column", "[a, A]"], ["--data.attribute_column", "[]"]):
        with pytest.raises(UserError, match="each only once"):
            config(*flags)
    with pytest.raises(UserError, match="must rise"):
        config("--task.bins.age", "[65, 18]")


def test_numbers_are_cut_into_thirds(table, load, notes):
    dataset = load(table(age=[*AGES, "", "NA", "-1", "unknown"]), attribute_column="age")
    assert attributes(dataset) == [THIRDS[age // 30] for age in AGES] + [None] * 4
    assert "age under 30 (30); age 30 to under 60 (30)" in notes.text
    assert "blank for 4" in notes.text


def test_own_edges_with_decimal_commas_and_negative_numbers(table, load):
    root = table(heat=["-1", "-2,5", "0,25", "0,3", "-999"])
    dataset = load(root, {"bins": {"Heat": [-1, 0.3]}}, attribute_column="heat")
    low, middle, high = "heat under -1", "heat -1 to under 0.3", "heat 0.3 and over"
    assert attributes(dataset) == [middle, low, middle, high, None]


@pytest.mark.parametrize(
    ("values", "task"),
    [
        (range(1, 21), {}),
        (["1.5", "3"], {}),
        ([f"{site:03d}" for site in range(40)], {}),
        (range(1980, 2020), {"bins": {"code": []}}),
        (range(1980, 2020), {"attributes": list(range(1980, 2020))}),  # as 0.3.0 saved it
    ],
)
def test_codes_stay_categories(values, task, table, load):
    dataset = load(table(code=values), task, attribute_column="code")
    assert attributes(dataset) == list(map(str, values))


@pytest.mark.parametrize(
    ("ages", "task", "message"),
    [
        ([*AGES, "90+"], {}, r"column 'age': '90\+' is no plain number"),
        ([f"{age + 1},200.50" for age in AGES], {}, "is no plain number"),
        ([*AGES, "1,234"], {}, "'1,234' may mark decimals or thousands"),
        ([*AGES, "1.234", "0,5"], {}, "may mark decimals or thousands"),
        (AGES, {"bins": {"aeg": [30]}}, "task.bins has 'aeg'.* Did you mean 'age'"),
        (AGES, {"bins": {"age": [30, 50]}, "attributes": THIRDS}, "task.attributes lacks"),
        (["", "NA"], {"bins": {"age": [30]}}, "no row has a value for 'age'"),
    ],
)
def test_mistakes(ages, task, message, table, load):
    with pytest.raises(UserError, match=message):
        load(table(age=ages), task, attribute_column="age")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(0, 999), st.integers(-8, 12), st.sampled_from([0, 5, 2000]), st.booleans())
def test_bins_are_of_similar_size_on_any_scale(seed, power, offset, has_ties):
    numbers = (np.random.default_rng(seed).normal(size=300) + offset) * 10.0**power
    if has_ties:
        numbers[:240] = numbers.min()
    cells = pd.Series(numbers).astype("str")
    edges = find_edges(cells, "")
    indices, names = binned(cells, edges, "x", "")
    assert indices.tolist() == [sum(number >= edge for edge in edges) for number in numbers]
    shares = np.bincount(indices, minlength=len(names)) / len(numbers)
    assert shares.min() > (0.1 if has_ties else 0.22)
    assert len(names) == (2 if has_ties else 3)


def test_a_saved_config_keeps_its_edges_when_the_table_changes(table, configure, tmp_path):
    config = configure(table(age=AGES, hat=[0, 1] * 45), attribute_column=["age", "hat"])
    first = list_dataset(config)
    (tmp_path / "saved.yaml").write_text(
        dump_config(config.model_copy(update={"task": first.task}))
    )
    table(age=AGES[:40], hat=[0, 1] * 20)
    again = list_dataset(load_config(tmp_path / "saved.yaml"))
    assert again.task == first.task
    assert attributes(again) == attributes(first)[:40]


@pytest.mark.parametrize("columns", ["age", "attribute", ["attribute", "hat"], ["hat", "age"]])
def test_packed_shards_give_the_same_attributes(columns, table, configure, load, tmp_path):
    root, shards = table(age=AGES, attribute=AGES, hat=[0, 1] * 45), tmp_path / "shards"
    config = configure(root, attribute_column=columns, max_per_group=2)
    export(listing_to_pack(config), shards, config.data)
    loose = load(root, attribute_column=columns, max_per_group=2)
    for task in ({}, loose.task.model_dump()):
        for options in ({}, {"attribute_column": columns}):
            packed = load(shards, task, **options)
            assert attributes(packed) == attributes(loose)
            assert packed.task.bins == loose.task.bins
    recut = load(shards, {"bins": {"age": [45]}}, attribute_column="age")
    assert recut.task.attributes == ["age under 45", "age 45 and over"]


def test_bins_reach_prompts_only_in_the_users_words(table, load):
    root, bins = table(real_age=AGES), {"bins": {"real_age": [50]}}
    bare = load(root, bins, attribute_column="real_age").task
    assert not bare.has_attribute_words
    assert bare.group_texts() == [["a photo of a cat."]] * 2 + [["a photo of a dog."]] * 2
    phrases = {"real_age under 50": "young", "real_age 50 and over": "old"}
    worded = load(root, bins | {"phrases": phrases}, attribute_column="real_age").task
    assert worded.group_texts()[1] == ["a photo of a cat, old."]


def test_fit_may_be_given_no_attributes(notes):
    task = Task(classes=["cat", "dog"], attributes=["indoors", "outdoors"])
    dataset_of(2, {"label": [0, 1], "attribute": None}, task)
    assert not notes.text
