"""`export`, with the model run under onnxruntime."""

import json
import re
import sys
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import onnxruntime
import pytest
import torch
from PIL import Image
from torch.nn.functional import normalize

import lightning_clip
from lightning_clip import Queries, UserError
from lightning_clip.config.run import ModelConfig
from lightning_clip.data.pixels.colours import matrix_profile
from lightning_clip.methods.blip_clip import BlipClipImage
from lightning_clip.methods.tie import Tie
from lightning_clip.methods.zero_shot import ZeroShot
from lightning_clip.models.backbone import load_backbone
from lightning_clip.serving.export import check, command, graph
from lightning_clip.serving.export.density import PlainDat
from lightning_clip.serving.export.recipe import Recipe, describe_preprocessing, find_recipe
from lightning_clip.serving.operating_points import Abstention
from lightning_clip.serving.unfamiliar import Unfamiliar

ROOT = Path(__file__).parents[2]
CLASSES, ATTRIBUTES = ["cat", "dog", "fox"], ["indoors", "outdoors", "snow"]


def points(sizes, seed=0, noise=0.25):
    """Embeddings for the tiny model, in groups [3 classes, 3 attributes] that overlap a little."""
    labels, attributes = np.divmod(np.repeat(np.arange(9), sizes), 3)
    rows = np.random.default_rng(seed).normal(0, noise, (len(labels), 16))
    axes = np.eye(16)
    return rows + 2 * axes[6] + axes[labels] + axes[3 + attributes], labels, attributes


@pytest.fixture
def fit(tiny_clip):
    def fit(method, sizes=60, **options):
        task = {"classes": CLASSES, "attributes": ATTRIBUTES}
        task["subclasses"] = {"cat": ["tabby", "lynx"], "dog": ["pug"], "fox": ["fennec"]}
        splits = np.resize(["train", "train", "val"], len(points(sizes)[0]))
        model = {"name": tiny_clip}
        return lightning_clip.fit(method, *points(sizes), splits, task=task, model=model, **options)

    return fit


HEADS = {
    "zero_shot": {},
    "group_prompts": {},
    "fine_grained": {},
    "tie_star": {},
    "roboshot": {},
    "linear_probe": {"decisions": {"class_shares": {"cat": 20, "dog": 1, "fox": 1}}},
    "balanced": {"decisions": {"max_error": 0.2, "over": "classes"}, "sizes": 90},
    "auto": {"decisions": {"recall": {"dog": 0.9}, "over": "classes"}},
    "dat": {"decisions": {"recall": {"dog": 0.8}, "over": "classes"}},  # with a shortlist
    "dat_star": {"settings": {"dat_star": {"herdings": 1, "n": 20, "estimator": "lof"}}},
}


@pytest.mark.parametrize("method", HEADS)
def test_a_head_decides_as_classify_does_at_any_batch_size(fit, method):
    classifier = fit(method, **HEADS[method])
    onnx_ir.save(graph.trace_head(classifier), "head.onnx")
    session = onnxruntime.InferenceSession("head.onnx")
    rows = normalize(torch.tensor(points(40, seed=1, noise=0.45)[0]).float()).numpy()
    table = lightning_clip.classify_embeddings(classifier, rows)
    assert 0.05 < table["unfamiliar"].mean() < 0.95
    for size in (1, 2, 7, len(rows)):
        names = [output.name for output in session.get_outputs()]
        found = dict(zip(names, session.run(None, {"embedding": rows[:size]}), strict=True))
        wanted = table[:size]
        answers = [CLASSES[place] if place >= 0 else "" for place in found["prediction"]]
        assert answers == wanted["prediction"].fillna("").tolist()
        assert found["unfamiliar"].tolist() == wanted["unfamiliar"].tolist()
        assert ("probabilities" in found) == ("probability:cat" in table)
        for name, prefix in (("scores", "score:"), ("probabilities", "probability:")):
            if name in found:
                np.testing.assert_allclose(found[name], wanted.filter(like=prefix), 2e-3, 1e-4)


