"""Any open_clip model: by name and tag, from the Hugging Face Hub, or from a local checkpoint."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import open_clip
import torch
from huggingface_hub import snapshot_download
from open_clip.factory import _validate_special_tokens
from open_clip.tokenizer import DEFAULT_CONTEXT_LENGTH, HFTokenizer
from open_clip.transform import PreprocessCfg, image_transform_v2, merge_preprocess_dict
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchvision.transforms import Compose, PILToTensor

from lightning_clip.config.run import ModelConfig, Precision
from lightning_clip.data.pixels.resizing import Crop
from lightning_clip.models.backbone import Backbone, Preprocessing, linear_form
from lightning_clip.models.clip_swaps import (
    OWN_TOWERS,
    RESNET_FLOAT32_LAYERS,
    suits_int8,
    swap_resnet,
    swaps_for,
)
from lightning_clip.models.open_clip_files import load_checkpoint, locate
from lightning_clip.models.weights import (
    check_vocabulary,
    digest_weights,
    hub_file,
    local_first,
    refusing,
    require_words,
    seeded_init,
)

# What benchmarks/job/precision.py and nearest.py have measured. How well int8 does depends on the
# sizes of the channels, so it counts only for the weights that were measured, which are OpenAI's.
TOLERATE_BF16 = ("ViT-B-32", "ViT-L-14", "RN50", "ViT-B-16-SigLIP")
TOLERATE_INT8 = ("ViT-B-32", "ViT-L-14")
TOKENIZER_FILES = ["config.json", "*token*", "*vocab*", "merges.txt", "*.model", "*.spm", "*.codes"]
CHECK_THE_CONFIG = "Check the model's config, and the version of open_clip that it needs."


def _tolerated(config: ModelConfig, tower: dict[str, Any]) -> tuple[Precision, ...]:
    def is_among(names: tuple[str, ...]) -> bool:
        return any(open_clip.get_model_config(name)["vision_cfg"] == tower for name in names)

    is_openais = config.pretrained == "openai" and ":" not in config.name
    if is_openais and is_among(TOLERATE_INT8):
        return "int8", "bf16-true"
    return ("bf16-true",) if is_among(TOLERATE_BF16) else ()


class OpenClipBackbone(Backbone):
    def __init__(
        self, config: ModelConfig, cache_dir: Path | None, fitted_on: dict[str, Any] | None = None
    ) -> None:
        self.name = config.name
        self.source = source = locate(config, fitted_on)
        self.model = self._load()
        self.tolerates = _tolerated(config, source.architecture["vision_cfg"])
        self.swaps = swaps_for(self.model.visual)
        self.has_int8 = suits_int8(self.model.visual)
        if self.swaps is swap_resnet:
            self.float32_layers = RESNET_FLOAT32_LAYERS
        settings = merge_preprocess_dict(open_clip.get_model_preprocess_cfg(self.model), source.tag)
        with refusing(f"{self.name} has a preprocess_cfg that cannot be used", CHECK_THE_CONFIG):
            self.preprocessing = _preprocessing(PreprocessCfg(**settings))
        weights = (
            digest_weights([source.checkpoint], cache_dir)
            if source.checkpoint
            else f"random, torch {torch.__version__}"
        )
        identity = {"architecture": source.architecture, "preprocessing": settings}
        self.identity = json.loads(json.dumps({"weights": weights} | identity))

        self.max_tokens = source.text.get("context_length", DEFAULT_CONTEXT_LENGTH)
        self.vocabulary_size = getattr(self.model, "text", self.model).vocab_size
        self.text_identity = {}
        if self._text_config:
            self.text_identity["config"] = digest_weights([self._text_config], cache_dir)
        if source.tokenizer:  # open_clip's own tokenizers cannot go missing
            self.text_identity["padding"] = self._tokenizer("").tolist()

    def image_tower(self) -> nn.Module:
        model = self._load()
        if type(model.visual) in OWN_TOWERS:
            model.visual.output_tokens = False
            return model.visual
        tower = _ImageTower(model)
        size = PreprocessCfg(**open_clip.get_model_preprocess_cfg(model)).input_size
        with refusing(f"{self.name} cannot embed an image", CHECK_THE_CONFIG), seeded_init():
            tower(torch.zeros(1, *size))
        return tower

    def encode_texts(self, texts: Sequence[str], device: torch.device) -> Tensor:
        model, tokens = self.model, self._tokenizer(list(texts)).to(device)
        model.visual = None
        model.to(device)
        is_causal = type(model) is open_clip.CLIP and model.attn_mask is not None
        if not (is_causal and model.text_pool_type == "argmax"):
            return model.encode_text(tokens)
        # No token sees a later one, so the padding, which is most of a prompt, can be left off.
        length = int(tokens.argmax(1).max()) + 1
        shortened = {
            "positional_embedding": model.positional_embedding[:length],
            "attn_mask": model.attn_mask[:length, :length],
        }
        model.output_dict = False
        return torch.func.functional_call(model, shortened, (None, tokens[:, :length]))[1]

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=True)

    @cached_property
    def _tokenizer(self) -> Any:
        text, source = self.source.text, self.source.tokenizer
        with refusing(f"Cannot make the tokenizer of {self.name}", CHECK_THE_CONFIG):
            if source is None:
                return open_clip.get_tokenizer(self.source.name)
            # As get_tokenizer does, which would ask the Hub for the model's config on every run.
            options = text.get("tokenizer_kwargs", {}) | {
                "tokenizer_mode": text.get("tokenizer_mode"),
                "trust_remote_code": False,
            }
            load = partial(_hf_tokenizer, source, self.max_tokens, **options)
            tokenizer = local_first(source, load, "tokenizer")
            check_vocabulary(source, tokenizer.vocab_size, self.vocabulary_size)
            _validate_special_tokens({"pool_type": "none"} | text, tokenizer)
            return tokenizer

    @cached_property
    def _text_config(self) -> Path | None:
        """The config of a text tower from transformers, which open_clip knows by name alone."""
        name = self.source.text.get("hf_model_name")
        if not name:
            return None
        return Path(name, "config.json") if Path(name).is_dir() else hub_file(name, "config.json")

    def _load(self) -> Any:
        checkpoint = self.source.checkpoint
        with seeded_init():
            with _SkipRandomWeights() if checkpoint else nullcontext():
                model = self._create()
            if checkpoint:
                load_checkpoint(model, checkpoint, self.name)
        return model.float().eval().requires_grad_(False)

    def _create(self) -> Any:
        changes = {}
        if self._text_config:
            local = {"hf_model_name": str(self._text_config.parent), "hf_model_pretrained": False}
            changes["text_cfg"] = self.source.text | local
        with refusing(f"Cannot build {self.name}", CHECK_THE_CONFIG), _without_warnings():
            return open_clip.create_model(
                self.source.name,
                load_weights=False,
                pretrained_text=False,
                force_quick_gelu=self.source.architecture["quick_gelu"],
                **changes,
            )


class _ImageTower(nn.Module):
    """Some models pool their tower's output themselves."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        for name in ("text", "text_decoder", "transformer", "token_embedding"):
            setattr(model, name, None)
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model.encode_image(pixels)


