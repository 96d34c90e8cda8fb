"""The int8 tower: its arithmetic, when it is chosen, and that all that uses an encoder takes it."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import open_clip
import pytest
import torch
import yaml
from lightning import Trainer
from torch.nn.functional import gelu, linear, normalize, silu
from torch.testing import assert_close
from torch.utils.data import DataLoader

import lightning_clip
from lightning_clip import ClipEncoder, Predictor, UserError
from lightning_clip.config.run import ModelConfig, TrainerConfig
from lightning_clip.embedding import hardware
from lightning_clip.models import int8, int8_products
from lightning_clip.models.backbone import load_backbone
from lightning_clip.models.fast import FusedLinear, has_x86_onednn
from lightning_clip.models.from_open_clip import _tolerated
from lightning_clip.models.int8_products import Integers, int8_works

pytestmark = pytest.mark.skipif(not has_x86_onednn(), reason="int8 is for x86 CPUs")

TIMM = {"image_size": 160, "timm_model_name": "test_vit", "timm_pool": "avg", "timm_proj": "linear"}
ODD = {"image_size": 21, "patch_size": 7, "width": 24, "head_width": 12, "layers": 2}
RESNET = {"image_size": 64, "width": 8, "head_width": 16, "layers": [1, 1, 1, 1]}
INT8 = {"precision": "int8"}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def images(draw):
    return [draw(seed, seed % 2) for seed in range(5)]


@pytest.fixture
def cpu_with(monkeypatch):
    def cpu_with(*instructions):
        monkeypatch.setattr(
            torch.cpu, "get_capabilities", lambda: dict.fromkeys(instructions, True)
        )
        monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)

    return cpu_with


@pytest.fixture
def narrow_sums(monkeypatch):
    """The products of a CPU without VNNI, whose sums of two are cut off at 16 bits."""

    def saturating(self, digits, dtype=None):
        products = digits.int()[..., None, :] * self.integers  # [..., N, K]
        pairs = products.unflatten(-1, (-1, 2)).sum(-1).clamp(-(2**15), 2**15 - 1)
        return (pairs.sum(-1) - 128 * self.integers.sum(1)) * self.steps

    monkeypatch.setattr(Integers, "__call__", saturating)
    for check in (int8_works, int8.sums_in_32_bits):
        check.cache_clear()
    yield
    for check in (int8_works, int8.sums_in_32_bits):
        check.cache_clear()


def error(found, expected):
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


def pixels_for(encoder, images):
    return torch.stack([encoder.preprocess(image) for image in images])


@pytest.mark.parametrize("shape", [(1, 2, 1), (3, 147, 5), (50, 768, 70), (257, 3072, 16)])
def test_products_equal_integer_arithmetic_at_the_ends_of_the_range(shape):
    rows, inputs, outputs = shape
    layer = Integers(torch.randn(outputs, inputs).sign() + 0.1 * torch.randn(outputs, inputs))
    x = torch.randint(2, (rows, inputs)) * 255
    x[0] = 255
    expected = ((x - 128) @ layer.integers.long().T).float() * layer.steps
    assert_close(layer(x.to(torch.uint8)), expected, atol=1e-4, rtol=1e-6)


def test_a_cpu_with_narrow_sums_gets_weights_that_cannot_overflow(narrow_sums):
    assert int8_works()
    assert not int8.arithmetic()["wide_sums"]
    weight, x = torch.randn(8, 64).sign(), torch.randint(2, (2, 9, 64)) * 255
    expected = (x - 128.0) @ weight.T
    assert error(Integers(weight)(x.to(torch.uint8)), expected) < 0.01


def test_the_first_layer_takes_bytes_as_if_they_were_normalised():
    weight, bias = torch.randn(96, 3, 8, 8), torch.randn(96)
    pixels = torch.randint(256, (3, 20, 3, 8, 8), dtype=torch.uint8)
    scale, offset = [0.01, 0.02, 0.015], [-1.5, -2.0, 0.3]
    x = pixels * torch.tensor(scale)[:, None, None] + torch.tensor(offset)[:, None, None]
    layer = int8.Int8Patches(FusedLinear(weight.flatten(1), bias), scale, offset)
    expected = linear(x.flatten(2), weight.flatten(1), bias)
    assert error(layer(pixels.flatten(2)), expected) < 3e-4
    assert error(layer(x.flatten(2)), expected) < 1e-5


@pytest.mark.parametrize("width", [7, 24, 768, 1024])
def test_the_rotation_keeps_lengths_and_means_and_spreads_every_channel(width):
    matrix = int8.rotated(torch.eye(width))
    assert_close(matrix @ matrix.T, torch.eye(width), atol=1e-5, rtol=0)
    assert_close(matrix.sum(1), torch.ones(width), atol=1e-4, rtol=0)
    assert matrix.abs().max() < 2.1 / width**0.5


@pytest.mark.parametrize("activation", [None, silu, gelu])
def test_layers_withstand_a_large_channel_and_spare_the_class_token(activation):
    weight, bias, x = torch.randn(96, 256), torch.randn(96), torch.randn(3, 20, 256)
    x[:, :, 7] *= 30
    weight[:, 7] /= 30  # so the error of the others counts
    norm = torch.nn.LayerNorm(256).requires_grad_(False)
    norm.weight.uniform_(0.5, 1.5), norm.bias.normal_(std=0.1)
    layer = FusedLinear(weight, bias, activation and activation.__name__)
    read = int8.Reader(norm, layer)(int8.rotated(x))
    tokens = torch.randn(3, 20, 96)
    int8.Writer(layer)(x, written := int8.rotated(tokens))
    for found, expected in [
        (read, (activation or torch.clone)(linear(norm(x), weight, bias))),
        (int8.rotated(written, back=True), tokens + linear(x, weight, bias)),
    ]:
        assert 1e-3 < error(found[:, 2:], expected[:, 2:]) < 0.06
        assert error(found[:, 1], expected[:, 1]) < 1e-3  # row 0 is the spare one


def test_rows_of_zeros_give_no_nan():
    layer = FusedLinear(torch.randn(4, 32).index_fill(0, torch.tensor(0), 0), torch.zeros(4))
    x, tokens = torch.zeros(1, 3, 32), torch.zeros(1, 3, 4)
    int8.Writer(layer)(x, tokens)
    assert not tokens.any()


def test_parts_in_threads_give_the_same_and_leave_the_threads_alone(tiny_clip, images, monkeypatch):
    whole = ClipEncoder.from_pretrained(tiny_clip, int8=True)
    expected = whole(pixels := pixels_for(whole, images))
    monkeypatch.setattr(int8, "FEWEST_TOKENS", 1)
    monkeypatch.setattr(int8, "MOST_TOKENS", 1)
    encoder = ClipEncoder.from_pretrained(tiny_clip, int8=True)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        found = encoder(pixels)
        with ThreadPoolExecutor(1) as later:
            assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
    assert error(found, expected) < 1e-6
    (found * torch.ones(1, requires_grad=True)).sum().backward()  # a head can learn from them


def test_a_tower_from_another_kind_of_cpu_is_refused(tiny_clip, images, monkeypatch):
    encoder = ClipEncoder(load_backbone(ModelConfig(name=tiny_clip), None), int8=True)
    is_wide = int8.sums_in_32_bits()
    monkeypatch.setattr(int8, "sums_in_32_bits", lambda: not is_wide)
    with pytest.raises(UserError, match="another kind of CPU"):
        encoder(pixels_for(encoder, images))


@torch.no_grad()
@pytest.mark.parametrize("has_bf16", [False, True])
@pytest.mark.parametrize("vision", [None, ODD], ids=["vit", "odd"])
def test_it_is_near_open_clip_and_the_same_in_any_batch(
    save_clip, images, vision, has_bf16, monkeypatch, caplog
):
    monkeypatch.setattr(int8, "cpu_has_bf16", lambda: has_bf16)
    name = save_clip(**({"vision_cfg": vision} if vision else {}))
    model, _, transform = open_clip.create_model_and_transforms(name)
    expected = normalize(model.eval().visual(floats := torch.stack([*map(transform, images)])))
    encoder = ClipEncoder.from_pretrained(name, int8=True)
    found = encoder(pixels := pixels_for(encoder, images))
    assert 1e-5 < error(found, expected) < 0.01
    assert 1e-5 < error(encoder.embed_normalised(floats), expected) < 0.01
    assert "left out" not in caplog.text
    for size in (1, 2):
        assert error(torch.cat([*map(encoder, pixels.flip(0).split(size))]).flip(0), found) < 1e-6


@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "bf16-mixed"])
def test_a_users_trainer_does_not_change_it(tiny_clip, images, precision):
    encoder = ClipEncoder.from_pretrained(tiny_clip, int8=True)
    expected = encoder(pixels := pixels_for(encoder, images))
    trainer = Trainer(accelerator="cpu", barebones=True, precision=precision)
    fresh = ClipEncoder.from_pretrained(tiny_clip, int8=True)
    assert_close(torch.cat(trainer.predict(fresh, DataLoader(pixels, 2))), expected)


def test_it_survives_copies_and_gives_way_to_training(tiny_clip, images):
    encoder, exact = (ClipEncoder.from_pretrained(tiny_clip, int8=on) for on in (True, False))
    expected = encoder(pixels := pixels_for(encoder, images))
    assert encoder.state_dict().keys() == exact.state_dict().keys()
    others = [copy.deepcopy(encoder), pickle.loads(pickle.dumps(encoder))]
    for other in [*others, ClipEncoder(**encoder.hparams)]:
        assert torch.equal(other(pixels), expected)
    encoder.unfreeze()
    assert_close(encoder(pixels), exact(pixels))
    assert encoder(pixels).requires_grad


@pytest.mark.parametrize(
    ("instructions", "tolerates", "expected"),
    [
        (["avx2"], ["int8", "bf16-true"], "32-true"),
        (["avx2", "avx_vnni"], ["int8", "bf16-true"], "int8"),
        (["avx2", "avx512_vnni"], ["bf16-true"], "32-true"),
        (["avx2", "avx512_vnni", "avx512_bf16"], ["int8", "bf16-true"], "int8"),
        (["avx2", "avx512_vnni", "avx512_bf16"], ["bf16-true"], "bf16-true"),
        (["avx2", "amx_int8", "avx512_bf16"], [], "32-true"),
    ],
)
def test_the_default_follows_the_cpu_and_the_measurements(
    cpu_with, instructions, tolerates, expected
):
    cpu_with(*instructions)
    backbone = SimpleNamespace(tolerates=tolerates)
    assert hardware.precision(TrainerConfig(accelerator="cpu"), backbone) == expected
    for refusal in ({"precision": "32-true"}, {"fast_path": False}):
        assert (
            hardware.precision(TrainerConfig(accelerator="cpu", **refusal), backbone) == "32-true"
        )


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ({}, True),
        ({"name": "ViT-B-32-quickgelu"}, True),
        ({"pretrained": "laion2b_s34b_b79k"}, False),
        ({"pretrained": "mine.pt", "trained_like": "openai"}, False),
        ({"name": "hf-hub:someone/ViT-B-32"}, False),
    ],
)
def test_only_the_measured_weights_get_it_unasked(model, expected):
    tower = open_clip.get_model_config("ViT-B-32")["vision_cfg"]
    assert _tolerated(ModelConfig(**model), tower) == ("int8", "bf16-true")[not expected :]


def test_a_gpu_never_gets_it(cpu_with, monkeypatch):
    cpu_with("avx2", "avx512_vnni")
    monkeypatch.setattr(hardware, "_usable_gpu", lambda: "mps")
    backbone = SimpleNamespace(tolerates=["int8"])
    assert hardware.precision(TrainerConfig(), backbone) == "32-true"
    with pytest.raises(UserError, match="only on a CPU"):
        hardware.precision(TrainerConfig(**INT8), backbone)


def test_wrong_products_are_noticed(cpu_with, narrow_sums, monkeypatch, tiny_clip, caplog):
    monkeypatch.setattr(int8_products, "_steps_of_pairs", int8_products.steps_of)
    cpu_with("avx2", "avx512_vnni", "avx512_bf16")
    backbone = SimpleNamespace(tolerates=["int8", "bf16-true"])
    assert hardware.precision(TrainerConfig(accelerator="cpu"), backbone) == "bf16-true"
    assert "int8 is left out" in caplog.text
    with pytest.raises(UserError, match="integer products"):
        ClipEncoder.from_pretrained(tiny_clip, int8=True)


@pytest.mark.parametrize("vision", [RESNET, TIMM, ODD | {"pool_type": "avg"}])
def test_where_it_cannot_run_it_is_refused_before_any_packing(pets, save_clip, vision):
    with pytest.raises(UserError, match="vision transformers"):
        lightning_clip.predict(
            "pets.yaml", model={"name": save_clip(vision_cfg=vision)}, trainer=INT8
        )
    with pytest.raises(UserError, match="fast path"):
        lightning_clip.predict("pets.yaml", trainer=INT8 | {"fast_path": False})
    assert not Path("cache/shards").exists()


def test_a_run_has_its_own_cache_and_its_classifier_keeps_the_precision(pets, cpu_with):
    cpu_with("avx2", "avx512_vnni")  # and no bf16
    exact = lightning_clip.predict("pets.yaml", output_dir="exact").run
    run = lightning_clip.predict("pets.yaml", trainer=INT8).run
    assert 1e-5 < error(run.data.embeddings, exact.data.embeddings) < 0.01
    assert yaml.safe_load(Path("out/config.yaml").read_bytes())["trainer"]["precision"] == "int8"

    folder, trainer = "out/classifiers/zero_shot", {"accelerator": "cpu"}
    predictor = Predictor.load(folder, trainer=trainer)
    assert predictor.precision == "int8"
    files = [Path("pets", key) for key in run.data.table["key"][run.rows.numpy()]]
    for served in (predictor, copy.deepcopy(predictor)):
        scores = torch.tensor(served(files).filter(like="score:").to_numpy())
        assert_close(scores.float(), run.scores["zero_shot"])
    assert Predictor.load("exact/classifiers/zero_shot", trainer=trainer).precision == "32-true"
    cpu_with()
    assert Predictor.load(folder, trainer=trainer).precision == "32-true"
