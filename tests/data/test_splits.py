import random
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from lightning_clip.data.splits import draw_splits
from lightning_clip.utils.errors import UserError

SIZES = {("cat", "in"): 100, ("cat", "out"): 10, ("dog", "in"): 2, ("dog", "out"): 1}
ROWS = [f"{y}{a}{i}.jpg,{y},{a}" for (y, a), size in SIZES.items() for i in range(size)]
HEADER = "file,label,attribute"


def test_a_drawn_split_leaves_no_group_out_and_is_announced(listed, load, named, notes):
    dataset = load(listed(HEADER, *ROWS, "new.jpg,,in"))
    counts = Counter(named(dataset).values())
    found = [[counts[*group, split] for split in ("train", "val", "test")] for group in SIZES]
    assert min(found[1]) > 0 and found[2:] == [[1, 0, 1], [0, 0, 1]]
    assert named(dataset)["new.jpg"] == (None, "in", "test")
    assert dataset.train_counts.tolist() == [[found[0][0], found[1][0]], [1, 0]]
    assert "drawn with seed 0" in notes.text


def drawn(labels, seed, fractions=(0.5, 0.2, 0.3)):
    table = pd.DataFrame({"label": labels, "attribute": -1, "unit": range(len(labels))})
    return draw_splits(table, table["unit"].astype("str"), fractions, seed)


def test_splits_get_their_shares():
    shares = drawn([0] * 20_000, seed=0, fractions=(6, 1, 3)).value_counts(normalize=True)
    assert shares.to_dict() == pytest.approx({"train": 0.6, "val": 0.1, "test": 0.3}, abs=0.01)


@pytest.mark.parametrize("seed", range(5))
def test_small_groups_fill_test_then_train_then_val(seed):
    sizes = [1, 2, 3, 4, 5, 6, 9] * 10
    labels = np.repeat(range(len(sizes)), sizes)
    for size, (_, splits) in zip(sizes, drawn(labels, seed).groupby(labels), strict=True):
        due = {"test"} if size == 1 else {"test", "train"} if size < 5 else {"test", "train", "val"}
        assert set(splits) >= due


def test_an_image_keeps_its_split(root, load):
    rng = np.random.default_rng(0)
    pictures = [Image.fromarray(rng.integers(0, 256, (16, 16, 3), "u1")) for _ in range(120)]
    labels = rng.choice(["cat", "dog"], 120)

    def splits(files, labels, folder=root):
        for picture, file in zip(pictures, files, strict=False):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            picture.save(folder / file)
        if folder == root:
            pd.DataFrame({"file": files, "label": labels}).to_csv(root / "metadata.csv")
        return load(folder).table.set_index("key")["split"][files].tolist()

    files = [f"{number}.png" for number in range(120)]
    first = splits(files, labels)
    assert set(first) == {"train", "val", "test"}
    assert splits([str(root / file) for file in files], labels) == first
    assert splits(files, rng.permutation(labels)) == first
    assert splits(files[:90], labels[:90]) == first[:90]
    renamed = [f"{label}/photo {number}.png" for number, label in enumerate(labels)]
    assert splits(renamed, None, root.with_name("sorted")) == first


def test_a_sample_is_the_same_with_full_paths(root, listed, load):
    keys = load(listed(HEADER, *ROWS), max_per_group=3).table["key"]
    full = load(listed(HEADER, *(f"{root}/{row}" for row in ROWS)), max_per_group=3).table["key"]
    assert full.tolist() == (f"{root}/" + keys).tolist()


def test_rows_that_spell_a_blank_unit_stand_alone(listed, load):
    rows = [
        f"{i}.jpg,{'ab'[i % 2]},{name}" for i, name in enumerate(["NA", "NA", "-1", "-1", 7, 7])
    ]
    assert load(listed("file,label,patient", *rows), unit="patient").table["unit"].nunique() == 5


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
