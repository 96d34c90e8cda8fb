"""Any open_clip model: by name and tag, from the Hugging Face Hub, or from a local checkpoint."""

import json
import logging
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import open_clip
import torch
from open_clip.factory import _find_checkpoint_in_dir, parse_model_name
from open_clip.modified_resnet import ModifiedResNet
from open_clip.pretrained import download_pretrained_from_hf
from open_clip.transform import PreprocessCfg, image_transform_v2, merge_preprocess_dict
from open_clip.transformer import VisionTransformer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchvision.transforms import Compose, PILToTensor

from lightning_clip.config.run import ModelConfig
from lightning_clip.errors import UserError, suggest
from lightning_clip.models.backbones.base import Backbone, Preprocessing
from lightning_clip.models.backbones.open_clip_swaps import RESNET_FLOAT32_LAYERS, speed_up
from lightning_clip.models.weights import digest_weights, fetch


class OpenClipBackbone(Backbone):
    def __init__(self, config: ModelConfig, cache_dir: Path) -> None:
        self.name, self.tag, self.checkpoint = _locate(config)
        architecture = fetch(self.name, partial(open_clip.get_model_config, self.name))
        if "vision_cfg" not in architecture:
            raise UserError(f"{self.name} does not embed images. Set another model.name.")
        self.model = self._load()
        is_vit = isinstance(self.model.visual, VisionTransformer)
        self.tolerates_bf16 = is_vit or self.name in ("RN50", "RN50-quickgelu")
        if type(self.model.visual) is ModifiedResNet:
            self.float32_layers = RESNET_FLOAT32_LAYERS
        architecture["quick_gelu"] = self.tag.get(
            "quick_gelu", architecture.get("quick_gelu", False)
        )
        settings = merge_preprocess_dict(open_clip.get_model_preprocess_cfg(self.model), self.tag)
        self.preprocessing = _preprocessing(PreprocessCfg(**settings))
        weights = (
            digest_weights([self.checkpoint], cache_dir)
            if self.checkpoint
            else f"random, torch {torch.__version__}"
        )
        identity = {"weights": weights, "architecture": architecture, "preprocessing": settings}
        self.identity = json.loads(json.dumps(identity))

    def image_tower(self) -> nn.Module:
        return speed_up(self._load().visual)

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
        return torch.func.functional_call(model, shortened, (None, tokens[:, :length]))[1]

    def fits(self, text: str) -> bool:
        """A text that was cut ends differently when it is given room for one more token."""
        limit = self._tokenizer.context_length
        roomier = self._tokenizer([text], context_length=limit + 1)
        return torch.equal(self._tokenizer([text]), roomier[:, :limit])

    @cached_property
    def _tokenizer(self) -> Any:
        return fetch(f"the tokenizer of {self.name}", partial(open_clip.get_tokenizer, self.name))

    def _load(self) -> Any:
        if self.checkpoint is None:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                return fetch(self.name, self._create).eval().requires_grad_(False)
        with _SkipRandomWeights():
            model = fetch(self.name, self._create)
        # Adopting the file's memory map reads only the tower that is used.
        model.load_state_dict = partial(model.load_state_dict, assign=True)
        try:
            open_clip.load_checkpoint(model, str(self.checkpoint))
        except Exception as error:  # safetensors, torch and open_clip each raise their own
            cause = " ".join(str(error).split())[:160]
            raise UserError(f"{self.checkpoint}: not weights of {self.name}: {cause}") from error
        del model.load_state_dict
        return model.float().eval().requires_grad_(False)

    def _create(self) -> Any:
        # open_clip would warn that the weights, which are loaded next, are random.
        with patch.object(logging.getLogger("open_clip.factory"), "disabled", True):
            return open_clip.create_model(
                self.name,
                load_weights=False,
                pretrained_text=False,
                force_quick_gelu=self.tag.get("quick_gelu", False),
            )


class _SkipRandomWeights(TorchFunctionMode):
    """Drawing weights that a checkpoint then replaces is most of the time to load a model."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def _locate(config: ModelConfig) -> tuple[str, dict[str, Any], Path | None]:
    """open_clip's name for the model, its pretrained tag's settings, and its weights."""
    scheme, name = parse_model_name(config.name)
    if scheme == "hf-hub":
        return config.name, {}, Path(fetch(name, partial(download_pretrained_from_hf, name)))
    if scheme == "local-dir":
        found = _find_checkpoint_in_dir(Path(name))
        if found is None or not Path(name, "open_clip_config.json").is_file():
            raise UserError(f"{name}: a model folder needs open_clip_config.json and its weights.")
        return config.name, {}, Path(found)

    name = name.replace("/", "-")
    if name not in open_clip.list_models():
        raise UserError(f"model.name: no model {name!r}. {suggest(name, open_clip.list_models())}")
    if config.pretrained == "random":
        return name, {}, None
    if tag := open_clip.get_pretrained_cfg(name, config.pretrained):
        download = partial(open_clip.download_pretrained, tag)
        return name, tag, Path(fetch(f"{name} ({config.pretrained})", download))
    if Path(config.pretrained).is_file():
        return name, {}, Path(config.pretrained)
    tags = [*open_clip.list_pretrained_tags_by_model(name), "random"]
    raise UserError(
        f"model.pretrained: {config.pretrained!r} is neither a file nor a tag of {name}. "
        + suggest(config.pretrained, tags)
    )


def _preprocessing(settings: PreprocessCfg) -> Preprocessing:
    *geometry, _to_tensor, _normalise = image_transform_v2(settings, is_train=False).transforms
    return Preprocessing(
        crop=Compose([*geometry, PILToTensor()]),
        resolution=max(settings.input_size[1:]),
        scale=[1 / (255 * std) for std in settings.std],
        offset=[-mean / std for mean, std in zip(settings.mean, settings.std, strict=True)],
    )
