"""Each backbone against its own library, on tiny random configurations."""

import copy
import pickle
import shutil
from pathlib import Path

import open_clip
import pytest
import torch
import transformers
from torch.nn.functional import normalize
from torch.testing import assert_close

from lightning_clip.config.run import ModelConfig
from lightning_clip.errors import UserError
from lightning_clip.models.backbones.base import load_backbone
from lightning_clip.models.clip import ClipEncoder
from lightning_clip.models.text import TextEmbedder

TEXTS = ["a photo of a cat", "dog", "a photo of a dog , a dog"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "photo", "of", "cat", "dog", ","]
VIT = {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 16, "layers": 2}
RESNET = {"image_size": 64, "width": 8, "head_width": 16, "layers": [1, 2, 1, 1]}
BERT = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
BERT |= {"num_hidden_layers": 1, "vocab_size": len(WORDS), "max_position_embeddings": 40}
TIMM = {"image_size": 160, "timm_model_name": "test_vit", "timm_pool": "avg", "timm_proj": "linear"}
SIGLIP_TEXT = {"width": 16, "heads": 2, "layers": 1, "no_causal_mask": True, "pool_type": "last"}


def ours(config, images):
    backbone = load_backbone(config, Path("cache"))
    encoder = ClipEncoder(backbone)
    crop = pickle.loads(pickle.dumps(encoder.preprocess))  # as spawned workers get it
    with torch.inference_mode():
        (embeddings,) = encoder(torch.stack([crop(image) for image in images]))
    return embeddings, TextEmbedder(backbone, Path("cache"))(TEXTS)


@torch.no_grad()
def stock(name, images, **options):
    model, _, transform = open_clip.create_model_and_transforms(name, **options)
    pixels = torch.stack([transform(image) for image in images])
    tokens = open_clip.get_tokenizer(name)(TEXTS)
    return model.eval().encode_image(pixels, True), model.encode_text(tokens, True)


def assert_longest_prompt(name, words):
    embed = TextEmbedder(load_backbone(ModelConfig(name=name), Path("cache")), Path("cache"))
    assert not torch.equal(*embed(["a " * words, "a " * (words - 1) + "dog"]))
    with pytest.raises(UserError, match="too long"):
        embed(["a " * (words + 1)])


@pytest.fixture
def images(draw):
    return [draw(0), draw(1, label=1).resize((90, 33)), draw(2, attribute=1)]


@pytest.fixture
def tokenizer():
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    return transformers.BertTokenizer(vocabulary, model_max_length=32)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"quick_gelu": False},
        {"vision_cfg": VIT | {"patch_size": 7}},
        {"vision_cfg": VIT | {"pool_type": "avg"}},
        {"vision_cfg": VIT | {"ls_init_value": 0.5}},
        {"vision_cfg": RESNET},
        {"vision_cfg": TIMM, "text_cfg": SIGLIP_TEXT, "custom_text": True, "init_logit_bias": -10},
    ],
    ids=["quick_gelu", "gelu", "odd_patches", "mean_pool", "layer_scale", "resnet", "siglip"],
)
def test_the_fast_path_equals_open_clips_forward(save_clip, images, changes):
    name = save_clip(**changes)
    assert_close(ours(ModelConfig(name=name), images), stock(name, images), atol=1e-5, rtol=0)


def test_a_bert_text_tower_as_in_biomedclip(save_clip, images, tokenizer):
    transformers.BertConfig(**BERT).save_pretrained("bert")
    text = {"hf_model_name": "bert", "hf_tokenizer_name": "bert", "context_length": 16}
    name = save_clip(text_cfg=text | {"hf_pooler_type": "cls_last_hidden_state_pooler"})
    tokenizer.save_pretrained(name.removeprefix("local-dir:"))
    assert_close(ours(ModelConfig(name=name), images), stock(name, images), atol=1e-5, rtol=0)
    assert_longest_prompt(name, 14)


def test_quick_gelu_follows_the_tag_and_a_checkpoint_is_taken_as_named(
    tiny_clip, images, monkeypatch
):
    weights = f"{tiny_clip.removeprefix('local-dir:')}/open_clip_model.safetensors"
    plain = open_clip.get_model_config(tiny_clip) | {"quick_gelu": False}
    tags = {"quick": {"file": weights, "quick_gelu": True}}
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny", plain)
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Tiny", tags)
    tagged = ours(ModelConfig(name="Tiny", pretrained="quick"), images)
    from_file = ours(ModelConfig(name="Tiny", pretrained=weights, trained_like="scratch"), images)
    assert_close(tagged, stock(tiny_clip, images), atol=1e-5, rtol=0)
    assert_close(from_file, stock("Tiny", images, pretrained=weights), atol=1e-5, rtol=0)
    assert (tagged[0] - from_file[0]).abs().max() > 1e-4


