"""What a caller hands to `Predictor`: which of it is one image, and that image's pixels."""

import threading
from collections.abc import Iterable, Mapping
from collections.abc import Set as AbstractSet
from os import PathLike, fsdecode
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
from PIL import Image
from torch import Tensor

from lightning_clip.data.batches import Preprocess
from lightning_clip.data.decoding import (
    FORMATS,
    UnreadableImageError,
    as_unreadable,
    decode,
    from_array,
    read_file,
    read_stream,
)
from lightning_clip.data.locations import is_url
from lightning_clip.utils.errors import UserError

OneImage = (
    Image.Image | np.ndarray | Tensor | bytes | bytearray | memoryview | str | PathLike | IO[bytes]
)
FORMS = "a PIL image, an array, a file's bytes or a path"
CHANNELS = (1, 2, 3, 4)  # grey or RGB, each with or without alpha

_one_reader = threading.Lock()  # threads may be given the same PIL image, and so the same file


def each_image(images: OneImage | Iterable[OneImage]) -> Iterable[Any]:
    if isinstance(images, np.ndarray | Tensor):
        holds_objects = isinstance(images, np.ndarray) and images.dtype.kind in "OU"
        is_many = images.ndim == (1 if holds_objects else 4)
        return images if is_many else [images]
    if isinstance(images, Mapping | AbstractSet | pd.DataFrame):
        raise UserError(f"The images are in a {type(images).__name__}. Pass them as a list.")
    is_one = isinstance(images, str | bytes | bytearray | memoryview) or hasattr(images, "read")
    return images if isinstance(images, Iterable) and not is_one else [images]


def pixels_of(position: int, image: object, preprocess: Preprocess) -> Tensor:
    """uint8 [3, H, W]. `position` is the image's place among those of the call."""
    try:
        with as_unreadable():
            source = _source(image)
        return decode(source, preprocess)
    except UnreadableImageError as error:
        is_path = isinstance(image, str | PathLike) and not is_url(str(image))
        name = f", {str(image)!r:.200}," if is_path else ""
        cause = str(error).rstrip(".")
        raise UserError(
            f"The image at position {position}{name} cannot be read: {cause}."
        ) from error


def _source(image: Any) -> bytes | Image.Image:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, str | PathLike):
        if is_url(path := fsdecode(image)):
            raise ValueError("it is a URL, and none is ever fetched. Pass the file's bytes")
        return read_file(Path(path).expanduser() if path.startswith("~/") else Path(path))
    if isinstance(image, Image.Image):
        with _one_reader:
            return _file_or_pixels(image)
    if isinstance(image, np.ndarray | Tensor):
        return from_array(_channels_last(image))
    if hasattr(image, "read"):
        return read_stream(image)
    raise TypeError(f"it is of type {type(image).__name__}. Pass {FORMS}")


def _file_or_pixels(image: Any) -> bytes | Image.Image:
    """One that was only opened is read from its file, since Pillow would drop bits of deep ones."""
    if getattr(image, "tile", None):
        if image.fp is None or getattr(image.fp, "closed", False):
            raise ValueError("its file was closed before it was loaded. Pass the path")
        if image.format == "EPS":
            raise ValueError("EPS would run Ghostscript. Convert it to PNG")
        if image.format in FORMATS and image.tell() == 0:
            image.fp.seek(0)
            return read_stream(image.fp)
    image.load()
    image.getexif()  # which may read from the file too
    return image


def _channels_last(image: np.ndarray | Tensor) -> np.ndarray:
    """[H, W, C]. Each library has its own layout, and a shape alone can be read in several ways."""
    is_tensor, shape = isinstance(image, Tensor), [*image.shape]
    kind = str(image.dtype.name if isinstance(image, np.ndarray) else image.dtype)
    if not kind.endswith(("uint8", "uint16")):
        raise TypeError(
            f"it holds {kind}, which does not tell what is white. Pass uint8 from 0 to 255"
        )
    if not (len(shape) == 2 or (len(shape) == 3 and shape[0 if is_tensor else 2] in CHANNELS)):
        form = "a tensor as [H, W] or [C, H, W]" if is_tensor else "an array as [H, W] or [H, W, C]"
        raise ValueError(f"its shape is {shape}. Pass {form}, and several images as a list")
    if isinstance(image, Tensor):
        image = (
            image.movedim(0, -1).numpy(force=True) if image.ndim == 3 else image.numpy(force=True)
        )
    return np.atleast_3d(image)
