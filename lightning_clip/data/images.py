"""Image bytes to upright 8-bit RGB, the same way for every model."""

import io
import threading
import warnings
from contextlib import closing
from itertools import islice

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

DECODING_VERSION = 1  # part of cache keys; raise it when an image would give other pixels
IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm"}
    | {".tif", ".tiff", ".webp"}
)
FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF"]
MAX_IMAGE_BYTES = 512 * 2**20
MAX_ASPECT_RATIO = 500  # resizing makes the short side whole before cropping, however thin it is
HUGE_PIXELS = 30_000_000  # larger images take gigabytes, so threads decode them in turn
HOW_TO_SKIP = "Replace them, or pass --data.skip_unreadable true."

# Pillow refuses past 179 megapixels, which is our limit too, and warns from half of that.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
_one_huge_image = threading.Lock()


class UnreadableImageError(Exception):
    """Its message is the reason."""


def name_unreadable(reasons: dict[str, str], limit: int = 20) -> str:
    """A sentence from each image's key and reason."""
    named = ", ".join(f"{key!r} ({reason})" for key, reason in islice(reasons.items(), limit))
    more = f" and {len(reasons) - limit:,} more" if len(reasons) > limit else ""
    return f"{len(reasons):,} of the images cannot be read: {named}{more}."


def decode(data: bytes, resolution: int) -> Image.Image:
    """A large JPEG is decoded at a fraction of its size that keeps twice `resolution`."""
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise ValueError(f"one side is over {MAX_ASPECT_RATIO} times the other")
        image.draft(None, (2 * resolution, 2 * resolution))
        if image.width * image.height <= HUGE_PIXELS:
            return _upright_rgb(image)
        with _one_huge_image, closing(image):
            return _upright_rgb(image).reduce(max(min(image.size) // (4 * resolution), 1))
    except UnidentifiedImageError as error:
        raise UnreadableImageError("not an image in a known format") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types
        raise UnreadableImageError(str(error) or type(error).__name__) from error


def _upright_rgb(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F" or image.mode.startswith("I"):
        image = Image.fromarray(_to_8_bits(np.asarray(image)))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(grey: np.ndarray) -> np.ndarray:
    """Scale by the depth in use, since 12-bit scans come in 16-bit files and would look black."""
    levels = np.nan_to_num(grey.astype(np.float32), copy=False, posinf=0, neginf=0)
    levels -= min(levels.min(), 0)
    brightest = float(levels.max())
    if grey.dtype.kind == "f" and brightest <= 1:
        white = 1.0
    else:
        depths = (2**bits - 1 for bits in (8, 10, 12, 14, 16))
        white = next((depth for depth in depths if depth >= brightest), brightest)
    return np.rint(levels * (255 / white)).astype(np.uint8)
