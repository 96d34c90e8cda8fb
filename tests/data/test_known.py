import os
import shutil
from collections import Counter
from pathlib import Path

import pytest

from lightning_clip.data.sources.known import DATASETS
from lightning_clip.methods.registry import checked_settings
from lightning_clip.utils.errors import UserError

REAL = Path(os.environ.get("LIGHTNING_CLIP_TEST_DATA", ""))
needs_real_files = pytest.mark.skipif(Path() == REAL, reason="LIGHTNING_CLIP_TEST_DATA is not set")

BIRDS = """img_id,img_filename,y,split,place,place_filename
1,003.Sooty_Albatross/a.jpg,1,0,0,/b/bamboo_forest/1.jpg
2,017.Cardinal/b.jpg,0,2,1,/l/lake/natural/2.jpg
"""


@pytest.fixture
def birds(root, touch):
    folder = root / "waterbirds_v1.0"
    touch(folder, "003.Sooty_Albatross/a.jpg", "017.Cardinal/b.jpg")
    (folder / "metadata.csv").write_text(BIRDS)
    return folder


@pytest.mark.parametrize("name", ["demo", *DATASETS])
def test_shipped_configs_are_valid(name, configure):
    config = configure(shipped=name)
    assert config.data.dataset == name
    for method in [*config.methods, *config.settings]:
        checked_settings(method, config.settings.get(method, {}))


def test_waterbirds_by_name_or_by_sight(birds, load, named, notes):
    for dataset in (load(birds.parent, shipped="waterbirds"), load(birds)):
        assert list(named(dataset).values()) == [
            ("waterbird", "land", "train"),
            ("landbird", "water", "test"),
        ]
        assert dataset.table["subclass"].tolist() == ["Sooty Albatross", "Cardinal"]
        assert dataset.table["subattribute"].tolist() == ["bamboo forest", "lake"]
    assert "train has 0/0/1/0 images in place of 3498/184/56/1057" in notes.text


def test_waterbirds_classes_may_be_reordered_or_renamed(birds, load):
    assert load(birds, {"classes": ["waterbird", "landbird"]}).table["label"].tolist() == [0, 1]
    assert load(birds, {"classes": ["land bird", "sea bird"]}).table["label"].tolist() == [1, 0]


def test_waterbirds_with_a_table_from_elsewhere(birds, load, tmp_path):
    other = tmp_path / "other.csv"
    (birds / "metadata.csv").unlink()
    for text in (BIRDS.replace(",0,2,", ",1,2,"), "file,label\n017.Cardinal/b.jpg,waterbird"):
        other.write_text(text)
        assert set(load(birds, shipped="waterbirds", metadata=str(other)).table["label"]) == {1}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",0,2,", ",0,3,", "row 3 has '3' as its split"),
        (",place,", ",where,", "no column 'place'"),
        ("img_filename", "name", "does not hold Waterbirds' metadata.csv.*img_filename"),
    ],
)
def test_damaged_waterbirds(old, new, message, birds, load):
    (birds / "metadata.csv").write_text(BIRDS.replace(old, new))
    with pytest.raises(UserError, match=message):
        load(birds, shipped="waterbirds")


CELEBA_TEXT = "3\nBlond_Hair Male Young \n1.jpg  1 -1  1\n2.jpg -1  1  1\n3.jpg -1 -1 -1\n"
CELEBA_CSV = "image_id,Blond_Hair,Male,Young\r\n1.jpg,1,-1,1\r\n2.jpg,-1,1,1\r\n3.jpg,-1,-1,-1\r\n"
PARTITION = "3.jpg 2\n1.jpg 0\n2.jpg 1\n"
AS_TEXT = ("txt", CELEBA_TEXT, PARTITION)
AS_CSV = ("csv", CELEBA_CSV, "image_id,partition\n" + PARTITION.replace(" ", ","))


