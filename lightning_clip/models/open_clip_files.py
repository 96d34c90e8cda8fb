"""From the name of an open_clip model to its files, its weights and the way that it was trained."""

import json
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import open_clip
import safetensors.torch
import torch
from open_clip.constants import HF_WEIGHTS_NAME
from open_clip.convert import convert_state_dict
from open_clip.factory import _find_checkpoint_in_dir, parse_model_name
from open_clip.model import (
    convert_to_custom_text_state_dict,
    resize_pos_embed,
    resize_text_pos_embed,
)
from open_clip.naflex_convert import convert_naflex_state_dict
from open_clip.pretrained import _get_safe_alternatives
from open_clip.transform import PreprocessCfg, merge_preprocess_dict
from torch import Tensor

from lightning_clip.config.run import ModelConfig
from lightning_clip.models.weights import CHECK_THE_NAME, GET_IT_AGAIN, hub_file, refusing
from lightning_clip.utils.console import log
from lightning_clip.utils.errors import UserError, some, suggest

CONFIG = "open_clip_config.json"
SCRATCH = "scratch"  # in place of a tag: the architecture as named, and open_clip's preprocessing

# What torch.compile, DDP, FSDP, activation checkpointing and Fabric add to the names, at any depth.
WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module|_\w+_module)\.")
# Embeddings depend on none of these, and files differ in whether they have them.
UNUSED = re.compile(r"logit_(scale|bias)|input_resolution|context_length|vocab_size|.*position_ids")
MAIN = "state_dict."  # open_clip takes the model under this key before others, such as an EMA

Settings = dict[str, Any]
Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Source:
    name: str  # for open_clip: a built-in name or a folder, so that it never asks the Hub
    architecture: Settings
    tag: Settings  # preprocessing that holds over the architecture's
    checkpoint: Path | None  # None for random weights
    tokenizer: str | None  # the folder or Hub model that has it, unless open_clip does

    @property
    def text(self) -> Settings:
        return _text_settings(self.architecture)


def locate(config: ModelConfig, fitted_on: Settings | None) -> Source:
    """Downloads the config and the weights unless they are on this machine."""
    with refusing("model.name", "Name a model."):
        scheme, name = parse_model_name(config.name)
    if scheme == "hf-hub":
        return _from_hub(name)
    if scheme == "local-dir":
        return _from_folder(name)
    if Path(name).is_absolute():
        raise UserError(
            f"model.name: {name} is a path. Put local-dir: before an open_clip folder, or "
            "transformers: before one from save_pretrained. A file goes in model.pretrained."
        )
    return _built_in(name.replace("/", "-"), config, fitted_on)


def _from_hub(repository: str) -> Source:
    name = f"local-dir:{hub_file(repository, CONFIG).parent}"
    architecture = _architecture(name)
    text = _text_settings(architecture)
    for file in filter(None, map(text.get, ("tiktoken_bpe_path", "tiktoken_config_path"))):
        hub_file(repository, file)
    return Source(name, architecture, {}, _hub_weights(repository), text.get("hf_tokenizer_name"))


def _from_folder(folder: str) -> Source:
    found = _find_checkpoint_in_dir(Path(folder))
    if found is None or not Path(folder, CONFIG).is_file():
        raise UserError(f"{folder}: a model folder needs {CONFIG} and its weights.")
    name = f"local-dir:{folder}"
    architecture = _architecture(name)
    tokenizer = folder if _text_settings(architecture).get("hf_tokenizer_name") else None
    return Source(name, architecture, {}, Path(found), tokenizer)


def _built_in(name: str, config: ModelConfig, fitted_on: Settings | None) -> Source:
    if name not in open_clip.list_models():
        raise UserError(f"model.name: no model {name!r}. {suggest(name, open_clip.list_models())}")
    architecture = _architecture(name)
    tags = {
        tag: open_clip.get_pretrained_cfg(name, tag)
        for tag in open_clip.list_pretrained_tags_by_model(name)
    }
    if config.pretrained == "random":
        tag, checkpoint = {}, None
    elif tag := open_clip.get_pretrained_cfg(name, config.pretrained):
        checkpoint = _tagged_weights(tag)
    elif (checkpoint := Path(config.pretrained)).is_file():
        if config.trained_like:
            tag = _named_tag(config.trained_like, tags)
        elif fitted_on is not None:
            tag = _tag_of(fitted_on)
        else:
            tag = _only_tag(config, architecture, tags)
    else:
        raise UserError(
            f"model.pretrained: {config.pretrained!r} is neither a file nor a tag of {name}. "
            + suggest(config.pretrained, [*tags, "random"])
        )
    architecture["quick_gelu"] |= tag.get("quick_gelu", False)
    tokenizer = _text_settings(architecture).get("hf_tokenizer_name")
    return Source(name, architecture, tag, checkpoint, tokenizer)


def _architecture(name: str) -> Settings:
    with refusing(f"{name} has a damaged {CONFIG}", GET_IT_AGAIN):
        architecture = {"quick_gelu": False} | open_clip.get_model_config(name)
    if "vision_cfg" not in architecture or "genlip_cfg" in architecture:
        raise UserError(f"{name} does not embed images and texts alike. Set another model.name.")
    return architecture


def _text_settings(architecture: Settings) -> Settings:
    return architecture.get("text_cfg") or architecture.get("multimodal_cfg") or {}


def _tagged_weights(tag: Settings) -> Path:
    if place := tag.get("hf_hub"):
        repository, _, file = place.rpartition("/")
        return _hub_weights(repository, file or HF_WEIGHTS_NAME)
    with refusing(f"Cannot get {tag.get('url')}", CHECK_THE_NAME):
        return Path(open_clip.download_pretrained(tag))


