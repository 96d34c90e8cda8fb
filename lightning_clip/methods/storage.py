"""A fitted method as JSON values and named tensors, and back. Nothing is pickled."""

import inspect
from dataclasses import is_dataclass
from datetime import date
from enum import Enum
from itertools import count
from pathlib import PurePath
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from pydantic_core import to_jsonable_python
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lightning_clip.methods.base import Method
from lightning_clip.methods.registry import make_method, method_name
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.versions import METHOD_STATE_VERSION

WITHOUT_OBJECTS = 2  # the version of a method that needs nothing of later ones
SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}

Description = dict[str, Any]
Tensors = dict[str, Tensor]


def take_apart(method: Method) -> tuple[Description, Tensors]:
    """Attributes that cannot be saved, such as an optimiser, are listed under `left_out`."""
    packer = _Packer()
    description = packer.method(method, "")
    return description | ({"left_out": packer.left_out} if packer.left_out else {}), packer.tensors


def put_together(description: Description, tensors: Tensors, prefix: str = "") -> Method:
    own = {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }
    version = description.get("version", 1)  # up to 0.2.0 it was not written
    if version > METHOD_STATE_VERSION:
        raise UserError(f"The classifier's method has format {version}. Upgrade lightning_clip.")
    if version == 1 and description["name"] in ("dat", "dat_star", "dat_ensemble"):
        description, own = _dat_of_version_1(description, own)
    method = make_method(description["name"], description["settings"])
    state = vars(method)
    state |= description["values"]
    state |= {name: tensor for name, tensor in own.items() if "." not in name}
    for name, part in description["parts"].items():
        state[name] = put_together(part, tensors, f"{prefix}{name}.")
    for name, packed in description.get("objects", {}).items():
        state[name] = _unpack(packed, tensors)
    return method.to(torch.device("cpu"))


