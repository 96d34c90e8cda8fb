"""Methods of the user's own: what they may hold, their seeds, and their failures."""

import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import lightning_clip
from lightning_clip import Classifier, UserError
from lightning_clip.methods.storage import put_together

HERE = Path(__file__).parent
LOAD = """
import sys, numpy, lightning_clip
rows = numpy.load("rows.npy")
for name in sys.argv[1:]:
    table = lightning_clip.classify_embeddings(f"out/classifiers/{name}", rows)
    numpy.save(f"{name}.npy", table.filter(like="score:"))
"""


@pytest.fixture(autouse=True)
def importable(always_isolated, monkeypatch):
    shutil.copy(HERE / "plug_ins.py", ".")  # for other processes
    monkeypatch.syspath_prepend(HERE)


def run(*methods, **options):
    return lightning_clip.predict("pets.yaml", methods=list(methods), **options)


def fit(name, **options):
    rows = torch.randn(40, 16, generator=torch.Generator().manual_seed(0))
    return lightning_clip.fit(name, rows, (rows[:, 0] > 0).long(), config="pets.yaml", **options)


def generators():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def test_the_manuals_examples_learn(predict):
    page = (HERE.parents[1] / "docs/extending.md").read_text("utf-8")
    Path("my_methods.py").write_text("".join(re.findall("```python\n(.*?)```", page, re.DOTALL)))
    names = ["my_methods.NearestMean", "my_methods.SmallNetwork"]
    found = predict("--methods", json.dumps(names), f"--settings.{names[0]}.text_weight", 0)
    assert all(found[name].tolist() == found.label.tolist() for name in names)


def test_what_researchers_keep_gives_the_same_scores_in_a_new_process(pets, start):
    kinds = ("Mlp", "OwnModule", "Sklearn", "Collections", "RulesOut", "Normed", "Adapts")
    names = [f"plug_ins.{kind}" for kind in kinds]
    results = run(*names)
    data = results.run.data
    np.save("rows.npy", data.embeddings[data.rows(["test"])])
    process = start("-c", LOAD, *names)
    assert (process.communicate()[0], process.returncode) == ("", 0)
    for name in names:
        error = 1e-2 if name == "plug_ins.RulesOut" else 1e-4  # it rounds to bfloat16
        assert_allclose(np.load(f"{name}.npy"), results.run.scores[name], atol=error, err_msg=name)
    saved = json.loads(Path("out/classifiers/plug_ins.Mlp/classifier.json").read_bytes())
    assert saved["method"]["left_out"] == ["optimizer (Adam)", "prompts (Prompts)"]
    again = lightning_clip.predict("out/config.yaml", output_dir="again")
    assert all(torch.equal(again.run.scores[name], results.run.scores[name]) for name in names)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_network_trains_whatever_the_callers_mode_and_scores_in_eval_mode(pets, mode):
    with mode():
        classifier = fit("plug_ins.Mlp")
    assert classifier.method.losses[-1] < classifier.method.losses[0] / 2
    rows = torch.eye(16)
    together = lightning_clip.classify_embeddings(classifier, rows).filter(like="score:")
    alone = lightning_clip.classify_embeddings(classifier, rows[3:4]).filter(like="score:")
    assert_allclose(alone, together[3:4], atol=1e-5)


def test_moving_takes_networks_and_collections_along_and_leaves_the_original(pets):
    method = fit("plug_ins.Collections").method
    for found, device in ((method.to(torch.device("meta")), "meta"), (method, "cpu")):
        tensors = [*found.members[1, "train"], *found.others[1].net.state_dict().values()]
        assert {tensor.device.type for tensor in tensors} == {found.device.type} == {device}


def test_the_seed_alone_decides_a_plug_ins_draws(pets):
    def scores(*before, seed):
        return run(*before, "plug_ins.Dice", seed=seed).run.scores["plug_ins.Dice"]

    state = generators()
    assert torch.equal(scores(seed=3), scores("plug_ins.Mlp", "dat", seed=3))
    drawn = Classifier.load("out/classifiers/plug_ins.Dice").method.drawn
    assert drawn[1:3] == [random.Random(3).random(), np.random.RandomState(3).rand()]
    assert fit("plug_ins.Dice", seed=3).method.drawn == drawn
    assert not set(fit("plug_ins.Dice", seed=2**40).method.drawn) & set(drawn)
    assert generators() == state


