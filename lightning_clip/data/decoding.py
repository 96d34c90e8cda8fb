"""Image files, and pictures in memory, to upright 8-bit RGB, the same way for every model."""

import io
import re
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from stat import S_ISREG
from types import ModuleType
from typing import IO, Any, Generic, TypeVar

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from lightning_clip.data.pixels import dicom
from lightning_clip.data.pixels.colours import in_srgb, profile_of
from lightning_clip.data.pixels.depth import to_8_bits
from lightning_clip.data.pixels.resizing import Crop
from lightning_clip.utils.importing import optional

# Raise DECODING_VERSION in utils/versions.py when an image would give other pixels.

FORMATS = {
    "JPEG": ".jpg .jpeg .jpe .jfif .jif .mpo",
    "PNG": ".png .apng",
    "WEBP": ".webp",
    "TIFF": ".tif .tiff",
    "BMP": ".bmp",
    "GIF": ".gif",
    "PPM": ".ppm .pgm .pbm .pnm",
    "AVIF": ".avif",
    "JPEG2000": ".jp2 .j2k .j2c .jpf .jpx",
    "DDS": ".dds",
    "DIB": ".dib",
    "ICO": ".ico",
    "PCX": ".pcx",
    "PSD": ".psd",
    "QOI": ".qoi",
    "SGI": ".sgi",
    "SUN": ".ras",
    "TGA": ".tga",  # last, since it has no signature
}
"""Pillow's formats for pictures. EPS is not among them, as reading it would run Ghostscript."""
HEIF_SUFFIXES = (".heic", ".heif", ".hif")
IMAGE_SUFFIXES = frozenset([*" ".join(FORMATS.values()).split(), *HEIF_SUFFIXES, *dicom.SUFFIXES])
HEIF_START = re.compile(rb"....ftyp(he[iv][cxms]|m[is]f1(?!.{4,32}avi[fs]))", re.DOTALL)
MAX_IMAGE_BYTES = 512 * 2**20
MAX_ASPECT_RATIO = 500  # resizing makes the short side whole before cropping, however thin it is
HUGE_PIXELS = 30_000_000  # larger images take gigabytes, so threads decode them in turn
HOW_TO_SKIP = "Replace them, or pass --data.skip_unreadable true."
OTHER_BYTE_ORDER = {
    "16B": "16L",
    "16L": "16B",
    "16N": "16B" if sys.byteorder == "little" else "16L",
}

Small = TypeVar("Small")
_one_huge_image = threading.Lock()


class UnreadableImageError(Exception):
    """Its message is the reason."""


@dataclass(frozen=True)
class AsStored(Generic[Small]):
    """Marks a `shrink` that gets the file's own numbers, whatever its colour profile says."""

    shrink: Callable[[Image.Image], Small]

    def __call__(self, image: Image.Image) -> Small:
        return self.shrink(image)


def name_unreadable(reasons: dict[str, str], limit: int = 20) -> str:
    """A sentence from each image's key and reason."""
    named = ", ".join(f"{key!r} ({reason})" for key, reason in islice(reasons.items(), limit))
    more = f" and {len(reasons) - limit:,} more" if len(reasons) > limit else ""
    return f"{len(reasons):,} of the images cannot be read: {named}{more}."


def read_file(path: Path) -> bytes:
    try:
        status = path.stat()
        if not S_ISREG(status.st_mode):
            raise UnreadableImageError("not a file")
        _check_size(status.st_size)
        return path.read_bytes()
    except OSError as error:
        raise UnreadableImageError(error.strerror) from error


def read_stream(file: IO[bytes]) -> bytes:
    """From where it stands to its end."""
    data = bytearray()
    while part := file.read(2**20):
        data += part
        _check_size(len(data))
    return bytes(data)


def _check_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise UnreadableImageError(f"over the limit of {MAX_IMAGE_BYTES >> 20} MiB")


def is_picture(file: IO[bytes]) -> bool:
    """By its content alone, which needs no optional library."""
    start = file.read(dicom.START)
    if dicom.is_dicom(start) or HEIF_START.match(start):
        return True
    with suppress(Exception):  # Pillow's readers raise many types
        return bool(Image.open(file, formats=[kind for kind in FORMATS if kind != "TGA"]))
    return False


def heif_library() -> ModuleType:
    return optional("pillow_heif", "Reading HEIC photos", "pillow-heif")


def decode(source: bytes | Image.Image, shrink: Callable[[Image.Image], Small]) -> Small:
    """What `shrink` makes of the whole picture. A huge one is freed before the next is decoded.

    `source` is a file's bytes, or a loaded image, which stays as it is.
    """
    data = None if isinstance(source, Image.Image) else source
    with as_unreadable():
        image = source if isinstance(source, Image.Image) else open_image(source)
        if not min(image.size):
            raise ValueError("it has no pixels")
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise ValueError(f"one side is over {MAX_ASPECT_RATIO} times the other")

    def shrunk() -> Small:
        with as_unreadable():
            profile = None if isinstance(shrink, AsStored) else profile_of(image)
            picture = _upright(image, data)
            if isinstance(shrink, Crop):
                picture.info["icc_profile"] = profile  # it converts the few pixels that it keeps
            else:
                picture = in_srgb(picture, profile)
        return shrink(picture)

    if image.width * image.height <= HUGE_PIXELS:
        return shrunk()
    # glibc keeps what each living thread has freed, and hands an ended thread's on to the next.
    with (
        _one_huge_image,
        closing(image) if data else nullcontext(),
        ThreadPoolExecutor(1) as thread,
    ):
        return thread.submit(shrunk).result()


