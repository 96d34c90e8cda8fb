"""Hand edits to classifier.json: a new name works, and what the tensors contradict is refused."""

import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
import xxhash

import lightning_clip
from lightning_clip import UserError

ROWS = torch.randn(24, 16, generator=torch.Generator().manual_seed(0))
TASK = {"classes": ["cat", "dog", "fox"], "attributes": ["indoors", "outdoors"]}
DESCRIPTION, TENSORS = Path("saved/classifier.json"), Path("saved/tensors.safetensors")


@pytest.fixture(scope="module")
def fitted(tiny_clip, tmp_path_factory):
    options = {"model": {"name": tiny_clip}, "cache_dir": tmp_path_factory.mktemp("cache")}
    labels, attributes = [0, 1, 2] * 8, [0, 1] * 12
    return {
        name: lightning_clip.fit(name, ROWS, labels, attributes, task=TASK, **options)
        for name in ("zero_shot", "tie", "balanced")
    }


def edit(option, value):
    description = section = json.loads(DESCRIPTION.read_bytes())
    *path, last = option.split(".")
    for key in path:
        section = section[key]
    section[last] = value
    DESCRIPTION.write_text(json.dumps(description))


def as_release_0_2():
    """Its tensors held no copy of the description."""
    TENSORS.write_bytes(safetensors.torch.save(safetensors.torch.load(TENSORS.read_bytes())))
    edit("tensors", xxhash.xxh3_128_hexdigest(TENSORS.read_bytes()))


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("config.task.classes", ["cat", "dog", "fox", "owl"], "lists 4 classes, and 3 were"),
        ("config.task.classes", ["cat", "dog"], "lists 2 classes, and 3 were"),
        ("config.task.classes", ["cat", "fox", "dog"], "'fox' in another place"),
        ("config.task.classes", ["dog", "fox", "owl"], "'dog' in another place"),
        ("config.task.classes", ["owl", "owl", "fox"], "'owl' twice"),
        ("config.task.classes", None, "damaged"),
        ("config.task.attributes", ["outdoors", "indoors"], "among the attributes"),
        ("config.task.class_prompts", ["a {class}"], "its task"),
        ("method.name", "label_free", "its method"),
        ("method.parts", {}, "its method"),
        ("backbone", {}, "its backbone"),
        ("width", 8, "its width"),
        ("config", [], "damaged"),
    ],
)
def test_an_edit_is_refused_in_one_line(fitted, option, value, message):
    fitted["balanced"].save("saved")
    edit(option, value)
    with pytest.raises(UserError, match=f"^saved.*{message}.*$"):
        lightning_clip.classify_embeddings("saved", ROWS)


@pytest.mark.parametrize("method", ["zero_shot", "tie", "balanced"])
def test_a_class_added_to_a_classifier_of_release_0_2_is_refused(fitted, method):
    fitted[method].save("saved")
    as_release_0_2()
    assert lightning_clip.Classifier.load("saved").classes == TASK["classes"]
    edit("config.task.classes", ["ant", *TASK["classes"]])
    with pytest.raises(UserError, match="lists 4 classes, and 3 were"):
        lightning_clip.Classifier.load("saved")


def test_a_classifier_of_release_0_2_is_saved_over_unless_it_was_edited(fitted):
    fitted["balanced"].save("saved")
    as_release_0_2()
    fitted["zero_shot"].save("saved")
    as_release_0_2()
    os.utime(TENSORS, (0, 0))
    edit("config.task.classes", ["cat", "Hund", "fox"])
    with pytest.raises(UserError, match="would be lost"):
        fitted["balanced"].save("saved")


@pytest.mark.parametrize("is_old", [False, True])
def test_classes_may_be_renamed_and_the_model_moved(fitted, is_old):
    fitted["balanced"].save("saved")
    expected = lightning_clip.classify_embeddings("saved", ROWS).prediction
    if is_old:
        as_release_0_2()
    edit("config.task.classes", ["cat", "Hund", "fox"])
    edit("config.model.name", "local-dir:elsewhere")
    found = lightning_clip.classify_embeddings(Path("saved").rename("shipped"), ROWS).prediction
    assert "Hund" in set(found)
    assert found.tolist() == expected.replace("dog", "Hund").tolist()


def test_a_classifier_of_release_0_2_opens_under_another_default_device(fitted):
    fitted["balanced"].save("saved")
    expected = lightning_clip.classify_embeddings("saved", ROWS)
    as_release_0_2()
    with torch.device("meta"):
        loaded = lightning_clip.Classifier.load("saved")
    assert lightning_clip.classify_embeddings(loaded, ROWS).equals(expected)
