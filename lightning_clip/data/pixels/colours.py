"""From the colour space that a file names to sRGB, in which the models' training images were."""

import io
import struct
from contextlib import suppress
from functools import lru_cache
from itertools import product

import numpy as np
from PIL import Image, ImageCms

ROUNDING = 2  # levels by which the many profiles of sRGB differ from each other
LEVELS = (0, 8, 24, 64, 128, 192, 255)  # at which a profile is tried

# HEIF may name its colours by the numbers of ITU-T H.273, in place of a profile.
PRIMARIES = {  # x and y of red, green and blue; white is D65
    9: (0.708, 0.292, 0.170, 0.797, 0.131, 0.046),  # BT.2020
    12: (0.680, 0.320, 0.265, 0.690, 0.150, 0.060),  # Display P3
}
SRGB_PRIMARIES = (0.640, 0.330, 0.300, 0.600, 0.150, 0.060)
PQ, HLG = 16, 18  # the curves of HDR
D65, D50 = np.array([0.95046, 1, 1.08906]), np.array([0.9642, 1, 0.8249])  # whites, as XYZ
BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
KNEE = 0.75  # of paper white. HDR's brighter parts are pressed into the rest.


def profile_of(image: Image.Image) -> bytes | None:
    """The ICC profile that an image has, or that its HEIF numbers stand for."""
    if isinstance(profile := image.info.get("icc_profile"), bytes):
        return profile
    if numbers := image.info.get("nclx_profile"):
        return profile_for(numbers["color_primaries"], numbers["transfer_characteristics"])
    return None


def is_srgb(profile: bytes | None, mode: str) -> bool:
    """Whether `in_srgb` leaves the colours of such an image as they are."""
    return not profile or _transform(profile, mode) is None


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """As RGB. A profile that is broken, or for another kind of image, is ignored, as viewers do."""
    if profile and (transform := _transform(profile, image.mode)):
        image = transform.apply(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    else:
        return image
    image.info = {}  # nothing converts it a second time
    return image


@lru_cache(32)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where it would change nothing, or is of no use. Its name is no guide to either."""
    if mode not in ("L", "RGB", "CMYK"):
        return None
    with suppress(OSError, ImageCms.PyCMSError):
        source, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(source, srgb, mode, "RGB")
        colours = bytes(np.array([*product(LEVELS, repeat=len(mode))], np.uint8))
        probe = Image.frombytes(mode, (len(LEVELS) ** len(mode), 1), colours)
        after, before = (np.asarray(i, int) for i in (transform.apply(probe), probe.convert("RGB")))
        keeps_contrast = np.ptp(after.mean(2)) > 127  # zeroed tables would make every image blank
        if keeps_contrast and np.abs(after - before).max() > ROUNDING:
            return transform
    return None


@lru_cache(32)
def profile_for(primaries: int, curve: int) -> bytes | None:
    if primaries not in PRIMARIES and curve not in (PQ, HLG):
        return None
    x, y = np.reshape(PRIMARIES.get(primaries, SRGB_PRIMARIES), (3, 2)).T
    to_xyz = np.stack([x, y, 1 - x - y])  # a column for each primary
    to_xyz *= np.linalg.solve(to_xyz, D65)
    adapted = np.linalg.solve(BRADFORD, np.diag(BRADFORD @ D50 / (BRADFORD @ D65)) @ BRADFORD)
    return matrix_profile(adapted @ to_xyz, _light(np.linspace(0, 1, 256), curve))


def _light(signal: np.ndarray, curve: int) -> np.ndarray:
    """From 0 to 1. The formulas of HDR are ITU-R BT.2100's, with paper white at 203 cd/m²."""
    if curve == PQ:
        root = signal ** (1 / 78.84375)
        nits = 1e4 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
    elif curve == HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        nits = 1e3 * np.where(signal <= 0.5, signal**2 / 3, bright) ** 1.2
    else:  # viewers show the other curves of photos as sRGB's
        return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    light = nits / 203
    return np.where(light < KNEE, light, 1 - (1 - KNEE) * np.exp((KNEE - light) / (1 - KNEE)))


def matrix_profile(to_xyz: np.ndarray, light: np.ndarray) -> bytes:
    """An ICC profile from a matrix [3, 3] under D50 and a curve [256]. Pillow makes none."""

    def xyz(colour: np.ndarray) -> bytes:
        return b"XYZ \0\0\0\0" + np.rint(colour * 2**16).astype(">i4").tobytes()

    curve = struct.pack(">4s4xI", b"curv", len(light))
    curve += np.rint(light * 65535).astype(">u2").tobytes()
    tags = {"wtpt": xyz(D50)}
    for name, primary in zip("rgb", to_xyz.T, strict=True):
        tags |= {f"{name}XYZ": xyz(primary), f"{name}TRC": curve}
    table, end = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4sII", name.encode(), end, len(content))
        end += len(content)
    layout = ">I4xB3x12s12x4s28x12s48x"  # size, version, kind and spaces, signature, white
    header = struct.pack(layout, end, 2, b"mntrRGB XYZ ", b"acsp", xyz(D50)[8:])
    return header + table + b"".join(tags.values())
