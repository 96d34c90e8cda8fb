"""A fitted method as JSON values and named tensors, and back."""

from typing import Any

from pydantic_core import to_jsonable_python
from torch import Tensor

from lightning_clip.config.method_settings import make_method, method_name
from lightning_clip.methods.base import Method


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
    return to_jsonable_python(description) | {"parts": parts}, tensors


def put_together(
    description: dict[str, Any], tensors: dict[str, Tensor], prefix: str = ""
) -> Method:
    method = make_method(description["name"], description["settings"])
    own = {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }
    vars(method).update(description["values"])
    vars(method).update({name: tensor for name, tensor in own.items() if "." not in name})
    for name, part in description["parts"].items():
        setattr(method, name, put_together(part, tensors, f"{prefix}{name}."))
    return method
