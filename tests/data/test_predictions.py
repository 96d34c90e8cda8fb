"""Reading the columns that hold another model's predictions."""

import numpy as np
import pandas as pd
import pytest

from lightning_clip.data.load import listing_to_pack
from lightning_clip.data.predictions import predicted_in
from lightning_clip.data.shards.write import export
from lightning_clip.utils.errors import UserError

PETS = ["cat", "guinea pig"]


@pytest.fixture
def write(root, touch):
    def write(cells, labels=PETS, split="test"):
        files = [f"{row:03d}.jpg" for row in range(len(cells))]
        touch(root, *files)
        table = {"file": files, "label": np.resize(labels, len(cells)), "ResNet": cells}
        pd.DataFrame(table | {"split": split}).to_csv(root / "metadata.csv", sep=";", index=False)
        return root

    return write


@pytest.fixture
def read(load):
    """The predicted names, in the order of the keys."""

    def read(root, task=None, column="resnet", **options):
        dataset = load(root, task, prediction_columns=[column], **options)
        indices = predicted_in(dataset.table.sort_values("key"))[column]
        return [[*dataset.task.classes, None][index] for index in indices]

    return read


@pytest.mark.parametrize(
    "cells",
    [
        ["guinea pig", "cat", ""],
        [" Guinea_Pig ", "CAT", "NA"],
        ["1", "0", "-1"],
        ["1.0", "0.0", "nan"],
        ["1,0", "cat", "unknown"],
    ],
)
def test_cells_are_read_as_labels_are(cells, write, read):
    assert read(write(cells)) == ["guinea pig", "cat", None]


@pytest.mark.parametrize(
    ("cells", "labels", "message"),
    [
        (["cat", "cats"], PETS, r"'resnet': unknown prediction 'cats' in row 3 .* mean 'cat'"),
        (["1", "2"], PETS, "unknown prediction '2'.* index from 0"),
        (["1.0", "0.93"], PETS, "'0.93' in row 3 .* looks like a probability"),
        (["1e-05", "1"], PETS, "looks like a probability"),
        (["[0.1, 0.9]", "[0.8, 0.2]"], PETS, "looks like a probability"),
        (["cat|guinea pig", "cat"], PETS, "looks like a list of predictions"),
        (["0", "1"], ["1", "2"], "'0' can only be an index, while '1' may be"),
    ],
)
def test_a_cell_that_is_no_class_is_refused(cells, labels, message, write, read):
    with pytest.raises(UserError, match=message):
        read(write(cells, labels))


def test_classes_may_be_numbers(write, read):
    assert read(write(["3", "1.5"], ["1.5", "3"])) == ["3", "1.5"]
    assert read(write(["1", "-1"], ["-1", "1"])) == ["1", "-1"]


def test_a_missing_column_is_refused(write, read):
    with pytest.raises(UserError, match=r"no further column 'resnt'.* 'ResNet'"):
        read(write(PETS), column="resnt")


@pytest.mark.parametrize(
    ("classes", "wanted"),
    [
        ([], ["waterbird", "landbird"]),
        (["waterbird", "landbird"], ["waterbird", "landbird"]),
        (["land bird", "sea bird"], ["sea bird", "land bird"]),
    ],
)
@pytest.mark.parametrize("cells", [("1", "0"), ("Waterbird", "landbird")])
def test_indices_count_as_a_known_datasets_labels_do(classes, wanted, cells, root, touch, read):
    touch(root, "a.jpg", "b.jpg")
    (root / "metadata.csv").write_text(
        "img_filename,y,split,place,place_filename,resnet\n"
        f"a.jpg,1,2,0,x,{cells[0]}\nb.jpg,0,2,1,x,{cells[1]}\n"
    )
    assert read(root, {"classes": classes}) == wanted


def test_packed_shards_keep_the_column_and_the_order_of_its_indices(
    write, configure, read, tmp_path
):
    config = configure(write(["0", "1", "cat"]), {"classes": PETS[::-1]})
    export(listing_to_pack(config), tmp_path / "shards", config.data)
    for task in ({}, {"classes": PETS}):
        assert read(tmp_path / "shards", task) == ["guinea pig", "cat", "cat"]


def test_a_sample_keeps_each_images_prediction(write, load):
    table = load(write(PETS * 20), prediction_columns=["resnet"], max_per_group=3).table
    assert predicted_in(table)["resnet"].tolist() == table["label"].tolist()
    assert len(table) == 6


def test_indices_in_another_order_are_pointed_out(write, read, notes):
    read(write(["0", "1"] * 30))
    read(write(["0", "0"] * 30))
    assert not notes.text
    read(write(["1", "0"] * 27 + ["0", "1"] * 3))
    assert "agrees with 10% of the labels, and would agree with 90%" in notes.text


def test_a_drawn_split_may_score_what_the_model_learnt_from(write, read, notes):
    read(write(PETS * 10, split=""))
    assert "may be ones that 'resnet' learnt from" in notes.text
