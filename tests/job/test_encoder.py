"""`ClipEncoder` in a user's own code, against open_clip's model."""

import copy
import pickle
from pathlib import Path

import open_clip
import pytest
import torch
from lightning import LightningModule, Trainer
from open_clip.transformer import QuickGELU
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.testing import assert_close
from torch.utils.data import DataLoader

import lightning_clip
from lightning_clip import ClipEncoder, UserError
from lightning_clip.config.run import ModelConfig
from lightning_clip.models.backbone import load_backbone
from lightning_clip.models.fast import FusedLinear, has_x86_onednn

pytestmark = pytest.mark.usefixtures("pillows_filter")

RESNET = {"image_size": 64, "width": 8, "head_width": 16, "layers": [1, 1, 1, 1]}
TIMM = {"image_size": 160, "timm_model_name": "test_vit", "timm_pool": "avg", "timm_proj": "linear"}
TOWERS = {"vit": {}, "resnet": {"vision_cfg": RESNET}, "timm": {"vision_cfg": TIMM}}


class Probe(LightningModule):
    def __init__(self, name):
        super().__init__()
        self.encoder, self.head = ClipEncoder.from_pretrained(name), nn.Linear(16, 2)

    def training_step(self, batch):
        return cross_entropy(self.head(self.encoder(batch)), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3, eps=1e-20)


@pytest.fixture(scope="module")
def names(save_clip):
    return {kind: save_clip(**changes) for kind, changes in TOWERS.items()}


@pytest.fixture
def images(draw):
    return [draw(seed, seed % 2) for seed in range(4)]


@pytest.fixture
def swapped(monkeypatch):
    """A list that grows whenever the fast path of a transformer runs."""
    calls, forward = [], FusedLinear.forward

    def spy(self, x, residual=None):
        calls.extend([1] * (self.may_pack and x.ndim > 2))
        return forward(self, x, residual)

    monkeypatch.setattr(FusedLinear, "forward", spy)
    return calls


@pytest.fixture
def on_onednn(monkeypatch):
    """float32 takes the path of a CPU with AVX-512. oneDNN uses the instructions that there are."""
    if not has_x86_onednn():
        pytest.skip("this CPU needs no private operator")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")


def stack(transform, images):
    return torch.stack([transform(image) for image in images])


def pairs(encoder, images):
    return DataLoader([(encoder.preprocess(image), at % 2) for at, image in enumerate(images)], 4)


@torch.no_grad()
def stock(name, images, weights=None):
    model, _, transform = open_clip.create_model_and_transforms(name)
    if weights:
        model.visual.load_state_dict(weights)
    return normalize(model.eval().visual(stack(transform, images)))


def trainer(**options):
    return Trainer(accelerator="cpu", barebones=True, max_epochs=2, **options)


def test_any_ordinary_batch_gives_a_tensor(tiny_clip, images, swapped):
    encoder, expected = ClipEncoder.from_pretrained(tiny_clip), stock(tiny_clip, images)
    pixels = stack(encoder.preprocess, images)
    for batch in (pixels, (pixels, None), [pixels, 0, 0], {"images": pixels, "keys": ["a"]}):
        assert_close(encoder(batch), expected)
    found = trainer().predict(encoder, [pairs(encoder, images), pairs(encoder, images)])
    assert_close(found, [[expected], [expected]])
    assert swapped
    assert encoder(pixels[:0]).shape == (0, encoder.width) == (0, 16)


def test_floats_are_never_guessed_at(tiny_clip, images):
    encoder = ClipEncoder.from_pretrained(tiny_clip)
    normalised = stack(open_clip.create_model_and_transforms(tiny_clip)[2], images)
    pixels = stack(encoder.preprocess, images)
    for batch in (normalised, pixels / 255, pixels.float(), pixels[0], images, []):
        with pytest.raises(UserError, match=r"not uint8 .* embed_normalised"):
            encoder(batch)
    with pytest.raises(UserError, match="under 'images'"):
        encoder({"image": pixels})
    with pytest.raises(UserError, match="not normalised"):
        encoder.embed_normalised(pixels)
    assert_close(encoder.embed_normalised(normalised), stock(tiny_clip, images))
    encoder.embed_normalised(normalised.requires_grad_())[0, 0].backward()
    assert normalised.grad[0].any()


@pytest.mark.parametrize(
    ("kind", "precision"),
    [("vit", "32-true"), ("vit", "bf16-mixed"), ("resnet", "bf16-mixed"), ("timm", "32-true")],
)
def test_unfrozen_every_weight_trains(names, images, kind, precision):
    module = Probe(names[kind])
    encoder, batches = module.encoder, pairs(module.encoder, images)
    frozen = encoder(next(iter(batches)))
    encoder.unfreeze() if precision == "32-true" else module.requires_grad_(True)
    before = [weight.clone() for weight in encoder.parameters()]
    visual = open_clip.create_model(names[kind]).visual
    assert sum(map(torch.numel, before)) == sum(map(torch.numel, visual.parameters()))
    trainer(precision=precision).fit(module, batches)
    for (name, weight), earlier in zip(encoder.named_parameters(), before, strict=True):
        assert weight.grad is not None and not torch.equal(weight, earlier), name
    encoder.freeze()
    tuned = encoder(next(iter(batches)))
    assert not torch.allclose(tuned, frozen, atol=1e-3)
    if kind != "timm":
        assert_close(tuned, stock(names[kind], images, encoder.tower.state_dict()))


