"""Each backbone against its own library, on tiny random configurations."""

import argparse
import hashlib
import json
import pickle
import re
import shutil
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import onnxruntime
import open_clip
import pytest
import torch
import transformers
from lightning.fabric.utilities.data import AttributeDict
from torch.nn.functional import normalize
from torch.testing import assert_close

import lightning_clip
from lightning_clip.config.run import ModelConfig
from lightning_clip.config.task import Task
from lightning_clip.embedding.texts import TextEmbedder, check_prompts
from lightning_clip.methods.base import Prompts
from lightning_clip.models.backbone import load_backbone
from lightning_clip.models.clip import ClipEncoder
from lightning_clip.models.language import LanguageModel
from lightning_clip.serving.export.recipe import Recipe
from lightning_clip.utils.cache import Cache
from lightning_clip.utils.digests import digest
from lightning_clip.utils.errors import UserError

pytestmark = pytest.mark.usefixtures("pillows_filter")

TEXTS = ["a photo of a cat", "dog", "a photo of a dog , a dog"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "photo", "of", "cat", "dog", ","]
VIT = {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 16, "layers": 2}
RESNET = {"image_size": 64, "width": 8, "head_width": 16, "layers": [1, 2, 1, 1]}
BERT = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
BERT |= {"num_hidden_layers": 1, "vocab_size": len(WORDS), "max_position_embeddings": 40}
TIMM = {"image_size": 160, "timm_model_name": "test_vit", "timm_pool": "avg", "timm_proj": "linear"}
SIGLIP_TEXT = {"width": 16, "heads": 2, "layers": 1, "no_causal_mask": True, "pool_type": "last"}
COCA = {
    "custom_text": True,
    "vision_cfg": TIMM
    | {"output_tokens": True, "attentional_pool": "cascade", "attn_pooler_heads": 2},
    "text_cfg": {"width": 16, "heads": 2, "layers": 1, "embed_cls": True, "output_tokens": True},
    "multimodal_cfg": {"width": 16, "heads": 2, "layers": 1},
}
SIGLIP_PIXELS = {"mean": (0.5,) * 3, "std": (0.5,) * 3, "resize_mode": "squash"}


def ours(config, images):
    backbone = load_backbone(config, Path("cache"))
    encoder = ClipEncoder(backbone)
    crop = pickle.loads(pickle.dumps(encoder.preprocess))  # as spawned workers get it
    with torch.inference_mode():
        embeddings = encoder(torch.stack([crop(image) for image in images]))
    return embeddings, TextEmbedder(backbone, Path("cache"))(TEXTS)


@torch.no_grad()
def stock(name, images, **options):
    model, _, transform = open_clip.create_model_and_transforms(name, **options)
    pixels = torch.stack([transform(image) for image in images])
    tokens = open_clip.get_tokenizer(name)(TEXTS)
    return model.eval().encode_image(pixels, True), model.encode_text(tokens, normalize=True)


def load(name, **options):
    return load_backbone(ModelConfig(name=name, **options), Path("cache"))


def refusal(name, **options):
    with pytest.raises(UserError) as caught:
        ClipEncoder(load(name, **options))
    assert "\n" not in str(caught.value)
    return str(caught.value)


def bert_tokenizer(words=WORDS, **options):
    vocabulary = {word: index for index, word in enumerate(words)}
    return transformers.BertTokenizer(vocabulary, model_max_length=32, **options)


def assert_longest_prompt(name, words):
    embed = TextEmbedder(load(name), Path("cache"))
    assert not torch.equal(*embed(["a " * words, "a " * (words - 1) + "dog"]))
    with pytest.raises(UserError, match="too long"):
        embed(["a " * (words + 1)])


@pytest.fixture
def images(draw):
    return [draw(0), draw(1, label=1).resize((90, 33)), draw(2, attribute=1)]


@pytest.fixture
def tokenizer():
    return bert_tokenizer()