@pytest.mark.parametrize(
    ("images", "marks", "splits", "form"),
    [
        ("Img/img_align_celeba", "Anno", "Eval", AS_TEXT),
        ("celeba/img_align_celeba", "celeba", "celeba", AS_TEXT),
        ("img_align_celeba/img_align_celeba", ".", ".", AS_CSV),
        ("celebA_v1.0/img_align_celeba", "celebA_v1.0", "celebA_v1.0", AS_CSV),
    ],
    ids=["authors", "torchvision", "kaggle", "wilds"],
)
def test_celeba(images, marks, splits, form, root, touch, load, named):
    suffix, marks_text, splits_text = form
    tables = {
        f"{marks}/list_attr_celeba.{suffix}": marks_text,
        f"{splits}/list_eval_partition.{suffix}": splits_text,
    }
    touch(root, *tables, *(f"{images}/{number}.jpg" for number in (1, 2, 3)))
    for name, text in tables.items():
        (root / name).write_bytes(text.encode())
    assert list(named(load(root, shipped="celeba")).values()) == [
        ("blond", "female", "train"),
        ("not blond", "male", "val"),
        ("not blond", "female", "test"),
    ]
    by_age = load(root, {"attributes": ["old", "young"]}, "celeba", attribute_column="Young")
    assert by_age.table["attribute"].tolist() == [1, 1, 0]
    both = named(load(root, shipped="celeba", attribute_column=["Male", "Young"]))
    assert [row[1] for row in both.values()] == [
        "female, Young=1",
        "male, Young=1",
        "female, Young=0",
    ]
    (root / name).write_text(splits_text.replace("2.jpg", "4.jpg"))
    with pytest.raises(UserError, match=r"one split for '2\.jpg'"):
        load(root, shipped="celeba")


@pytest.mark.parametrize("is_kaggle", [False, True])
def test_cats_are_scored_on_imagenet_train_and_fitted_on_val(is_kaggle, root, touch, load, named):
    folder = root / "ILSVRC/Data/CLS-LOC" if is_kaggle else root
    val = "val/v1.JPEG" if is_kaggle else "val/n02130308/v1.JPEG"
    touch(folder, "train/n02123045/a.JPEG", "train/n02129165/b.JPEG", "train/n01440764/c.JPEG", val)
    solution = "ImageId,PredictionString\nv1,n02130308 1 2 3 4\nv2,n01440764 1 2 3 4"
    (root / "LOC_val_solution.csv").write_text(solution)
    dataset = load(root, shipped="cats")
    assert named(dataset) == {
        "train/n02123045/a.JPEG": ("small cat", None, "test"),
        "train/n02129165/b.JPEG": ("big cat", None, "test"),
        val: ("small cat", None, "train"),
    }
    assert dataset.table["subclass"].tolist() == ["tabby", "lion", "cheetah"]


@pytest.mark.parametrize("finding", ["COVID-19", '"COVID-19, ARDS"', "Pneumonia/Viral/COVID-19"])
def test_covid_keeps_the_published_test_rows_without_a_leak(finding, root, touch, load, named):
    rows = [f"{i},F,Pneumonia/Viral/SARS,PA,o{i}.png," for i in range(100)]
    rows += [f"c{i % 230},M,{finding},AP Supine,c{i}.png," for i in range(231)]
    rows += ["x,M,COVID-19,Axial,ct.png,", "y,,COVID-19,PA,unknown.png,"]
    touch(root / "images", *(row.split(",")[-2] for row in rows))
    (root / "metadata.csv").write_text("\n".join(["patientid,sex,finding,view,filename,", *rows]))
    found = named(load(root, shipped="covid"))
    assert Counter(found.values()) == {
        ("other", "female", "train"): 76,
        ("other", "female", "val"): 19,
        ("other", "female", "test"): 5,
        ("COVID-19", "male", "train"): 182,
        ("COVID-19", "male", "val"): 46,
        ("COVID-19", "male", "test"): 2,
    }
    assert "images/c0.png" not in found  # the same patient as c230.png