def test_a_hub_model_loads_from_the_hubs_cache_while_offline(tiny_clip, images, monkeypatch):
    repository = Path("hub/models--someone--tiny").resolve()
    shutil.copytree(tiny_clip.removeprefix("local-dir:"), repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    found = ours(ModelConfig(name="hf-hub:someone/tiny"), images)
    assert_close(found, stock(tiny_clip, images), atol=1e-5, rtol=0)


def align(tokenizer):
    vision = {"image_size": 32, "width_coefficient": 0.25, "depth_coefficient": 0.1}
    config = transformers.AlignConfig(
        text_config=BERT,
        vision_config=vision | {"initializer_range": 0.3},
        projection_dim=80,
        initializer_range=0.3,
    )
    size = {"height": 32, "width": 32}
    processor = transformers.EfficientNetImageProcessor(
        size=size, rescale_factor=1 / 127.5, rescale_offset=True, do_normalize=False
    )
    return transformers.AlignModel(config), transformers.AlignProcessor(processor, tokenizer)


def altclip(tokenizer):
    vision = BERT | {"image_size": 32, "patch_size": 8}
    config = transformers.AltCLIPConfig(
        text_config=BERT | {"project_dim": 16, "pad_token_id": 0}, vision_config=vision
    )
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    return transformers.AltCLIPModel(config), transformers.AltCLIPProcessor(processor, tokenizer)


@pytest.mark.filterwarnings("ignore:`max_length` is ignored")  # from ALIGN's own defaults
@pytest.mark.parametrize("make", [align, altclip])
def test_transformers_models_equal_their_own_forward(make, images, tokenizer):
    torch.manual_seed(0)
    model, processor = make(tokenizer)
    model.eval().save_pretrained("model")
    processor.save_pretrained("model")
    with torch.no_grad():
        output = model(**processor(text=TEXTS, images=images, padding=True, return_tensors="pt"))
    expected = normalize(output.image_embeds), normalize(output.text_embeds)
    assert (expected[0][0] - expected[0][1]).abs().max() > 1e-3  # the images matter
    assert_close(ours(ModelConfig(name="transformers:model"), images), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_an_encoder_that_has_run_can_be_copied_and_given_other_weights(save_clip, images):
    first, second = (ClipEncoder.from_pretrained(save_clip(seed)) for seed in (0, 1))
    pixels = torch.stack([first.preprocess(image) for image in images])
    assert_close(first(pixels), copy.deepcopy(first)(pixels))
    first.load_state_dict(second.state_dict())
    assert_close(first(pixels), second(pixels))


def test_an_audio_model_is_refused():
    name = next(name for name in open_clip.list_models() if "CLAP" in name)
    with pytest.raises(UserError, match="does not embed images"):
        load_backbone(ModelConfig(name=name, pretrained="random"), Path("cache"))


@torch.no_grad()
@pytest.mark.parametrize("changes", [{}, {"vision_cfg": RESNET}], ids=["vit", "resnet"])
def test_bf16_stays_close_to_open_clips_float32(save_clip, images, changes):
    name = save_clip(**changes)
    encoder = ClipEncoder.from_pretrained(name).to(torch.bfloat16)
    (found,) = encoder(torch.stack([encoder.preprocess(image) for image in images]))
    assert 1e-4 < (found - stock(name, images)[0]).abs().max() < 0.02


@torch.no_grad()
def test_a_resnets_first_layers_are_exact_in_bf16(save_clip, images):
    name, seen = save_clip(vision_cfg=RESNET), []
    for dtype in (torch.float32, torch.bfloat16):
        encoder = ClipEncoder.from_pretrained(name).to(dtype)
        encoder.tower.layer1.register_forward_hook(lambda _, inputs, output: seen.append(output))
        encoder(encoder.preprocess(images[0])[None])
    assert torch.equal(*seen)


def test_rn50_tolerates_bf16():
    assert load_backbone(ModelConfig(name="RN50", pretrained="random"), Path("c")).tolerates_bf16