@pytest.mark.parametrize("herdings", [1, 4])
def test_dats_plain_density_is_the_kernels(fit, herdings):
    sizes = [60, 0, 30, 3, 60, 2, 12, 9, 60]  # some are left out, or borrow
    fitted = fit("dat", sizes, settings={"dat": {"herdings": herdings, "n": 12}}).method
    queries = Queries(normalize(torch.tensor(points(10, seed=1)[0]).float()))
    for metric, estimator, shortlist in product(
        ("tangent", "chord"), ("slof", "lof", "knn"), (3, 9)
    ):
        dat = fitted.variant(metric=metric, estimator=estimator, shortlist=shortlist, k=5)
        plain = PlainDat.of(dat)
        densities = (method.density(queries.embeddings) for method in (plain, dat))
        torch.testing.assert_close(*densities, rtol=1e-4, atol=0)
        torch.testing.assert_close(plain.score(queries), dat.score(queries), rtol=1e-3, atol=1e-6)


def test_the_check_reaches_every_outcome_and_sees_a_threshold_that_is_slightly_off(fit):
    classifier = fit("linear_probe", 90, decisions={"max_error": 0.2, "over": "classes"})
    abstention, unfamiliar = classifier.part(Abstention), classifier.part(Unfamiliar)
    classifier = classifier.with_parts(abstention := replace(abstention, threshold=1.0))
    onnx_ir.save(graph.trace_head(classifier), head := Path("head.onnx"))

    def compare(*parts):
        changed = classifier.with_parts(*parts)
        rows = check.made_up_embeddings(changed)
        return check.compare(head, changed, rows.numpy(), rows, "inputs")

    found = compare()
    assert (found["agree"], found["different_predictions"]) == (found["inputs"], 4)
    assert 0.1 < found["unfamiliar"] / found["inputs"] < 0.9
    for part in (
        replace(abstention, threshold=1.1),
        replace(unfamiliar, limits=unfamiliar.limits * 1.02),
    ):
        with pytest.raises(UserError, match="decides otherwise"):
            compare(part)


def export(cli, *words, output="model.onnx"):
    return cli("export", "--classifier", "out/classifiers/balanced", "--output", output, *words)


def test_the_manuals_program_gets_our_answers_and_the_file_names_no_path(
    cli, predict, varied_pets, tiny_clip, draw, monkeypatch
):
    run, pixels = predict(), Recipe.pixels
    # The steps are made to go wrong, on one image, and the count must show it.
    cat, dog = (Path(f"pets/test.{number}.png").read_bytes() for number in (0, 2))
    assert run.balanced["test.0.png"] != run.balanced["test.2.png"]
    monkeypatch.setattr(
        Recipe, "pixels", lambda self, file, srgb: pixels(self, dog if file == cat else file, srgb)
    )
    result = export(cli, "--images", "pets")
    assert "onnxruntime agrees on 48 of 48 given images." in result.out
    assert "onnxruntime agrees on 47 of 48 when Pillow resizes them" in result.out
    assert result.err.splitlines() == ["Tracing the model."]
    onnx.checker.check_model("model.onnx", full_check=True)
    written = Path("model.onnx").read_bytes() + Path("model.json").read_bytes()
    for place in (Path.cwd(), ROOT, sys.prefix, tiny_clip.removeprefix("local-dir:"), ".py"):
        assert str(place).encode() not in written
    assert sorted(path.name for path in Path().glob("*.*") if not path.is_dir()) == [
        "model.json",
        "model.onnx",
        "pets.yaml",
    ]

    exif, wide = Image.Exif(), np.array([[0.6, 0.2, 0.16], [0.3, 0.62, 0.08], [0, 0.04, 0.78]])
    exif[0x0112] = 6
    draw(0).resize((71, 40)).save("turned.jpg", exif=exif)
    draw(1, 1).save("wide.png", icc_profile=matrix_profile(wide, np.linspace(0, 1, 256) ** 2))
    (clear := draw(2, 0, 1)).putalpha(128)
    clear.save("clear.png")
    files = ["turned.jpg", "wide.png", "clear.png", *map(str, Path("pets").glob("test*"))]
    page = (ROOT / "docs/shipping.md").read_text("utf-8")
    (program,) = re.findall(r"```python\n(import io\n.*?)```", page, re.DOTALL)
    assert "lightning_clip" not in program
    exec(program.replace('["new_photos/rex.jpg"]', repr(files)), namespace := {})
    table = lightning_clip.Predictor.load("out/classifiers/balanced")(files)
    assert namespace["answers"] == table["prediction"].tolist()
    assert namespace["outputs"]["unfamiliar"].tolist() == table["unfamiliar"].tolist()
    np.testing.assert_allclose(
        namespace["outputs"]["probabilities"], table.filter(like="probability:"), atol=0.02
    )


