"""A fitted method as JSON values and named tensors, and back."""

from typing import Any

import torch
from pydantic_core import to_jsonable_python
from torch import Tensor

from lightning_clip.methods.base import Method
from lightning_clip.methods.registry import make_method, method_name
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.versions import METHOD_STATE_VERSION


def take_apart(method: Method, prefix: str = "") -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The tensors of a method within the method get dotted names, such as prior.weight."""
    values, parts, tensors = {}, {}, {}
    for name, value in method.state().items():
        if isinstance(value, Tensor):
            tensors[prefix + name] = value.detach().cpu().contiguous().clone()
        elif isinstance(value, Method):
            parts[name], inner = take_apart(value, f"{prefix}{name}.")
            tensors |= inner
        else:
            values[name] = value
    description = {"name": method_name(method), "settings": method.settings(), "values": values}
    return to_jsonable_python(description) | {
        "version": METHOD_STATE_VERSION,
        "parts": parts,
    }, tensors


def put_together(
    description: dict[str, Any], tensors: dict[str, Tensor], prefix: str = ""
) -> Method:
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
    vars(method).update(description["values"])
    vars(method).update({name: tensor for name, tensor in own.items() if "." not in name})
    for name, part in description["parts"].items():
        setattr(method, name, put_together(part, tensors, f"{prefix}{name}."))
    return method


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
