"""An open_clip model's weights, from a file as training scripts really save it."""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import open_clip
import safetensors.torch
import torch
from open_clip.convert import convert_state_dict
from open_clip.model import (
    convert_to_custom_text_state_dict,
    resize_pos_embed,
    resize_text_pos_embed,
)
from open_clip.naflex_convert import convert_naflex_state_dict
from torch import Tensor

from lightning_clip.errors import UserError, some
from lightning_clip.models.weights import refusing

# What torch.compile, DDP, FSDP, activation checkpointing and Fabric add to the names, at any depth.
WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module|_\w+_module)\.")
# Embeddings depend on none of these, and files differ in whether they have them.
UNUSED = re.compile(r"logit_(scale|bias)|input_resolution|context_length|vocab_size|.*position_ids")
MAIN = "state_dict."  # open_clip takes the model under this key before others, such as an EMA

Weights = dict[str, Tensor]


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
