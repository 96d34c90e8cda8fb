"""A BLIP checkpoint on disk. Transformers is not imported, so a fully cached run stays quick."""

import json
from functools import cached_property, partial
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from lightning_clip.models.weights import (
    GET_IT_AGAIN,
    check_vocabulary,
    digest_weights,
    fetch,
    refusing,
)
from lightning_clip.utils.errors import UserError

NEEDED = ["config.json", "tokenizer.json", "*processor_config.json", "*.safetensors"]


class BlipFiles:
    def __init__(self, model: str) -> None:
        """Downloads the model unless it is a folder or already in the Hugging Face cache."""
        if Path(model).is_absolute():
            self.folder = _complete(Path(model))
        else:
            self.folder = fetch(model, partial(_snapshot, model))
        with refusing(str(self.folder), GET_IT_AGAIN):
            config = json.loads((self.folder / "config.json").read_bytes())
            self.tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        if "BlipForConditionalGeneration" not in config.get("architectures", []):
            raise UserError(
                f"{model} is not a BLIP captioning model. Set blip.model to one whose "
                "architecture is BlipForConditionalGeneration."
            )
        self.config = config
        known = config["text_config"].get("vocab_size", 30524)
        check_vocabulary(model, self.tokenizer.get_vocab_size(), known)
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()

    @cached_property
    def resolution(self) -> int:
        """The size that the model was trained at."""
        return self.config["vision_config"].get("image_size", 384)

    @cached_property
    def patch_size(self) -> int:
        return self.config["vision_config"].get("patch_size", 16)

    @cached_property
    def max_tokens(self) -> int:
        return self.config["text_config"].get("max_position_embeddings", 512)

    def tokens(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def digest(self, cache_dir: Path) -> str:
        files = [file for pattern in NEEDED for file in self.folder.glob(pattern)]
        return digest_weights(files, cache_dir)


def _snapshot(model: str, local_files_only: bool) -> Path:
    patterns = [*NEEDED, "*.index.json"]
    folder = snapshot_download(model, allow_patterns=patterns, local_files_only=local_files_only)
    return _complete(Path(folder))


def _complete(folder: Path) -> Path:
    for pattern in NEEDED:
        if not any(folder.glob(pattern)):
            raise UserError(
                f"{folder} has no {pattern}. blip.model needs a model and its processor as "
                "save_pretrained writes them."
            )
    return folder
