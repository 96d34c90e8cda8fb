"""A tiny random BLIP and CLIP, and drawn pictures."""

import json

import numpy as np
import open_clip
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from transformers import (
    BertTokenizer,
    BlipConfig,
    BlipForConditionalGeneration,
    BlipImageProcessor,
    BlipProcessor,
)

from lightning_clip.config.load import load_config, merge
from lightning_clip.models.blip import BlipCaptioner

TOKENS = "[PAD] [UNK] [CLS] [SEP] [MASK] [DEC] a photo of this is called pet my ##s in red blue cat"
CLIP = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 16, "layers": 1},
    "text_cfg": {"context_length": 24, "width": 16, "heads": 2, "layers": 1},
}


@pytest.fixture(autouse=True)
def always_isolated(isolated):
    """For every test in this folder."""


@pytest.fixture(scope="session")
def save_blip(tmp_path_factory):
    def save(seed):
        folder = tmp_path_factory.mktemp("blip")
        vocabulary = {token: index for index, token in enumerate(TOKENS.split())}
        shape = {"intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        text = {"vocab_size": len(vocabulary), "bos_token_id": 5, "sep_token_id": 3}
        config = BlipConfig(
            vision_config=shape | {"hidden_size": 24, "image_size": 32, "patch_size": 8},
            text_config=shape | text | {"hidden_size": 16, "max_position_embeddings": 40},
        )
        model = BlipForConditionalGeneration(config)
        torch.manual_seed(seed)
        for name, weight in model.named_parameters():  # large, so that captions follow the image
            is_gain = "norm" in name.lower() and name.endswith("weight")
            weight.data.normal_(float(is_gain), 0.4 if weight.ndim > 1 else 0.05)
        model.save_pretrained(folder)
        images = BlipImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.3, 0.4, 0.5])
        tokenizer = BertTokenizer(vocabulary, bos_token="[DEC]")
        BlipProcessor(images, tokenizer).save_pretrained(folder)
        return str(folder)

    return save


@pytest.fixture(scope="session")
def tiny_blip(save_blip):
    return save_blip(0)


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clip")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": CLIP}))
    torch.manual_seed(0)
    model = open_clip.create_model(f"local-dir:{folder}", pretrained_text=False)
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    return f"local-dir:{folder}"


@pytest.fixture(scope="session")
def pictures():
    patterns = np.random.default_rng(0).integers(0, 256, (24, 2, 2, 3), dtype="u1")
    return [Image.fromarray(pattern).resize((50, 37)) for pattern in patterns]


@pytest.fixture
def pets(tmp_path, pictures):
    """A folder of 12 train, 4 val and 8 test images, and its table."""
    (tmp_path / "pets").mkdir()
    table = pd.DataFrame({"split": ["train"] * 12 + ["val"] * 4 + ["test"] * 8})
    table = table.assign(
        file=[f"{row}.png" for row in table.index],
        label=table.index % 2,
        attribute=table.index // 2 % 2,
    )
    for name, picture in zip(table["file"], pictures, strict=True):
        picture.save(tmp_path / "pets" / name)
    table.to_csv(tmp_path / "pets/metadata.csv", index=False)
    return table


@pytest.fixture
def configure(pets, tiny_blip, tiny_clip):
    base = {
        "data": {"root": "pets"},
        "task": {"classes": ["cat", "dog"], "attributes": ["red", "blue"]},
        "model": {"name": tiny_clip},
        "methods": ["blip_clip_image", "blip_clip_caption"],
        "blip": {"model": tiny_blip, "preambles": ["a photo of"], "max_new_tokens": 6},
        "trainer": {"accelerator": "cpu", "precision": "32-true"},
    }
    return lambda **changes: load_config(None, merge(base, changes))


@pytest.fixture
def captioned(monkeypatch):
    """A list that gains the size of each batch that BLIP's vision tower sees."""
    sizes, see = [], BlipCaptioner.see
    monkeypatch.setattr(BlipCaptioner, "see", lambda self, x: sizes.append(len(x)) or see(self, x))
    return sizes
