"""What earlier releases stored still opens. `build.py` had each of them write its archive."""

import json
import runpy
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import lightning_clip
from lightning_clip import Classifier, Queries
from lightning_clip.cli.arguments import parse
from lightning_clip.serving import classify
from lightning_clip.studies.collect import command as collect

HERE = Path(__file__).parent
RELEASES = sorted(path.name.removesuffix(".tar.xz") for path in HERE.glob("*.tar.xz"))
CLASSES, ATTRIBUTES = ["cat", "dog", "fox"], ["indoors", "outdoors"]
PLUG_IN = "old_plug_in.NearestMean"

pytestmark = pytest.mark.parametrize("release", RELEASES)


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    """The options that say where the models are now."""
    folder = tmp_path_factory.mktemp("models")
    runpy.run_path(str(HERE / "build.py"))["write_models"](folder)
    return {
        "model": {"name": f"local-dir:{folder / 'clip'}"},
        "blip": {"model": str(folder / "blip")},
        "cache_dir": folder / "cache",
        "trainer": {"accelerator": "cpu"},
    }


@pytest.fixture(autouse=True)
def unpacked(release, isolated, monkeypatch):
    monkeypatch.syspath_prepend(HERE)  # for the plug-in
    with tarfile.open(HERE / f"{release}.tar.xz") as archive:
        archive.extractall(filter="data")


def predictions(folder):
    return pd.read_parquet(f"{folder}/predictions.parquet").set_index("key").sort_index()


def scores(table, prefix):
    return table[[f"{prefix}:{name}" for name in CLASSES]].to_numpy()


def contents(folder):
    files = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def test_every_classifier_gives_the_scores_that_it_gave():
    stored, before = np.load("embeddings.npz"), predictions("every_method")
    rows = [stored["keys"].tolist().index(key) for key in before.index]
    attributes = torch.tensor([ATTRIBUTES.index(name) for name in before["attribute"]])
    queries = Queries(torch.from_numpy(stored["embeddings"][rows]), attributes)
    names = json.loads(Path("every_method/metrics.json").read_bytes())["methods"].keys()
    assert len(names) >= 18
    for name in sorted(names - {"blip_clip_caption"}):  # which needs captions: see the next test
        loaded = Classifier.load(f"every_method/classifiers/{name}")
        loaded.save(f"copies/{name}")
        # DAT raises a float32 density to the power lambda, which multiplies its rounding. The last
        # bit of an embedding moves these scores by up to 4e-4, and 0.2.0's are 3e-4 from exact.
        rtol = 1e-4 * (loaded.method.lambda_ if name.startswith("dat") else 1)
        for classifier in (loaded, Classifier.load(f"copies/{name}")):
            found = classifier.method.score(queries)
            assert_allclose(found, scores(before, name), rtol=rtol, atol=1e-4, err_msg=name)
            assert [CLASSES[best] for best in found.argmax(1)] == before[name].tolist()


@pytest.mark.parametrize("name", ["balanced", "blip_clip_caption", PLUG_IN])
def test_a_classifier_accepts_its_model_and_classifies_the_shards_as_it_did(moved, name):
    table = lightning_clip.classify(f"every_method/classifiers/{name}", "shards/test", **moved)
    found, before = table.set_index("key").sort_index(), predictions("every_method")
    assert found["prediction"].to_dict() == before[name].to_dict()
    assert_allclose(scores(found, "score"), scores(before, name), rtol=1e-2, atol=1e-3)


def test_a_predictor_classifies_the_images_as_their_run_did(moved):
    before, files = predictions("every_method"), {}
    with tarfile.open("shards/test/000000.tar") as shard:
        members = {member.name: shard.extractfile(member).read() for member in shard}
    for name in [name for name in members if name.endswith(".json")]:
        files[json.loads(members[name])["key"]] = members[name.replace(".json", ".png")]
    options = {name: moved[name] for name in ("model", "trainer")}
    for name in ("zero_shot", "balanced", "dat", "blip_clip_image", PLUG_IN):
        predictor = lightning_clip.Predictor.load(f"every_method/classifiers/{name}", **options)
        found = predictor(files[key] for key in before.index)
        assert found["prediction"].tolist() == before[name].tolist()
        assert_allclose(scores(found, "score"), scores(before, name), rtol=1e-2, atol=1e-3)
    with pytest.raises(lightning_clip.UserError, match="needs a caption"):
        lightning_clip.Predictor.load("every_method/classifiers/blip_clip_caption", **options)


def test_a_run_repeats_from_its_config_and_shards_and_its_folder_loses_nothing(moved):
    shutil.copytree("two_methods", "before")
    here = {"data": {"root": "shards"}, "output_dir": "two_methods"}
    lightning_clip.predict("two_methods/config.yaml", **here, **moved)
    found, before = predictions("two_methods"), predictions("before")
    columns = ["label", "attribute", "zero_shot"]
    assert found[columns].to_dict() == before[columns].to_dict()
    assert_allclose(scores(found, "zero_shot"), scores(before, "zero_shot"), atol=1e-4)
    pool = json.loads(Path("two_methods/metrics.json").read_bytes())["methods"]["dat"]["pool"]
    assert pool["images"] == pool["class_labels"] == pool["attribute_labels"] == 45
    # The shards have moved since, so this counts as another run.
    kept, old = contents("two_methods/earlier_runs/1"), contents("before")
    assert all(kept[name] == old[name] for name in old if name.parts[0] != ".lightning_clip")


def test_results_are_collected_into_the_folder_of_an_earlier_table():
    before = pd.read_csv("table/table.csv").set_index("method")
    collect.run(**parse(["collect", "every_method", "--output", "table"])[1])
    found = pd.read_csv("table/table.csv").set_index("method")
    figures = ["labels", "worst_group", "mean", "train_weighted_mean", "images"]
    pd.testing.assert_frame_equal(found[figures].sort_index(), before[figures].sort_index())


def test_classify_replaces_its_earlier_output(moved):
    before = pd.read_parquet("classified.parquet")
    line = "classify --classifier every_method/classifiers/zero_shot --images shards/val "
    line += "--output classified.parquet --trainer.accelerator cpu --model.name"
    classify.run(**parse([*line.split(), moved["model"]["name"]])[1])
    assert (len(before), len(pd.read_parquet("classified.parquet"))) == (12, 18)