@pytest.mark.parametrize("has_avx2", [True, False])
def test_the_manuals_resizing_gives_exactly_our_pixels(tiny_clip, monkeypatch, has_avx2):
    monkeypatch.setattr("lightning_clip.data.pixels.resizing.has_avx2", lambda: has_avx2)
    backbone = load_backbone(ModelConfig(name=tiny_clip), None)
    how = describe_preprocessing(backbone, find_recipe(backbone))
    page = (ROOT / "docs/shipping.md").read_text("utf-8")
    (program,) = re.findall(r"```python\n(def resize_exactly.*?)```", page, re.DOTALL)
    exec(program, namespace := {"np": np, "Image": Image})
    resize = namespace["resize_exactly"] if how["short_weights"] else Image.Image.resize
    random = np.random.default_rng(0)
    for width, height in [(32, 50), (64, 64), *random.integers(9, 300, (30, 2)).tolist()]:
        image = Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
        size = [32 * side // min(image.size) for side in image.size]
        left, top = (round((side - 32) / 2) for side in size)
        found = np.asarray(resize(image, size))[top : top + 32, left : left + 32]
        assert np.array_equal(found, backbone.preprocessing.crop(image).permute(1, 2, 0))


def test_large_weights_lie_beside_the_model_and_only_our_own_files_are_replaced(fit, monkeypatch):
    classifier = replace(fit("zero_shot"), parts=())
    with monkeypatch.context() as patch:
        patch.setattr(command, "MAX_INLINE", 0)
        description = lightning_clip.export(classifier, "new/model.onnx")
    assert description == json.loads(Path("new/model.json").read_text())
    assert list(description["files"]) == ["model.onnx", "model.onnx.data"]
    assert list(description["outputs"]) == ["prediction", "scores", "embedding"]
    assert "cannot flag unfamiliar" in description["statements"][-1]
    Path("new").rename("moved")
    onnxruntime.InferenceSession("moved/model.onnx")

    for name in ("model.onnx", "model.onnx.data", "model.json"):
        original = (path := Path("moved", name)).read_bytes()
        path.write_bytes(edited := original.replace(b"cat", b"cow") + b" ")
        with pytest.raises(UserError, match=f"{name} is not a file that we wrote"):
            lightning_clip.export(classifier, "moved/model.onnx")
        assert path.read_bytes() == edited
        path.write_bytes(original)
    lightning_clip.export(classifier, "moved/model.onnx")
    assert sorted(path.name for path in Path("moved").iterdir()) == ["model.json", "model.onnx"]


def test_a_model_that_fails_the_check_is_not_written(fit, monkeypatch):
    trace = graph.trace_head
    monkeypatch.setattr(graph, "trace_head", lambda classifier: trace(fit("orth_cali")))
    with pytest.raises(UserError, match="so it was not written"):
        lightning_clip.export(fit("zero_shot"), "new/model.onnx")
    assert not list(Path("new").iterdir())


@dataclass
class Mine(ZeroShot):
    pass


def test_mistakes_are_refused_before_any_work(fit, monkeypatch):
    classifier = fit("zero_shot")
    monkeypatch.setattr(command, "load_backbone", None)

    def refusal(output="model.onnx", method=classifier.method):
        with pytest.raises(UserError) as caught:
            lightning_clip.export(replace(classifier, method=method), output)
        return str(caught.value)

    assert "blip_clip_image cannot be exported" in refusal(method=BlipClipImage())
    assert "Mine cannot be exported" in refusal(method=Mine())
    assert "true attribute" in refusal(method=Tie())
    assert "ends in .onnx" in refusal("model.pt")
    for name in ("mine.onnx", "notes.json", "weights.onnx.data"):
        Path(name).write_text("[]")
        assert f"{name} is not a file that we wrote" in refusal(f"{name.partition('.')[0]}.onnx")
    Path("link.onnx").symlink_to("nowhere")
    assert "is a link" in refusal("link.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install onnx onnxscript onnxruntime" in refusal()


def test_a_preprocessing_that_pads_is_not_described_as_one_that_crops(save_clip, caplog):
    config = Path((name := save_clip()).removeprefix("local-dir:"), "open_clip_config.json")
    padding = {"preprocess_cfg": {"resize_mode": "longest"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | padding))
    backbone = load_backbone(ModelConfig(name=name), None)
    described = describe_preprocessing(backbone, find_recipe(backbone))
    assert "resize" not in described and described["settings"]["resize_mode"] == "longest"
    assert "does more to an image" in caplog.text
