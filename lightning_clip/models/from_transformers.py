"""Loading from transformers, and the backbones that only it has, such as ALIGN and AltCLIP."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from transformers.utils import cached_file, logging

from lightning_clip.models.backbone import Backbone, Preprocessing
from lightning_clip.models.weights import (
    GET_IT_AGAIN,
    check_pixels,
    check_vocabulary,
    digest_weights,
    local_first,
    refusing,
    require_words,
    seeded_init,
)
from lightning_clip.utils.errors import UserError, some

CHOOSE_ANOTHER = "Choose another model."


def load_part(kind: Any, source: str, **options: Any) -> Any:
    """`kind.from_pretrained` of a folder or a Hub model, without running code that it brings."""
    with _quiet():
        load = partial(kind.from_pretrained, source, trust_remote_code=False, **options)
        return local_first(source, load)


def load_model(kind: Any, source: str, **options: Any) -> Any:
    """A frozen model. By itself, transformers would draw the weights that the files lack."""
    with seeded_init():
        model, report = load_part(kind, source, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{source} has no weights for {some(missing, 2)}. {GET_IT_AGAIN}")
    return model.eval().requires_grad_(False)


def load_tokenizer(source: str) -> Any:
    load = partial(transformers.AutoTokenizer.from_pretrained, source, trust_remote_code=False)
    with _quiet():
        return local_first(source, lambda **where: require_words(load(**where)), "tokenizer")


@contextmanager
def _quiet() -> Iterator[None]:
    """Its bar and its report on the weights would bury our one line."""
    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda _, args, options: logging.EmptyTqdm(*args, **options))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


class TransformersBackbone(Backbone):
    def __init__(self, name: str, cache_dir: Path | None) -> None:
        self.name = name
        self.model = self._load()
        self.tokenizer = load_tokenizer(name)
        with refusing(f"{name} is not built like CLIP", CHOOSE_ANOTHER), seeded_init():
            text = self.model.config.text_config
            self.max_tokens = min(self.tokenizer.model_max_length, text.max_position_embeddings)
            self.vocabulary_size = text.vocab_size
            processor = load_part(transformers.AutoProcessor, name).image_processor
            self.preprocessing = _preprocessing(name, processor)
        check_vocabulary(name, len(self.tokenizer), self.vocabulary_size)
        # Its second generation has the same model type, unless it is NaFlex.
        self.is_siglip = "siglip" in self.model.config.model_type
        self.identity = {
            "weights": digest_weights(_model_files(name), cache_dir),
            "preprocessing": json.loads(processor.to_json_string()),
        }
        self.text_identity = {
            "inputs": self.tokenizer.model_input_names,
            "padding": [self.tokenizer.pad_token_id, self.tokenizer.padding_side, self.max_tokens],
        }

    def image_tower(self) -> nn.Module:
        tower = _ImageTower(self._load())
        pixels = self.preprocessing.crop(Image.new("RGB", (64, 64)))[None].float()
        with refusing(f"{self.name} is not built like CLIP", CHOOSE_ANOTHER), seeded_init():
            shapes = [*tower(pixels).shape], [*self.encode_texts(["a"], torch.device("cpu")).shape]
            if shapes[0] != shapes[1] or len(shapes[0]) != 2:
                raise ValueError("it embeds an image as {} and a text as {}".format(*shapes))
        return tower

    def encode_texts(self, texts: Sequence[str], device: torch.device) -> Tensor:
        # SigLIP pools its last position, so it must see the padding that it was trained with.
        # For the others, the padding must not show, or a text would depend on its batch.
        padding = (
            {"padding": "max_length", "max_length": self.max_tokens}
            if self.is_siglip
            else {"padding": "longest", "padding_side": "right", "return_attention_mask": True}
        )
        with refusing(f"{self.name} cannot embed the prompts", CHOOSE_ANOTHER):
            tokens = self.tokenizer([*map(self._as_trained, texts)], return_tensors="pt", **padding)
            return self.model.to(device).get_text_features(**tokens.to(device)).pooler_output

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer(self._as_trained(text), verbose=False).input_ids

    def _as_trained(self, text: str) -> str:
        """SigLIP 2 saw only lower case, which the tokenizer that comes with it does not make."""
        return text.lower() if self.is_siglip else text

    def _load(self) -> Any:
        model = load_model(transformers.AutoModel, self.name, dtype=torch.float32)
        if not (hasattr(model, "get_image_features") and hasattr(model, "get_text_features")):
            raise UserError(f"{self.name} does not embed both images and texts. {CHOOSE_ANOTHER}")
        return model


def _model_files(name: str) -> list[Path]:
    config = Path(local_first(name, partial(cached_file, name, "config.json")) or "")
    suffix = "safetensors" if any(config.parent.glob("model*.safetensors")) else "bin"
    return [config, *config.parent.glob(f"*.{suffix}")]


class _ImageTower(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        model.text_model = None
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model.get_image_features(pixel_values=pixels).pooler_output


def _pixels(processor: Any, image: Image.Image, **options: bool) -> Tensor:
    return processor(image, return_tensors="pt", **options).pixel_values[0]


def _crop(processor: Any, image: Image.Image) -> Tensor:
    # include_top is ALIGN's second normalisation.
    raw = dict.fromkeys(("do_rescale", "do_normalize", "include_top"), False)
    options = {name: off for name, off in raw.items() if hasattr(processor, name)}
    return _pixels(processor, image, **options).to(torch.uint8)


def _preprocessing(name: str, processor: Any) -> Preprocessing:
    """Each processor normalises in its own way, but all linearly, so two colours tell how."""
    black, white = (_pixels(processor, Image.new("RGB", (64, 64), c)) for c in ("black", "white"))
    if black.ndim != 3:
        raise UserError(
            f"{name} takes patches or tiles in place of a whole image, as NaFlex models do. "
            "Choose a model with a fixed resolution."
        )
    _, height, width = black.shape
    offset, top = black[:, height // 2, width // 2], white[:, height // 2, width // 2]
    crop, scale = partial(_crop, processor), (top - offset) / 255
    check_pixels(
        name,
        lambda image: crop(image) * scale[:, None, None] + offset[:, None, None],
        partial(_pixels, processor),
    )
    return Preprocessing(crop, scale.tolist(), offset.tolist())