def test_frozen_it_stays_as_it_is_inside_a_module_that_trains(names, images):
    module = Probe(names["resnet"]).train()
    assert not any(part.training for part in module.encoder.modules())
    before = copy.deepcopy(module.encoder.state_dict())
    trainer().fit(module, pairs(module.encoder, images))
    module.encoder.unfreeze()
    assert module.encoder.tower.bn1.training
    found = module.encoder.requires_grad_(False)(stack(module.encoder.preprocess, images))
    assert_close(found, stock(names["resnet"], images))
    assert_close(module.encoder.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_changed_weights_count_and_survive_every_kind_of_copy(names, images, kind):
    encoder = ClipEncoder.from_pretrained(names[kind])
    pixels = stack(encoder.preprocess, images)
    encoder(pixels)
    for weight in encoder.parameters():
        weight.data.mul_(1.1)  # as a moving average does, unseen by torch
    expected = encoder(pixels)
    assert_close(expected, stock(names[kind], images, encoder.tower.state_dict()))

    (saver := trainer()).predict(encoder, iter([pixels]))
    saver.save_checkpoint("encoder.ckpt")
    others = [ClipEncoder.from_pretrained(names[kind], fast_path=on) for on in (True, False)]
    for other in others:
        other(pixels)
        other.load_state_dict(encoder.state_dict())
    others += [copy.deepcopy(encoder), pickle.loads(pickle.dumps(encoder))]
    for other in [*others, ClipEncoder.load_from_checkpoint("encoder.ckpt")]:
        assert_close(other(pixels), expected)


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_in_bf16_a_users_encoder_gives_the_bits_of_a_runs(names, images, kind):
    own = ClipEncoder.from_pretrained(names[kind])
    runs = ClipEncoder(load_backbone(ModelConfig(name=names[kind]), Path("cache")))
    batches = pairs(own, images)
    found = [trainer(precision="bf16-true").predict(one, batches) for one in (own, runs)]
    assert_close(*found, atol=0, rtol=0)


def test_the_fast_path_can_be_switched_off_and_has_its_own_cache(tiny_clip, pets, images, swapped):
    encoder = ClipEncoder.from_pretrained(tiny_clip, fast_path=False)
    assert_close(encoder(stack(encoder.preprocess, images)), stock(tiny_clip, images))
    off = lightning_clip.predict("pets.yaml", trainer={"fast_path": False})
    assert not swapped
    on = lightning_clip.classify(
        "out/classifiers/balanced", "pets", trainer={"precision": "32-true"}
    )
    assert swapped
    assert len(list(Path("cache/embeddings").glob("*/*"))) == 2
    keys = off.run.data.table["key"][off.run.data.rows(["test"]).numpy()]
    scores = on.set_index("key").loc[keys].filter(like="score:").to_numpy(copy=True)
    assert_close(torch.tensor(scores), off.run.scores["balanced"], atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("kind", ["vit", "timm"])
def test_onednn_gives_what_open_clip_gives(names, images, kind, on_onednn, swapped):
    encoder = ClipEncoder.from_pretrained(names[kind])
    assert_close(encoder(stack(encoder.preprocess, images)), stock(names[kind], images))
    assert swapped


@pytest.mark.parametrize("fault", ["missing operator", "other activation", "renamed layer"])
def test_where_a_swap_does_not_fit_the_stock_model_runs(
    tiny_clip, images, swapped, monkeypatch, caplog, request, fault
):
    if fault == "missing operator":
        request.getfixturevalue("on_onednn")
        monkeypatch.setattr(torch.ops, "mkldnn", object())
    elif fault == "other activation":
        monkeypatch.setattr(QuickGELU, "forward", lambda _, x: x.relu())
    else:
        monkeypatch.setattr("lightning_clip.models.clip_swaps.Patches", lambda layer: layer.window)
    backbone = load_backbone(ModelConfig(name=tiny_clip), Path("cache"))
    for encoder in (ClipEncoder.from_pretrained(tiny_clip), ClipEncoder(backbone)):
        for _ in range(2):
            assert_close(encoder(stack(encoder.preprocess, images)), stock(tiny_clip, images))
    assert not swapped
    assert caplog.text.count("The fast path is left out") == 2


def test_a_resnet_that_falls_back_in_a_run_is_not_left_wholly_in_bf16(names, images):
    backbone = load_backbone(ModelConfig(name=names["resnet"]), Path("cache"))
    backbone.swaps = lambda tower: tower.renamed
    encoder = ClipEncoder(backbone).to(torch.bfloat16)
    assert_close(encoder(stack(encoder.preprocess, images)), stock(names["resnet"], images))