def test_a_sweep_fits_as_predict_does(cli, pets):
    grid = ["--sweep.method", "plug_ins.Mlp", "--sweep.grid.steps", "[1, 2, 3, 4]"]
    assert cli("sweep", "--config", "pets.yaml", *grid, "--seed", 5).error is None
    for row in pd.read_parquet("out/sweep/sweep.parquet").itertuples():
        results = run("plug_ins.Mlp", settings={"plug_ins.Mlp": {"steps": row.steps}}, seed=5)
        assert results.metrics["methods"]["plug_ins.Mlp"]["mean"] == row.test_mean


def test_changes_in_place_reach_no_other_method(pets):
    clean = run("zero_shot", "dat", "tie")
    mixed = run("zero_shot", "plug_ins.Vandal", "dat", "tie", output_dir="mixed")
    for name, scores in clean.run.scores.items():
        assert torch.equal(mixed.run.scores[name], scores)
        assert mixed.metrics["methods"][name]["groups"] == clean.metrics["methods"][name]["groups"]
        saved = [Path(f, "classifiers", name, "tensors.safetensors") for f in ("out", "mixed")]
        assert saved[0].read_bytes() == saved[1].read_bytes()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("fit", r"failed in fit \(plug_ins.py, line \d+\): ZeroDivisionError: division by zero"),
        ("exit", r"failed in fit .*SystemExit"),
        ("score", r"failed in score \(plug_ins.py, line \d+\): KeyError"),
        ("width", r"returned \[16, 4\] scores for 16 images. It must return \[16, 2\]"),
        ("pool", r"changes self\.pool"),
        ("nan", "returned NaN"),
        ("none", "failed in score"),
    ],
)
def test_a_failure_is_named_and_the_others_are_saved_and_shown(cli, pets, fault, cause):
    methods = ["--methods", "[zero_shot, plug_ins.Faulty, dat]"]
    done = cli(
        "predict", "--config", "pets.yaml", *methods, "--settings.plug_ins.Faulty.fault", fault
    )
    assert re.match(rf"error: plug_ins\.Faulty.*{cause}.* are saved in \S+out\.$", done.error)
    assert re.search(r"^\W*dat\b", done.out, re.MULTILINE)
    metrics = json.loads(Path("out/metrics.json").read_bytes())
    assert [*metrics["methods"]] == ["zero_shot", "dat"]
    assert [*metrics["failures"]] == ["plug_ins.Faulty"]
    assert {path.name for path in Path("out/classifiers").iterdir()} == {"zero_shot", "dat"}


def test_a_network_is_refused_as_a_setting(pets):
    with pytest.raises(UserError, match=r"OwnModule\.net must be a value that a config file"):
        fit("plug_ins.OwnModule", settings={"plug_ins.OwnModule": {"net": torch.nn.ReLU()}})


def test_a_run_whose_only_method_fails_leaves_earlier_results(pets):
    run("zero_shot")
    before = Path("out/metrics.json").read_bytes()
    with pytest.raises(UserError, match="division by zero"):
        run("plug_ins.Faulty")
    assert Path("out/metrics.json").read_bytes() == before


def test_an_earlier_classifier_is_not_taken_for_that_of_a_failed_method(pets, monkeypatch):
    name = "plug_ins.Supervised"
    run(name)
    monkeypatch.setattr(f"{name}.fit", lambda *_: 1 / 0)
    with pytest.raises(UserError, match=f"classifier of '{name}' is from an earlier run"):
        run(name, "zero_shot")


def test_the_classifier_module_takes_a_pair(pets):
    method, rows = fit("plug_ins.Supervised").method, torch.eye(16)
    scores = lightning_clip.ClassifierModule(method)([rows, torch.zeros(16)])
    assert_allclose(scores, method.classes.T)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("Forest", r"tree_ \(Tree\)"), ("Private", "_classes"), ("Hooked", "hooks.*other scores")],
)
def test_a_method_that_cannot_be_saved_keeps_its_row(pets, kind, cause):
    name = f"plug_ins.{kind}"
    with pytest.raises(UserError, match=f"{name} cannot be saved: .*{cause}"):
        run(name, "zero_shot")
    assert name in pd.read_parquet("out/predictions.parquet")
    assert [path.name for path in Path("out/classifiers").iterdir()] == ["zero_shot"]
    with pytest.raises(UserError, match="cannot be saved"):
        fit(name).save("saved")
    assert not list(Path().glob("saved/*"))


@pytest.mark.parametrize(
    "packed",
    [["object", "argparse:Namespace", {}], ["torch", "torch.load"], ["torch", "builtins.print"]],
)
def test_loading_builds_only_the_kinds_that_saving_writes(packed):
    empty = {"settings": {}, "values": {}, "parts": {}}
    with pytest.raises(ValueError, match="not a kind of thing that is saved"):
        put_together({"name": "plug_ins.Mlp", "objects": {"net": packed}} | empty, {})