@pytest.fixture
def register(tiny_clip, monkeypatch):
    """Make the tiny model open_clip's `Tiny`, with plain GELU and these tags. Gives its file."""

    def register(**tags):
        file = f"{tiny_clip.removeprefix('local-dir:')}/open_clip_model.safetensors"
        plain = open_clip.get_model_config(tiny_clip) | {"quick_gelu": False}
        tags = {name: {"file": file} | tag for name, tag in tags.items()}
        monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny", plain)
        monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Tiny", tags)
        return file

    return register


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A Hub inside this process that serves remote/OWNER/NAME. Gives a list of its requests."""
    http = sys.modules[type(huggingface_hub.get_session()).__module__.partition(".")[0]]
    requests = []

    def answer(request):
        requests.append(request.url.path)
        if found := re.fullmatch(
            r"/api/models/(\w+/\w+)(/tree/\w+|/revision/main)?", request.url.path
        ):
            files = Path("remote", found[1]).iterdir()
            tree = [{"type": "file", "path": f.name, "size": 1, "oid": f.name} for f in files]
            info = {"id": found[1], "sha": "0" * 40}
            return http.Response(200, json=tree if "/tree/" in found[0] else info)
        repository, _, name = request.url.path.partition("/resolve/")
        file = Path(f"remote{repository}", name.partition("/")[2])
        headers = {"X-Repo-Commit": "0" * 40}
        if not file.is_file():
            return http.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        headers["ETag"] = hashlib.sha256(file.read_bytes()).hexdigest()
        return http.Response(200, headers=headers, content=file.read_bytes())

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    huggingface_hub.set_client_factory(lambda: http.Client(transport=http.MockTransport(answer)))
    yield requests
    huggingface_hub.set_client_factory(huggingface_hub.utils._http.default_client_factory)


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
        {"vision_cfg": TIMM | {"output_tokens": True}},
        COCA,
        {"output_dict": True},
    ],
    ids=[
        *("quick_gelu", "gelu", "odd_patches", "mean_pool", "layer_scale", "resnet", "siglip"),
        *("tower_gives_a_dict", "model_pools", "model_gives_a_dict"),
    ],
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


def test_a_clips_tokenizer_ends_each_prompt_with_its_class_token(save_clip, images):
    text = {"hf_tokenizer_name": "any", "tokenizer_mode": "clips", "vocab_size": len(WORDS)}
    name = save_clip(text_cfg=SIGLIP_TEXT | text | {"context_length": 16})
    tokenizer = bert_tokenizer(bos_token="[MASK]", eos_token="[SEP]")
    tokenizer.save_pretrained(name.removeprefix("local-dir:"))
    assert_close(ours(ModelConfig(name=name), images), stock(name, images), atol=1e-5, rtol=0)
    assert_longest_prompt(name, 13)


def test_a_fresh_machine_gets_the_real_tokenizer_and_a_second_run_asks_nothing(
    save_clip, images, tokenizer, hub
):
    transformers.BertConfig(**BERT).save_pretrained("remote/lab/bert")
    tokenizer.save_pretrained("remote/lab/bert")
    text = {"hf_model_name": "remote/lab/bert", "hf_tokenizer_name": "lab/bert"}
    name = save_clip(text_cfg=text | {"context_length": 16})
    tokenizer.save_pretrained(name.removeprefix("local-dir:"))
    expected = stock(name, images)
    config = shutil.copytree(name.removeprefix("local-dir:"), Path("remote/lab/clip"))
    config /= "open_clip_config.json"
    config.write_text(config.read_text().replace("remote/", ""))

    assert_close(ours(ModelConfig(name="hf-hub:lab/clip"), images), expected, atol=1e-5, rtol=0)
    assert hub
    hub.clear()
    shutil.rmtree("cache")
    assert_close(ours(ModelConfig(name="hf-hub:lab/clip"), images), expected, atol=1e-5, rtol=0)
    assert not hub


def test_an_open_clip_folder_needs_its_own_tokenizer(save_clip):
    name = save_clip(text_cfg=SIGLIP_TEXT | {"hf_tokenizer_name": "any", "vocab_size": 1000})
    folder = name.removeprefix("local-dir:")
    assert folder in refusal(name)
    transformers.BertConfig(**BERT).save_pretrained(folder)  # from which one would be made up
    assert "no tokenizer files" in refusal(name)
    bert_tokenizer().save_pretrained(folder)
    assert "has 11 tokens, and the model knows 1,000" in refusal(name)


def test_a_file_gets_the_preprocessing_on_which_its_architectures_tags_agree(register, images):
    file = register(webli=SIGLIP_PIXELS, other=SIGLIP_PIXELS)
    found = ours(ModelConfig(name="Tiny", pretrained=file), images)
    assert_close(found, stock("Tiny", images, pretrained="webli"), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "tags",
    [
        {"first": {"quick_gelu": True}, "second": {}},
        {"first": {"quick_gelu": True}},
        {"first": SIGLIP_PIXELS, "second": {}},
    ],
    ids=["as_vit_b_32", "as_rn50", "as_vit_h_14"],
)
def test_where_a_file_could_mean_two_models_the_user_is_asked(register, images, tags):
    file = register(**tags)
    assert "model.trained_like" in refusal("Tiny", pretrained=file)
    assert "Did you mean 'first'?" in refusal("Tiny", pretrained=file, trained_like="frist")
    is_quick = "quick_gelu" in tags["first"]
    tagged = stock("Tiny", images, pretrained="first", force_quick_gelu=is_quick)
    plain = stock("Tiny", images, pretrained=file)
    assert (tagged[0] - plain[0]).abs().max() > 1e-4
    for options, expected in [
        ({"pretrained": "first"}, tagged),
        ({"pretrained": file, "trained_like": "first"}, tagged),
        ({"pretrained": file, "trained_like": "scratch"}, plain),
    ]:
        assert_close(ours(ModelConfig(name="Tiny", **options), images), expected, atol=1e-5, rtol=0)


def test_trained_like_without_a_file_is_refused(register, tiny_clip):
    register(first={}, second=SIGLIP_PIXELS)
    for name in ("Tiny", tiny_clip):
        assert "for a checkpoint file" in refusal(name, pretrained="first", trained_like="second")


def test_a_classifier_says_how_its_checkpoint_file_was_read(register, predict, save_clip):
    file = register(first={"quick_gelu": True} | SIGLIP_PIXELS, second={})
    model = ("--model.name", "Tiny", "--model.pretrained", file, "--model.trained_like", "scratch")
    run = predict(*model)
    description = Path("out/classifiers/balanced/classifier.json")
    saved = json.loads(description.read_text())
    saved["config"]["model"] = {"name": "Tiny", "pretrained": file}  # as 0.2.0 wrote these two
    saved["backbone"] |= {
        "architecture": open_clip.get_model_config("Tiny"),
        "preprocessing": vars(open_clip.transform.PreprocessCfg(size=[32, 32])),
    }
    description.write_text(json.dumps(saved))
    again = lightning_clip.classify(description.parent, "pets").set_index("key")
    assert list(again.prediction[run.index]) == list(run.balanced)
    served = lightning_clip.Predictor.load(description.parent)(f"pets/{key}" for key in run.index)
    assert list(served["score:dog"]) == pytest.approx(list(run["balanced:dog"]), abs=1e-3)

    other = f"{save_clip(seed=1).removeprefix('local-dir:')}/open_clip_model.safetensors"
    for change in ({"pretrained": other}, {"trained_like": "first"}):
        with pytest.raises(UserError, match="fitted on"):
            lightning_clip.classify(description.parent, "pets", model=change)


def under(start, weights):
    return {start + key: tensor for key, tensor in weights.items()}


def zeros(weights):
    return {key: torch.zeros_like(tensor) for key, tensor in weights.items()}


WRAPPINGS = {
    "compiled": lambda w: under("_orig_mod.", w),
    "compiled_ddp": lambda w: {"epoch": 3, "state_dict": under("_orig_mod.module.", w)},
    "ddp_compiled": lambda w: {
        "model": under("module._orig_mod.", w),
        "optimizer": {0: w["ln_final.bias"]},
    },
    "compiled_tower": lambda w: {k.replace("visual.", "visual._orig_mod."): w[k] for k in w},
    "script": lambda w: {
        "model_state_dict": w,
        "args": argparse.Namespace(out=Path("runs")),
        "best": np.float64(0.5),
    },
    "lightning": lambda w: {
        "state_dict": under("net.clip.", w) | {"head.weight": torch.ones(2, 16)},
        "hyper_parameters": {"data": SimpleNamespace(size=3)},
    },
    "deepspeed": lambda w: {"module": w, "optimizer": {"step": torch.tensor(3)}},
    "averaged": lambda w: under("module.", w) | {"n_averaged": torch.tensor(3)},
    "beside_a_head": lambda w: {"state_dict": {"weight": torch.ones(2, 16)}, "clip": w},
    "special_dicts": lambda w: AttributeDict(model=w, losses=defaultdict(list, train=[0.5])),
    "with_ema": lambda w: {"state_dict_ema": zeros(w), "state_dict": w},
    "from_torchscript": lambda w: w | {"input_resolution": torch.tensor(32)},
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_a_wrapped_checkpoint_in_half_precision_loads(register, images, wrapping):
    weights = open_clip.factory.load_state_dict(register())
    weights = {key: tensor.half() for key, tensor in weights.items()}
    torch.save(weights, "plain.pt")
    torch.save(WRAPPINGS[wrapping](weights), "wrapped.ckpt")
    found = ours(ModelConfig(name="Tiny", pretrained="wrapped.ckpt"), images)
    assert_close(found, stock("Tiny", images, pretrained="plain.pt"), atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_file_that_is_not_one_whole_model_says_so(register, tiny_clip):
    weights = open_clip.factory.load_state_dict(register())

    def refused(content):
        torch.save(content, "file.pt")
        return refusal("Tiny", pretrained="file.pt")

    assert "several models: 'student', 'teacher'" in refused(
        {"student": weights, "teacher": weights}
    )
    assert "it lacks 'ln_final" in refused(
        {k: w for k, w in weights.items() if "ln_final" not in k}
    )
    assert "it adds 'visual.lora'" in refused(weights | {"visual.lora": torch.ones(1)})
    assert "size mismatch" in refused(weights | {"visual.proj": torch.ones(1)})
    assert "Save the model's state_dict()" in refused(torch.nn.Linear(1, 1))
    assert "would not be used" in refusal(tiny_clip, pretrained="file.pt")
    assert "local-dir:" in refusal(tiny_clip.removeprefix("local-dir:"))
    torch.jit.save(torch.jit.script(torch.nn.Linear(1, 1)), "file.pt")
    assert "set model.pretrained to openai" in refusal("Tiny", pretrained="file.pt")
    Path("file.pt").write_text("<html>")
    assert "damaged" in refusal("Tiny", pretrained="file.pt")


def test_opening_a_checkpoint_calls_nothing_that_it_names(register):
    class Note:
        def __reduce__(self):
            return open, ("note.txt", "w")

    torch.save({"model": open_clip.factory.load_state_dict(register()), "note": Note()}, "file.pt")
    load("Tiny", pretrained="file.pt")
    assert not Path("note.txt").exists()


def test_a_hub_model_loads_from_the_hubs_cache_while_offline(tiny_clip, images, monkeypatch):
    repository = Path("hub/models--someone--tiny").resolve()
    shutil.copytree(tiny_clip.removeprefix("local-dir:"), repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.delattr("huggingface_hub.file_download.build_hf_headers")  # which asks the Hub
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


def clip(tokenizer, **processing):
    vision = BERT | {"image_size": 32, "patch_size": 8}
    text = BERT | {"bos_token_id": 2, "eos_token_id": 3}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision))
    processing = {"size": {"shortest_edge": 32}, "crop_size": 32} | processing
    return model, transformers.CLIPProcessor(
        transformers.CLIPImageProcessor(**processing), tokenizer
    )


def siglip(tokenizer):
    vision = BERT | {"image_size": 32, "patch_size": 8}
    text = BERT | {"max_position_embeddings": 16}
    config = transformers.SiglipConfig(text_config=text, vision_config=vision)
    processor = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    return transformers.SiglipModel(config), transformers.SiglipProcessor(processor, tokenizer)


def save(*parts, folder="model"):
    for part in parts:
        part.save_pretrained(folder)
    return f"transformers:{folder}"


@pytest.mark.filterwarnings("ignore:`max_length` is ignored")  # from ALIGN's own defaults
@pytest.mark.parametrize("make", [align, altclip, clip])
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


@pytest.mark.parametrize("make", [align, altclip, siglip, None])
def test_an_unfrozen_encoder_has_no_unused_parameter(make, images, tokenizer, save_clip):
    encoder = ClipEncoder.from_pretrained(save(*make(tokenizer)) if make else save_clip(**COCA))
    pixels = torch.stack([encoder.preprocess(image) for image in images])
    assert_close(pickle.loads(pickle.dumps(encoder))(pixels), encoder(pixels))
    encoder.unfreeze()
    encoder(pixels)[:, 0].sum().backward()
    assert [name for name, weight in encoder.named_parameters() if weight.grad is None] == []


@torch.no_grad()
def test_siglip_2_reads_lower_case_padded_to_its_whole_context():
    model, processor = siglip(bert_tokenizer(do_lower_case=False, model_input_names=["input_ids"]))
    found = TextEmbedder(load(save(model.eval(), processor)), Path("cache"))(["A Photo of a CAT"])
    tokens = torch.tensor([[2, 5, 6, 7, 5, 8, 3] + [0] * 9])
    assert_close(found, normalize(model.get_text_features(tokens).pooler_output))


def test_a_transformers_model_downloads_once(images, tokenizer, hub):
    expected = ours(ModelConfig(name=save(*clip(tokenizer), folder="remote/lab/clip")), images)
    for _ in ("fresh", "again"):
        hub.clear()
        shutil.rmtree("cache")
        assert_close(ours(ModelConfig(name="transformers:lab/clip"), images), expected)
    assert not hub


def test_a_transformers_folder_needs_its_own_tokenizer(tokenizer):
    model, processor = clip(tokenizer)
    name = save(model, processor.image_processor)
    assert "no tokenizer files" in refusal(name)
    save(bert_tokenizer([*WORDS, *map(str, range(500))]))
    assert "has 511 tokens, and the model knows 11" in refusal(name)
    save(bert_tokenizer([*WORDS, "bird"]))
    with pytest.raises(UserError, match="gives 'a bird' a token that the model lacks"):
        TextEmbedder(load(name), Path("cache"))(["a bird"])


def test_a_language_model_needs_its_own_tokenizer():
    shape = {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 1000}
    save(transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape)))
    with pytest.raises(UserError, match="no tokenizer files"):
        LanguageModel("model")
    save(bert_tokenizer())
    with pytest.raises(UserError, match="has 11 tokens, and the model knows 1,000"):
        LanguageModel("model")


def test_a_preprocessing_that_we_cannot_repeat_is_refused(tokenizer):
    assert "one size" in refusal(save(*clip(tokenizer, do_center_crop=False)))
    config = transformers.Siglip2Config(text_config=BERT, vision_config=BERT)
    processor = transformers.Siglip2Processor(transformers.Siglip2ImageProcessor(), tokenizer)
    assert "NaFlex" in refusal(save(transformers.Siglip2Model(config), processor, folder="naflex"))


def test_cached_texts_are_not_taken_for_another_tokenizers(tokenizer):
    name = save(*clip(tokenizer))
    cat, dog = TextEmbedder(load(name), Path("cache"))(["cat", "dog"])
    save(bert_tokenizer([*WORDS[:8], "dog", "cat", ","]))
    assert_close(TextEmbedder(load(name), Path("cache"))(["dog", "cat"]), torch.stack([cat, dog]))


def test_texts_that_an_earlier_release_cached_are_not_read(tiny_clip, images):
    stale = Cache(Path("cache"), "texts", load(tiny_clip).identity)
    stale.append([digest(text.encode()) for text in TEXTS], np.ones((len(TEXTS), 16)))
    found = ours(ModelConfig(name=tiny_clip), images)
    assert_close(found, stock(tiny_clip, images), atol=1e-5, rtol=0)


def test_classes_with_equal_tokens_stop_the_run_on_any_cache(cli, predict, encoded):
    predict()
    encoded.clear()
    for cache in ("cache", "empty"):
        words = ("--task.phrases.dog", "CAT", "--cache_dir", cache, "--output_dir", "second")
        error = cli("predict", "--config", "pets.yaml", *words).error
        assert "cannot tell 'a photo of a cat.' from 'a photo of a CAT.'" in error
    assert not encoded


def test_only_rivals_that_are_used_need_tokens_of_their_own(tokenizer):
    backbone = load(save(*clip(tokenizer)))
    task = Task(
        classes=["cat", "dog"],
        attributes=["indoors", "outdoors"],  # both unknown to the tokenizer
        class_prompts=["a {class}", "A  {class}"],
    )
    check_prompts(task, backbone)
    embed = TextEmbedder(backbone, Path("cache"), task=task)
    assert_close(Prompts(task, embed).classes, embed(["a cat", "a dog"]))
    assert torch.equal(*embed(["a Dog", "a DOG"]))  # as two captions may be
    for _ in ("cold", "warm"):
        with pytest.raises(UserError, match="cannot tell 'a photo taken indoors"):
            _ = Prompts(task, embed).attributes
        TextEmbedder(backbone, Path("cache"))(task.all_texts())
    with pytest.raises(UserError, match="cannot tell 'a lynx' from 'a pug'"):
        check_prompts(
            task.replace(prompt_sets={"x": {"cat": ["a lynx"], "dog": ["a pug"]}}), backbone
        )


@pytest.mark.parametrize("kind", ["file", "random", "transformers"])
def test_loading_and_texts_neither_follow_nor_change_the_callers_state(register, tokenizer, kind):
    name = save(*clip(tokenizer)) if kind == "transformers" else "Tiny"
    pretrained = {"file": register()}.get(kind, "random")
    expected = TextEmbedder(load(name, pretrained=pretrained), Path("plain"))(TEXTS)
    state = torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            backbone = load(name, pretrained=pretrained)
            found = TextEmbedder(backbone, Path("cache"))(TEXTS)
            backbone.image_tower()
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(found, expected)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("kind", ["CLAP", "genlip"])
def test_a_model_without_both_embeddings_is_refused(kind):
    name = next(name for name in open_clip.list_models() if kind in name)
    assert "does not embed images" in refusal(name, pretrained="random")


@torch.no_grad()
@pytest.mark.parametrize("changes", [{}, {"vision_cfg": RESNET}], ids=["vit", "resnet"])
def test_bf16_stays_close_to_open_clips_float32(save_clip, images, changes):
    name = save_clip(**changes)
    encoder = ClipEncoder.from_pretrained(name).to(torch.bfloat16)
    found = encoder(torch.stack([encoder.preprocess(image) for image in images]))
    assert 1e-4 < (found - stock(name, images)[0]).abs().max() < 0.02


@torch.no_grad()
def test_a_resnets_first_layers_are_exact_in_bf16(save_clip, images):
    name, seen = save_clip(vision_cfg=RESNET), []
    for dtype in (torch.float32, torch.bfloat16):
        encoder = ClipEncoder(load(name)).to(dtype)
        encoder.tower.layer1.register_forward_hook(lambda _, inputs, output: seen.append(output))
        encoder(encoder.preprocess(images[0])[None])
    assert torch.equal(*seen)


@pytest.mark.parametrize(
    ("name", "is_measured"),
    [("RN50", True), ("ViT-B-32-quickgelu", True), ("ViT-B-16", False), ("ViT-S-32", False)],
)
def test_bf16_is_the_default_only_where_it_was_measured(name, is_measured, tiny_clip, monkeypatch):
    tiny = load(tiny_clip)
    monkeypatch.setattr(type(tiny), "_load", lambda _: tiny.model)  # the config alone decides
    assert ("bf16-true" in load(name, pretrained="random").tolerates) == is_measured


EXPORTED = {
    "resnet": lambda save_clip, _: save_clip(vision_cfg=RESNET),
    "align": lambda _, tokenizer: save(*align(tokenizer)),
    "siglip": lambda _, tokenizer: save(*siglip(tokenizer)),
    "cropped": lambda _, tokenizer: save(*clip(tokenizer, size={"shortest_edge": 37})),
}


@pytest.mark.parametrize("kind", EXPORTED)
def test_each_kind_of_tower_exports_with_its_preprocessing(kind, save_clip, tokenizer, images):
    model = {"name": EXPORTED[kind](save_clip, tokenizer)}
    embeddings = ours(ModelConfig(**model), images)[0]
    options = {"task": {"classes": ["cat", "dog"]}, "model": model}
    classifier = lightning_clip.fit("linear_probe", embeddings, [0, 1, 0], **options)
    steps = lightning_clip.export(classifier, "model.onnx")["preprocessing"]
    resize = steps["resize"] if isinstance(steps["resize"], int) else tuple(steps["resize"])
    recipe = Recipe(steps["width"], steps["height"], resize, steps["filter"], steps["rounding"])
    pixels = np.stack([recipe(image) for image in images])
    (theirs,) = onnxruntime.InferenceSession("model.onnx").run(["embedding"], {"pixels": pixels})
    assert_close(torch.from_numpy(theirs), embeddings, atol=2e-3, rtol=0)
