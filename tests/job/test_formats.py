"""The classifier format, spelled out. A change that fails here needs a migration."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import xxhash

import lightning_clip

BALANCED = "bias prior.bias prior.parents prior.weight seen weight"
DAT = "bank centres classes groups owners picks sets sizes"
STATE = {
    "zero_shot": "classes",
    "group_prompts": "groups",
    "fine_grained": "class_count parents subclasses",
    "orth_cali": "classes",
    "roboshot": "amplified classes removed",
    "tie": "attributes classes shifts",
    "tie_star": "attributes classes shifts",
    "linear_probe": "bias centre spread weight",
    "dfr": "bias centre chosen_c spread weight",
    "dat": DAT,
    "dat_star": DAT,
    "label_free": "bias class_count parents weight",
    "balanced": BALANCED,
    "balanced_star": BALANCED,
}


def test_methods_store_their_state_under_the_names_of_version_2(predict):
    predict("--methods", f"[{', '.join(STATE)}]")
    for method, names in STATE.items():
        folder = Path("out/classifiers", method)
        values = json.loads((folder / "classifier.json").read_bytes())["method"]["values"]
        tensors = safetensors.numpy.load_file(folder / "tensors.safetensors")
        own = {name for name in tensors if not name.startswith("@")}  # not the classifier's parts
        assert {*values, *own} == set(names.split()), method


def test_a_classifier_of_version_1_opens(tmp_path):
    eye, zeros, both = np.eye(2, dtype="f4"), np.zeros(2, "f4"), np.arange(2)
    own = {"weight": np.eye(4, 2, dtype="f4"), "bias": zeros, "seen": both}
    prior = {"prior.weight": eye, "prior.bias": zeros, "prior.parents": both}
    tensors = safetensors.numpy.save(own | prior)
    inner = {"name": "label_free", "settings": {}, "values": {"class_count": 2}, "parts": {}}
    description = {
        "version": 1,
        "method": {
            "name": "balanced",
            "settings": {"pool": ["train", "val"]},
            "values": {},
            "parts": {"prior": inner},
        },
        "config": {"task": {"classes": ["cat", "dog"]}, "trainer": {"precision": "32-true"}},
        "backbone": {"weights": "0" * 32},
        "width": 2,
        "tensors": xxhash.xxh3_128_hexdigest(tensors),
    }
    (tmp_path / "classifier.json").write_text(json.dumps(description))
    (tmp_path / "tensors.safetensors").write_bytes(tensors)
    table = lightning_clip.classify_embeddings(tmp_path, [[0.6, 0.8], [1, 0]])
    assert table.prediction.tolist() == ["dog", "cat"]
    assert np.exp(table["score:cat"][1]) == pytest.approx(np.e / (np.e + 1))