def as_png(data: bytes) -> bytes:
    """A file that gives the same picture, and holds nothing else."""
    with as_unreadable():
        image = open_image(data)
        image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def from_array(pixels: np.ndarray) -> Image.Image:
    """From uint8 or uint16 [H, W, C]: grey or RGB, and then perhaps alpha."""
    if pixels.itemsize == 2:
        has_alpha = pixels.shape[2] in (2, 4)
        levels = pixels[..., :-1] if has_alpha else pixels
        if pixels.shape[2] == 2:  # as Pillow opens such a file
            levels = levels.repeat(3, 2)
        return _from_16_bits(
            levels, (pixels[..., -1:] >> 8).astype(np.uint8) if has_alpha else None
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _from_16_bits(levels: np.ndarray, alpha: np.ndarray | None) -> Image.Image:
    """`levels` [H, W, 1 or 3], and the high bytes of `alpha` [H, W, 1]."""
    pixels = to_8_bits(levels)
    if alpha is None:
        return from_array(pixels)
    if (opaque := alpha.max()) in (3, 15, 63):
        alpha = alpha * (255 // opaque)  # it has 10, 12 or 14 bits
    return from_array(np.concatenate([pixels, alpha], 2))


@contextmanager
def as_unreadable() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        raise UnreadableImageError("not an image in a known format") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types
        reason = " ".join(str(error).split())  # libheif's end in a line break
        raise UnreadableImageError(reason or type(error).__name__) from error


def open_image(data: bytes) -> ImageFile.ImageFile:
    """No pixel is decoded yet. Nothing is added to Pillow's registry, which the process shares."""
    if dicom.is_dicom(data):  # first, since it may start as a TIFF does
        file = dicom.DicomImage(io.BytesIO(data))
    elif HEIF_START.match(data):
        file = heif_library().HeifImageFile(io.BytesIO(data))
    else:
        return _with_true_layout(Image.open(io.BytesIO(data), formats=list(FORMATS)))
    if Image.MAX_IMAGE_PIXELS and file.width * file.height > 2 * Image.MAX_IMAGE_PIXELS:
        raise ValueError(f"its size exceeds the limit of {2 * Image.MAX_IMAGE_PIXELS:,} pixels")
    return file


def _with_true_layout(file: ImageFile.ImageFile) -> ImageFile.ImageFile:
    if file.mode not in ("RGB", "RGBA", "F", "I") or not file.tile:
        return file
    first: Any = file.tile[0]
    if first.codec_name == "libtiff" and _raw_mode(file) in ("F;32BF", "I;32BS", "I;16BS"):
        # libtiff has put the bytes in this machine's order, and Pillow would swap them again.
        file.tile = [first._replace(args=(first.args[0].replace("B", "N"), *first.args[1:]))]
    if first.codec_name == "ppm" and file.mode == "RGB" and first.args[-1] > 255:
        # Pillow would round it to 8 bits.
        file.tile = [first._replace(codec_name="raw", args="RGB;16B")]
    if _raw_mode(file) == "R" and np.max(file.getexif()[Tag.BitsPerSample]) == 16:
        raise ValueError("16-bit colour in separate planes")  # Pillow would give noise
    return file


def _upright(file: Image.Image, data: bytes | None) -> Image.Image:
    """Opaque, in 8-bit grey, RGB or CMYK. Without its `data`, a caller's image is not changed."""
    layout = _raw_mode(file) if data else ""
    image = ImageOps.exif_transpose(file, in_place=bool(data)) or file
    if data and file.mode in ("RGB", "RGBA") and ";16" in layout:
        high = np.asarray(image)  # [H, W, 3 or 4]
        levels = high[..., :3].astype(np.uint16) << 8 | _low_bytes(data)
        image = _from_16_bits(levels, high[..., 3:] if file.mode == "RGBA" else None)
    elif file.format == "HEIF" and file.mode == "I;16":  # its 10 or 12 bits come as the high ones
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif file.mode == "F" or file.mode.startswith("I"):
        # Pillow takes TIFF's unsigned 32 bits as signed, and heeds "white is zero" only at 8 bits.
        levels = np.asarray(image).view(np.uint32) if layout == "I;32N" else np.asarray(image)
        image = Image.fromarray(to_8_bits(levels))
        if file.format == "TIFF" and file.getexif().get(Tag.PhotometricInterpretation) == 0:
            image = ImageOps.invert(image)
    mode = image.mode if image.mode == "CMYK" else "L" if image.mode in ("L", "LA") else "RGB"
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _raw_mode(file: Any) -> str:
    """How a PNG, TIFF or PPM file lays out a pixel, such as RGB;16B."""
    layout: Any = file.tile[0].args if file.format in ("PNG", "TIFF", "PPM") else ""
    return layout if isinstance(layout, str) else layout[0]


def _low_bytes(data: bytes) -> np.ndarray:
    """Of 16-bit colour, Pillow keeps the high bytes. Told the other byte order, it keeps these."""
    file = open_image(data)
    bands, order = _raw_mode(file).split(";")
    # Grey with alpha has no other order. Read as four 8-bit bands, its second is the one.
    mode, kept = (
        ("RGBA", [1]) if bands == "LA" else (f"{bands};{OTHER_BYTE_ORDER[order]}", [0, 1, 2])
    )
    file.tile = [
        tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
        for tile in file.tile
    ]
    ImageOps.exif_transpose(file, in_place=True)
    return np.asarray(file)[..., kept]