def test_fmow(root, touch, load, named):
    (root / "rgb_metadata.csv").write_text(
        "split,img_filename,category,timestamp,country_code\n"
        "seq,x,false_detection,2016-01-01T00:00:00Z,USA\n"
        "train,x,airport_hangar,2012-12-31T23:59:59Z,NAM\n"
        "train,x,zoo,2013-01-01T00:00:00Z,USA\n"
        "val,x,airport,2015-06-01T10:00:00.123Z,USA\n"
        "val,x,airport,2012-06-01T10:00:00Z,USA\n"
        "test,x,zoo,2016-01-01T00:00:00Z,KO-\n"
        "test,x,zoo,2015-01-01T00:00:00Z,USA\n"
    )
    (root / "country_code_mapping.csv").write_text("alpha-3,region\nNAM,Africa\nUSA,Americas\nATA,")
    touch(root, *(f"images/rgb_img_{row}.png" for row in range(7)))
    dataset = load(root, shipped="fmow")
    assert named(dataset) == {
        "images/rgb_img_1.png": ("airport hangar", "Africa", "train"),
        "images/rgb_img_3.png": ("airport", "Americas", "val"),
        "images/rgb_img_5.png": ("zoo", None, "test"),
    }
    assert dataset.task.classes == ["airport", "airport hangar", "zoo"]


def test_the_demo_is_drawn_once_with_a_planted_cue(load):
    dataset = load(shipped="demo")
    assert dataset.train_counts.tolist() == [[70, 20], [20, 70]]
    paths = [Path(path) for path in dataset.table["_path"]]
    assert len({path.read_bytes() for path in paths}) == 400
    written = paths[0].stat().st_mtime_ns
    assert load(shipped="demo").table.equals(dataset.table)
    assert paths[0].stat().st_mtime_ns == written


@needs_real_files
def test_the_official_waterbirds_table_has_the_official_counts(configure):
    path, dataset = REAL / "layouts/waterbirds/metadata.csv", DATASETS["waterbirds"]
    listing, task = dataset.read(path, path), configure(shipped="waterbirds").task
    assert dataset.difference(listing) is None
    for role, column, finer, names in [
        ("label", "subclass", task.subclasses, task.classes),
        ("attribute", "subattribute", task.subattributes, task.attributes),
    ]:
        found = listing.table.groupby(role)[column].agg(set).tolist()
        assert found == [set(finer[name]) for name in names]


@needs_real_files
def test_the_standin(load):
    dataset = load(REAL / "waterbirds_standin", shipped="waterbirds")
    assert dataset.train_counts.tolist() == [[2189, 119], [40, 682]]
    assert dataset.table["split"].value_counts()["test"] == 3625


@needs_real_files
def test_both_real_forms_of_celeba_agree():
    paths = [REAL / f"layouts/celeba/list_attr_celeba.{suffix}" for suffix in ("txt", "csv")]
    text, csv = (DATASETS["celeba"].read(path, path).table for path in paths)
    assert text.equals(csv)
    lines = [line.split() for line in paths[0].read_text().splitlines()[2:]]
    assert text["label"].tolist() == [cells[10] == "1" for cells in lines]
    assert text["attribute"].tolist() == [cells[21] == "1" for cells in lines]


@needs_real_files
@pytest.mark.parametrize("name", ["metadata.csv", "metadata_later_release.csv"])
def test_real_covid_tables(name, root, touch, load):
    path = shutil.copy(REAL / "layouts/covid" / name, root / "metadata.csv")
    touch(root, *DATASETS["covid"].read(path, path).table["key"])
    table = load(root, shipped="covid", evaluate="train").table
    assert table.iloc[0][["patientid", "label", "attribute"]].tolist() == ["2", 1, 1]
    assert set(table["modality"]) == {"X-ray"}