def _hf_tokenizer(source: str, length: int, local_files_only: bool, **options: Any) -> HFTokenizer:
    if not Path(source).is_dir():  # by name, transformers would ask for files that do not exist
        source = snapshot_download(
            source, allow_patterns=TOKENIZER_FILES, local_files_only=local_files_only
        )
    tokenizer = HFTokenizer(source, length, **options)
    require_words(tokenizer.tokenizer)
    return tokenizer


@contextmanager
def _without_warnings() -> Iterator[None]:
    """open_clip would warn that the weights, which are loaded next, are random."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logger = logging.getLogger("open_clip.factory")
    logger.addFilter(is_error)
    try:
        yield
    finally:
        logger.removeFilter(is_error)


class _SkipRandomWeights(TorchFunctionMode):
    """Drawing weights that a checkpoint then replaces is most of the time to load a model."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def _preprocessing(settings: PreprocessCfg) -> Preprocessing:
    *geometry, _to_tensor, _normalise = image_transform_v2(settings, is_train=False).transforms
    crop = Compose([*geometry, PILToTensor()])
    colours, (_, height, width) = linear_form(settings.mean, settings.std), settings.input_size
    if height != width or settings.resize_mode not in ("shortest", "squash"):
        return Preprocessing(crop, *colours)
    interpolation = "bilinear" if settings.interpolation == "bilinear" else "bicubic"
    quick = Crop(height, interpolation, squashes=settings.resize_mode == "squash")
    return Preprocessing(quick, *colours, library_crop=crop)
