"""The captioner against Transformers' own `generate`, one image and one preamble at a time."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
from lightning import Trainer
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader
from transformers import BertTokenizer, BlipForConditionalGeneration, BlipProcessor

import lightning_clip
from lightning_clip.config.run import BlipConfig
from lightning_clip.models.blip import BlipCaptioner, BlipCompleter, BlipFiles
from lightning_clip.models.blip_swaps import ImageAttention
from lightning_clip.utils.errors import UserError

PREAMBLES = ["a photo", "this is my pet called a", "my pet", ""]


def captioner(folder, preambles=PREAMBLES, fast_path=True, **options):
    config = BlipConfig(max_new_tokens=6, **options)
    return BlipCompleter(BlipFiles(folder), config, preambles, fast_path)


def is_swapped(module):
    return any(isinstance(part, ImageAttention) for part in module.modules())


def pixels(module, pictures):
    return torch.stack([module.preprocess(picture) for picture in pictures])


@pytest.mark.parametrize(
    ("beams", "size", "count", "fast_path"),
    [(1, 32, 9, True), (3, 32, 3, True), (1, 16, 3, True), (3, 32, 3, False)],
)
def test_batched_captions_equal_stock_ones_made_alone(
    tiny_blip, pictures, beams, size, count, fast_path
):
    model = BlipForConditionalGeneration.from_pretrained(tiny_blip)
    processor = BlipProcessor.from_pretrained(tiny_blip)

    def stock(picture, preamble):
        inputs = processor.image_processor(picture, size=[size, size], return_tensors="pt")
        ids = processor.tokenizer(preamble, return_tensors="pt").input_ids
        [output] = model.generate(
            inputs.pixel_values, ids, None, True, max_new_tokens=6, num_beams=beams
        )
        return processor.decode(output, skip_special_tokens=True)

    module = captioner(tiny_blip, beams=beams, resolution=size, fast_path=fast_path)
    assert is_swapped(module) == fast_path
    columns = module.complete(pixels(module, pictures[:count]))
    for preamble, completions in zip(PREAMBLES, columns, strict=True):
        expected = [stock(picture, preamble) for picture in pictures[:count]]
        assert [preamble + completion for completion in completions] == expected
    assert any(len(set(column)) > 2 for column in columns), "captions must depend on the image"


def test_a_users_trainer_gets_a_caption_for_each_image(tiny_blip, pictures):
    module = lightning_clip.BlipCaptioner.from_pretrained(tiny_blip, "a photo", max_new_tokens=6)
    [completions] = captioner(tiny_blip, ["a photo"]).complete(pixels(module, pictures[:3]))
    expected = ["a photo" + completion for completion in completions]
    pairs = DataLoader([(module.preprocess(picture), 0) for picture in pictures[:3]], 2)
    trainer = Trainer(accelerator="cpu", barebones=True)
    assert trainer.predict(module, pairs) == [expected[:2], expected[2:]]
    copied = pickle.loads(pickle.dumps(module)).train()
    assert copied({"images": pixels(module, pictures[:3])}) == expected
    assert copied(pixels(module, pictures[:1])[:0]) == []
    assert not any(part.training for part in copied.modules())
    [plain] = BlipCaptioner.from_pretrained(Path(tiny_blip))(pixels(module, pictures[:1]))
    assert plain and plain == plain.strip()
    with pytest.raises(UserError, match="multiple of 8"):
        BlipCaptioner.from_pretrained(tiny_blip, resolution=30)


def test_a_blip_that_the_swaps_misread_runs_stock(tiny_blip, pictures, monkeypatch, caplog):
    mlp = type(
        BlipForConditionalGeneration.from_pretrained(tiny_blip).vision_model.encoder.layers[0].mlp
    )
    monkeypatch.setattr(mlp, "forward", lambda self, x: self.fc2(self.fc1(x).tanh()))
    module, stock = captioner(tiny_blip), captioner(tiny_blip, fast_path=False)
    assert not is_swapped(module)
    assert "fast path is left out" in caplog.text
    batch = pixels(module, pictures[:2])
    assert module.complete(batch) == stock.complete(batch)


def test_preambles_share_one_vision_pass(tiny_blip, pictures, captioned):
    module = captioner(tiny_blip)
    module(pixels(module, pictures[:5]))
    assert captioned == [5]


def test_preprocessing_reaches_spawned_workers(tiny_blip, pictures):
    preprocess = pickle.loads(pickle.dumps(captioner(tiny_blip).preprocess))
    found = preprocess(pictures[0])
    assert (found.dtype, found.shape) == (torch.uint8, (3, 32, 32))


def test_bf16_keeps_logits_in_float32(tiny_blip, pictures):
    module = captioner(tiny_blip, ["a photo"])
    batch = pixels(module, pictures[:8])
    [exact] = module.complete(batch)
    types = set()
    module.model.text_decoder.cls.register_forward_hook(lambda *call: types.add(call[2].dtype))
    trainer = Trainer(accelerator="cpu", precision="bf16-true", barebones=True)
    [[rounded]] = trainer.predict(module, iter([batch]))
    assert (module.dtype, types) == (torch.bfloat16, {torch.float32})
    assert sum(a == b for a, b in zip(exact, rounded, strict=True)) >= 4


def test_incomplete_weights_are_refused(tiny_blip, tmp_path):
    file = shutil.copytree(tiny_blip, tmp_path / "blip") / "model.safetensors"
    weights = {name: w.clone() for name, w in load_file(file).items() if "post_layer" not in name}
    save_file(weights, file)
    with pytest.raises(UserError, match=r"no weights for 'vision_model\.post_layernorm"):
        captioner(str(file.parent))
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(UserError, match="Get the model's files again"):
        captioner(str(file.parent))


def test_another_models_tokenizer_is_refused(tiny_blip, tmp_path):
    folder = shutil.copytree(tiny_blip, tmp_path / "blip")
    BertTokenizer({str(index): index for index in range(500)}).save_pretrained(folder)
    with pytest.raises(UserError, match="tokens, and the model knows 19"):
        BlipFiles(str(folder))


def test_a_processor_that_differs_from_ours_is_refused(tiny_blip, tmp_path):
    [file] = shutil.copytree(tiny_blip, tmp_path / "blip").glob("*processor_config.json")
    file.write_text(file.read_text().replace('"do_normalize": true', '"do_normalize": false'))
    with pytest.raises(UserError, match="image processor"):
        captioner(str(file.parent))