def _hub_weights(repository: str, file: str = HF_WEIGHTS_NAME) -> Path:
    return hub_file(repository, *_get_safe_alternatives(file), file)


def _named_tag(name: str, tags: dict[str, Settings]) -> Settings:
    known: dict[str, Settings] = tags | {SCRATCH: {}}
    if name not in known:
        raise UserError(
            f"model.trained_like: the model has no tag {name!r}. {suggest(name, known)}"
        )
    return known[name]


def _tag_of(identity: Settings) -> Settings:
    """The size is left to the architecture."""
    quick_gelu = identity.get("architecture", {}).get("quick_gelu", False)
    preprocessing = identity.get("preprocessing", {}) if "architecture" in identity else {}
    return preprocessing | {"size": None, "quick_gelu": quick_gelu}


def _only_tag(config: ModelConfig, architecture: Settings, tags: dict[str, Settings]) -> Settings:
    """A file holds neither its activation nor its preprocessing, so the tags must agree on them."""
    ways: dict[tuple[bool, str], str] = {}  # the first tag of each
    for name, tag in tags.items():
        is_quick = architecture["quick_gelu"] or tag.get("quick_gelu", False)
        ways.setdefault((is_quick, json.dumps(merge_preprocess_dict(PreprocessCfg(), tag))), name)
    if not ways:
        return {}
    (is_quick, _), first = next(iter(ways.items()))
    if len(ways) == 1 and is_quick == architecture["quick_gelu"]:
        log.info("%s gets the preprocessing of the tag %s.", config.pretrained, first)
        return tags[first]
    choices = ", ".join(
        f"{name} ({'QuickGELU' if is_quick else 'GELU'})" for (is_quick, _), name in ways.items()
    )
    raise UserError(
        f"{config.pretrained}: a file does not say which activation and preprocessing it needs. "
        f"Set model.trained_like to the tag of {config.name} that it was trained like, such as "
        f"{choices}, or to {SCRATCH} for open_clip's defaults."
    )


def load_checkpoint(model: Any, file: Path, name: str) -> None:
    """Fill every weight of the model, or raise `UserError`."""
    with refusing(f"{file}: not weights of {name}", "Check model.name and the file."):
        if file.suffix in (".npz", ".npy"):  # SigLIP's original format
            open_clip.load_checkpoint(model, str(file))
            return
        own = model.state_dict()
        weights = _converted(_unwrapped(file, own), model)
        weights = {key: value for key, value in weights.items() if not UNUSED.fullmatch(key)}
        weights |= {key: value for key, value in own.items() if UNUSED.fullmatch(key)}
        # Adopting the file's memory map reads only the tower that is used.
        missing, surplus = model.load_state_dict(weights, strict=False, assign=True)
        if missing or surplus:
            raise ValueError(f"it {'lacks' if missing else 'adds'} {some(missing or surplus, 2)}")


def _unwrapped(file: Path, own: Weights) -> Weights:
    """The model's part of all tensors in the file, found by the name of one of its weights."""
    tensors = dict(_tensors(_read(file)))
    if not tensors:
        raise UserError(f"{file} holds no weights by name. Save the model's state_dict().")
    mark = "." + next(key for key in own if key.startswith("visual."))
    marked = [key for key in tensors if f".{WRAPPERS.sub('', key)}".endswith(mark)]
    # Files from other libraries have other names until they are converted.
    starts = [key.rpartition("visual.")[0] for key in marked] or [MAIN, ""]
    starts = [start for start in starts if any(key.startswith(start) for key in tensors)]
    starts = [start for start in starts if start.startswith(MAIN)] or starts
    if len(starts) > 1:
        raise UserError(
            f"{file} holds several models: {some([start.rstrip('.') for start in starts])}. "
            "Save the state_dict() of the one that you mean."
        )
    return {
        WRAPPERS.sub("", key.removeprefix(starts[0])): tensor
        for key, tensor in tensors.items()
        if key.startswith(starts[0])
    }


def _converted(weights: Weights, model: Any) -> Weights:
    """The steps of open_clip's `load_checkpoint`, which itself takes only a path."""
    weights = convert_naflex_state_dict(model, convert_state_dict(model, weights))
    if "positional_embedding" in weights and not hasattr(model, "positional_embedding"):
        weights = convert_to_custom_text_state_dict(weights)
    resize_pos_embed(weights, model)
    resize_text_pos_embed(weights, model)
    return weights


def _read(file: Path) -> object:
    """No code of the file's is run."""
    if file.suffix == ".safetensors":
        return safetensors.torch.load_file(file)
    others = []
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            if any(member.endswith("/constants.pkl") for member in archive.namelist()):
                raise UserError(
                    f"{file} is TorchScript, which can run code. For OpenAI's own weights, set "
                    "model.pretrained to openai. For others that you trust, first run "
                    "torch.save(torch.jit.load(FILE).state_dict(), NEW_FILE)."
                )
        others = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    stand_ins: Any = [
        (_Dict if name.lower().endswith("dict") else _Skipped, name) for name in others
    ]
    try:
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:  # whose text advises to turn the safety off
        raise UserError(
            f"{file} is damaged, or holds objects that cannot be read without running code. "
            "Save the model's state_dict() alone."
        ) from error


class _Skipped:
    """Stands in for the objects that lie beside the weights, such as a script's arguments."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


class _Dict:
    """Stands in for defaultdict, EasyDict and the like, since torch fills only its own kinds."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def _tensors(value: object, path: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor) and path:
        yield path.removesuffix("."), value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _tensors(inner, f"{path}{key}.")
