import random
from collections import Counter

import pytest

from lightning_clip.errors import UserError

SIZES = {("cat", "in"): 100, ("cat", "out"): 10, ("dog", "in"): 2, ("dog", "out"): 1}
ROWS = [f"{y}{a}{i}.jpg,{y},{a}" for (y, a), size in SIZES.items() for i in range(size)]
HEADER = "file,label,attribute"


def test_a_drawn_split_is_stratified_and_announced(listed, load, named, notes):
    dataset = load(listed(HEADER, *ROWS, "new.jpg,,in"))
    counts = Counter(named(dataset).values())
    found = [[counts[*group, split] for split in ("train", "val", "test")] for group in SIZES]
    assert found == [[50, 20, 30], [5, 2, 3], [1, 0, 1], [0, 0, 1]]
    assert named(dataset)["new.jpg"] == (None, "in", "test")
    assert dataset.train_counts.tolist() == [[50, 5], [1, 0]]
    assert "drawn with seed 0" in notes.text


def test_draws_depend_on_the_seed_and_not_on_row_order(listed, load, named):
    first = named(load(listed(HEADER, *ROWS), max_per_group=4))
    root = listed(HEADER, *reversed(ROWS))
    assert named(load(root, max_per_group=4)) == first
    assert named(load(root, max_per_group=4, seed=1)) != first


def test_everything_can_be_scored(listed, load):
    assert set(load(listed(HEADER, *ROWS), split_fractions=(0, 0, 1)).table["split"]) == {"test"}


def test_without_any_label_every_image_is_predicted(listed, load):
    dataset = load(listed("file", "a.jpg", "b.jpg"), {"classes": ["cat", "dog"]})
    assert dataset.table[["label", "split"]].to_numpy().tolist() == [[-1, "test"]] * 2


def test_max_per_group_samples_each_split_after_counting_train(listed, load, named):
    root = listed(HEADER, *ROWS)
    whole, sample = load(root), load(root, max_per_group=3)
    sizes = Counter(named(whole).values())
    assert Counter(named(sample).values()) == {cell: min(n, 3) for cell, n in sizes.items()}
    assert named(sample).items() <= named(whole).items()
    assert sample.train_counts.tolist() == whole.train_counts.tolist()
    assert sample.table.index.tolist() == list(range(len(sample.table)))


@pytest.mark.parametrize("seed", range(5))
def test_a_unit_stays_in_one_split(seed, listed, load):
    rng = random.Random(seed)
    patients = ["", *range(25)]
    rows = [f"{i}.jpg,{rng.choice(['a', 'b', ''])},{rng.choice(patients)}" for i in range(90)]
    table = load(listed("file,label,patient", *rows), unit="patient", seed=seed).table
    known, blank = table[table["patient"] != ""], table[table["patient"] == ""]
    assert (known.groupby("patient")[["split", "unit"]].nunique() == 1).all(axis=None)
    assert table["unit"].nunique() == known["patient"].nunique() + len(blank)
    assert set(table["split"]) == {"train", "val", "test"}


def test_a_unit_in_train_and_test_is_refused(listed, load):
    root = listed("file,label,split,unit", "a.jpg,x,train,7", "b.jpg,y,test,8", "c.jpg,y,test,7")
    with pytest.raises(UserError, match=r"unit '7'.*row 4 \('c.jpg'\) in test and row 2.*train"):
        load(root, unit="unit")


def test_train_counts_without_attributes_have_one_column(listed, load):
    root = listed("file,label,split", "a,x,train", "b,x,train", "c,,train", "d,y,test")
    assert load(root).train_counts.tolist() == [[2], [0]]