def _dat_of_version_1(
    description: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The same sets, none of which borrows, and all of which are measured.

    `dat` and `dat_star` had one set per group and no picks. `sizes` counted all of a group's sets.
    """
    settings, totals = dict(description["settings"]), description["values"]["sizes"]
    sets = settings.pop("sets", 1)
    picks = tensors.get("picks", torch.arange(len(tensors["bank"])))
    owners = torch.zeros(len(tensors["bank"]), dtype=torch.int64)
    owners[picks] = torch.repeat_interleave(torch.tensor(totals))
    changes = {
        "name": description["name"].removesuffix("_ensemble"),
        "settings": settings | {"herdings": sets, "shortlist": len(totals)},
        "values": {"sizes": [total // sets for total in totals], "sets": [sets] * len(totals)},
    }
    added = {"picks": picks, "owners": owners, "centres": torch.zeros(len(totals), 0)}
    return description | changes, tensors | added


# The state of a built-in method is JSON values, tensors and other methods. A plug-in's may also
# be an "object", which is packed as [kind, content...] with its tensors set apart.


class _Unsavable(Exception):
    pass


class _Packer:
    def __init__(self) -> None:
        self.tensors: Tensors = {}
        self.left_out: list[str] = []
        self._numbers = count()  # make the names of objects' tensors unique
        self._within: list[int] = []  # the ids of what is being packed, against cycles

    def method(self, method: Method, prefix: str) -> Description:
        """The tensors of a method within the method get dotted names, such as prior.weight."""
        values, parts, others = {}, {}, {}
        for name, value in method.state().items():
            if isinstance(value, Tensor):
                self._keep(prefix + name, value)
            elif isinstance(value, Method):
                parts[name] = self.method(value, f"{prefix}{name}.")
            elif _is_json(value):
                values[name] = value
            else:
                others[name] = value
        objects = self._attributes(method, others, prefix)
        return {
            "name": method_name(method),
            "settings": to_jsonable_python(method.settings()),
            "values": values,
            "version": METHOD_STATE_VERSION if objects else WITHOUT_OBJECTS,
            "parts": parts,
        } | ({"objects": objects} if objects else {})

    def _attributes(self, owner: object, state: dict[str, Any], prefix: str) -> dict[str, Any]:
        packed = {}
        self._within.append(id(owner))
        for name, value in state.items():
            try:
                packed[name] = self._pack(value, prefix + name)
            except _Unsavable as error:
                self.left_out.append(f"{prefix}{name} ({error})")
        self._within.pop()
        return packed

    def _pack(self, value: Any, path: str) -> Any:
        if id(value) in self._within:
            raise _Unsavable("it refers to its owner")
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "UO":
            return ["python array", self._pack(value.tolist(), path), value.dtype.kind]
        if isinstance(value, np.ndarray | np.generic):
            return ["array", self._keep(self._unique(path), torch.from_numpy(np.array(value)))]
        if isinstance(value, Tensor):
            kind = "parameter" if isinstance(value, nn.Parameter) else "tensor"
            return [kind, self._keep(self._unique(path), value)]
        if isinstance(value, str | int | float | PurePath | Enum | date | None):
            return ["json", to_jsonable_python(value)]
        if isinstance(value, Method):
            prefix = f"{self._unique(path)}."
            return ["method", self.method(value, prefix), prefix]
        if isinstance(value, dict):
            items = [[self._pack(k, path), self._pack(v, f"{path}.{k}")] for k, v in value.items()]
            return ["dict", _class_path(type(value)), items]
        for kind, sequence in SEQUENCES.items():
            if isinstance(value, sequence):
                return [kind, [self._pack(item, path) for item in value]]
        if isinstance(value, torch.device):
            return ["device"]
        if name := _name_in_torch(value):
            return ["torch", name]
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):
            value = _with_plain_weights(value)
        if _is_savable_class(type(value)):
            kind = _class_path(type(value))
            return ["object", kind, self._attributes(value, _own_state(value), f"{path}.")]
        raise _Unsavable(type(value).__name__)

    def _unique(self, path: str) -> str:
        return f"{path}.{next(self._numbers)}"

    def _keep(self, name: str, tensor: Tensor) -> str:
        self.tensors[name] = tensor.detach().cpu().contiguous().clone()
        return name


def _unpack(packed: list[Any], tensors: Tensors) -> Any:
    match packed:
        case ["json", value]:
            return value
        case ["tensor", name]:
            return tensors[name]
        case ["parameter", name]:
            return nn.Parameter(tensors[name], requires_grad=False)
        case ["array", name]:
            return tensors[name].numpy()[()]  # a scalar, if it has no dimension
        case ["python array", values, kind]:
            return np.array(_unpack(values, tensors), kind)[()]
        case ["method", description, prefix]:
            return put_together(description, tensors, prefix)
        case ["device"]:
            return torch.device("cpu")
        case ["torch", name] if _name_in_torch(found := _imported(name)):
            return found
        case [kind, items] if kind in SEQUENCES:
            return SEQUENCES[kind](_unpack(item, tensors) for item in items)
        case ["dict", path, items] if issubclass(kind := _imported(path), dict):
            made = kind.__new__(kind)
            made.update({_unpack(key, tensors): _unpack(value, tensors) for key, value in items})
            return made
        case ["object", path, state] if _is_savable_class(kind := _imported(path)):
            return _rebuilt(kind, {name: _unpack(value, tensors) for name, value in state.items()})
    raise ValueError(f"it holds {packed[:2]!r:.80}, which is not a kind of thing that is saved")


def _is_json(value: Any) -> bool:
    """Whether JSON gives the value back as it is, which it does not for a tuple or a number key."""
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return value is None or type(value) in (str, int, float, bool)


def _is_savable_class(kind: type) -> bool:
    """Networks, scikit-learn's estimators, and the user's dataclasses; ours may change."""
    is_estimator = any(base.__module__ == "sklearn.base" for base in kind.__mro__)
    is_users = is_dataclass(kind) and not kind.__module__.startswith("lightning_clip.")
    return issubclass(kind, nn.Module) or is_estimator or is_users


def _own_state(value: Any) -> dict[str, Any]:
    """Of a network, only what a new `nn.Module` lacks, as torch's bookkeeping may change."""
    state = value.__getstate__() or {}
    if not isinstance(state, dict):
        raise _Unsavable(type(value).__name__)
    blank = vars(nn.Module()) if isinstance(value, nn.Module) else {}
    return {name: item for name, item in state.items() if name not in blank or item}


def _with_plain_weights(layer: Any) -> nn.Module:
    """A copy, as `weight_norm` and its kin give a layer a class that cannot be imported."""
    weights = {name: getattr(layer, name) for name in layer.parametrizations}
    children = {name: part for name, part in layer._modules.items() if name != "parametrizations"}
    state = vars(layer) | {"_modules": children, "_buffers": layer._buffers | weights}
    return _rebuilt(parametrize.type_before_parametrizations(layer), state)


def _rebuilt(kind: Any, state: dict[str, Any]) -> Any:
    """Without calling its `__init__`, whose arguments are not known."""
    made = kind.__new__(kind)
    if isinstance(made, nn.Module):
        state = vars(nn.Module()) | state
    getattr(made, "__setstate__", vars(made).update)(state)
    return made


def _name_in_torch(value: Any) -> str | None:
    """For a dtype, or an operator that a network keeps as its activation."""
    if isinstance(value, torch.dtype):
        return str(value)
    name = getattr(value, "__name__", "")
    if inspect.isroutine(value) and vars(nn.functional).get(name) is value:
        return f"torch.nn.functional.{name}"
    if inspect.isbuiltin(value) and vars(torch).get(name) is value:
        return f"torch.{name}"
    return None


def _class_path(kind: type) -> str:
    if "<locals>" in kind.__qualname__:
        raise _Unsavable(f"{kind.__name__} is defined inside a function")
    return f"{kind.__module__}:{kind.__qualname__}"


def _imported(path: str) -> Any:
    try:
        return resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise UserError(
            f"The classifier needs {path}, which cannot be imported: {error}. Check PYTHONPATH."
        ) from error
