"""Have a release write one of everything that it stores, and keep that as RELEASE.tar.xz.

    python tests/releases/build.py 0.3.0 1c22650

Run it once for each release. The images are drawn and the models random; the tests make the same
models again, so the archive holds neither model.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import open_clip
import pandas as pd
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

HERE = Path(__file__).resolve().parent
CLASSES, ATTRIBUTES = ["cat", "dog", "fox"], ["indoors", "outdoors"]
SIZES = {"train": [[12, 3], [2, 12], [8, 8]], "val": [[3, 3]] * 3, "test": [[2, 2]] * 3}
CONFIG = {
    "data": {"root": "shards"},
    "task": {
        "classes": CLASSES,
        "attributes": ATTRIBUTES,
        "subclasses": {"cat": ["tabby", "lynx"], "dog": ["pug"]},
    },
    "model": {"name": "local-dir:clip"},
    "blip": {"model": "./blip", "preambles": ["a photo of"], "max_new_tokens": 4},
    "settings": {"dat": {"n": 6, "k": 3}, "dat_star": {"n": 6, "k": 3}},
    "trainer": {"accelerator": "cpu", "precision": "32-true"},
    "report": {"images": False},
    "cache_dir": "cache",
}
JOB = """
import os, pkgutil, numpy, lightning_clip

is_early = os.path.exists("source/lightning_clip/config/methods.py")  # up to 0.3.0
home = "config.methods" if is_early else "methods.registry"
methods = [*pkgutil.resolve_name(f"lightning_clip.{home}:CATALOG"), "old_plug_in.NearestMean"]
lightning_clip.predict("pets.yaml", methods=methods, output_dir="every_method")
lightning_clip.predict("pets.yaml", methods=["zero_shot", "dat"], output_dir="two_methods")
keys, embeddings = lightning_clip.embed("pets", model={"name": "local-dir:clip"}, cache_dir="cache",
                                        trainer={"accelerator": "cpu", "precision": "32-true"})
numpy.savez("embeddings.npz", keys=keys, embeddings=embeddings)
"""
KEPT = ["shards", "every_method", "two_methods", "table", "classified.parquet", "embeddings.npz"]


def write_models(folder):
    """A tiny CLIP and BLIP."""
    clip = {
        "embed_dim": 8,
        "vision_cfg": {"image_size": 8, "patch_size": 4, "width": 16, "head_width": 8, "layers": 1},
        "text_cfg": {"context_length": 20, "width": 8, "heads": 2, "layers": 1},
    }
    (folder / "clip").mkdir()
    (folder / "clip/open_clip_config.json").write_text(json.dumps({"model_cfg": clip}))
    model = open_clip.create_model(f"local-dir:{folder}/clip", pretrained_text=False)
    save_file(filled(model).state_dict(), folder / "clip/open_clip_model.safetensors")

    words = "[PAD] [UNK] [CLS] [SEP] [MASK] [DEC] a photo of pet my red blue cat dog fox"
    vocabulary = {word: index for index, word in enumerate(words.split())}
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    text = {"vocab_size": len(vocabulary), "bos_token_id": 5, "sep_token_id": 3}
    blip = transformers.BlipConfig(
        vision_config=shape | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4},
        text_config=shape | text | {"num_hidden_layers": 1, "max_position_embeddings": 40},
    )
    filled(transformers.BlipForConditionalGeneration(blip)).save_pretrained(folder / "blip")
    images = transformers.BlipImageProcessor(size={"height": 8, "width": 8})
    tokenizer = transformers.BertTokenizer(vocabulary, bos_token="[DEC]")
    transformers.BlipProcessor(images, tokenizer).save_pretrained(folder / "blip")


def filled(model):
    """Weights that are the same on every machine: RandomState's numbers never change."""
    for name, weight in model.named_parameters():
        values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, weight.shape)
        is_gain = weight.ndim == 1 and name.endswith("weight")
        values = values * (0.7 if weight.ndim > 1 else 0.05) + is_gain
        weight.data = torch.tensor(values, dtype=torch.float32)
    return model


def write_images(folder):
    """Each class has its own colour, and outdoors is brighter."""
    folder.mkdir()
    random, rows = np.random.RandomState(0), []
    for split, sizes in SIZES.items():
        for (y, a), size in np.ndenumerate(sizes):
            for _ in range(size):
                pixels = random.randint(0, 120, (4, 4, 3)) + 80 * (np.arange(3) == y) + 50 * a
                rows.append((f"{len(rows)}.png", CLASSES[y], ATTRIBUTES[a], split))
                Image.fromarray(pixels.astype("u1")).save(folder / rows[-1][0])
    table = pd.DataFrame(rows, columns=["file", "label", "attribute", "split"])
    table.to_csv(folder / "metadata.csv", index=False)


def build(release, commit, folder):
    source = folder / "source"
    subprocess.run(["git", "clone", "-q", "--no-checkout", HERE.parents[1], source], check=True)
    subprocess.run(["git", "-C", source, "checkout", "-q", commit], check=True)
    paths = os.pathsep.join([str(source), str(source / "kernels")])
    environment = os.environ | {"PYTHONPATH": paths, "WANDB_MODE": "disabled"}

    def python(*words):
        subprocess.run([sys.executable, *words], cwd=folder, env=environment, check=True)

    def command(line):
        python("-m", "lightning_clip", *line.split())

    write_models(folder)
    write_images(folder / "pets")
    shutil.copy(HERE / "old_plug_in.py", folder)
    (folder / "pets.yaml").write_text(json.dumps(CONFIG))
    command("pack --data.root pets --cache_dir cache --output shards")
    python("-c", JOB)
    command("collect every_method --output table")
    command(
        "classify --classifier every_method/classifiers/balanced --images shards/test "
        "--cache_dir cache --trainer.accelerator cpu --output classified.parquet"
    )
    with tarfile.open(HERE / f"{release}.tar.xz", "w:xz") as archive:
        for name in KEPT:
            archive.add(folder / name, name)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        build(*sys.argv[1:], Path(temporary))
