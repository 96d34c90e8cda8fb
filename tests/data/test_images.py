import io
import struct
import time
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec, module_from_spec

import numpy as np
import pytest
from PIL import Image

from lightning_clip.data.decoding import UnreadableImageError, decode

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), dtype=np.uint8)
GREY = PIXELS[..., 0]


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def decoded(image, kind="PNG", **options):
    return decode(saved(image, kind, **options), np.asarray).astype(int)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "BMP", "TGA", "JPEG2000", "QOI"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_lossless_formats_give_the_same_pixels(kind, mode):
    assert (decoded(Image.fromarray(PIXELS).convert(mode), kind, lossless=True) == PIXELS).all()


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF"])
def test_exif_orientation_is_applied_once(kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # turn clockwise to view
    sideways = Image.fromarray(np.rot90(PIXELS))
    assert (decoded(sideways, kind, exif=exif, lossless=True) == PIXELS).all()


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_deep_grey_keeps_its_brightness(kind, bits):
    deep = np.rint(GREY / 255 * (2**bits - 1)).astype(np.uint16)
    assert (decoded(Image.fromarray(deep), kind) == GREY[..., None]).all()


def test_float_grey_from_zero_to_one():
    assert (decoded(Image.fromarray(GREY.astype("f4") / 255), "TIFF") == GREY[..., None]).all()


def test_transparent_pixels_are_white():
    assert (decoded(Image.new("RGBA", (4, 4), (9, 9, 9, 0))) == 255).all()
    assert (decoded(Image.new("P", (4, 4), 0), transparency=0) == 255).all()


def test_a_large_jpeg_gives_the_pixels_that_pillow_gives():
    data = saved(Image.fromarray(PIXELS).resize((1500, 1000)), "JPEG")
    assert np.array_equal(decode(data, np.asarray), Image.open(io.BytesIO(data)))


def with_hot_pixels(levels):
    levels[0, :3] = 65535, 60000, 30000
    return levels


def padded(levels, value):
    levels[:, :20] = value
    return levels


PHOTO = np.asarray(Image.fromarray(GREY).resize((120, 80), Image.Resampling.BICUBIC)).astype("f4")
DEEP_FORMS = {
    "just over one": PHOTO / 250,
    "just under zero": PHOTO / 255 - 0.02,
    "standardised": (PHOTO - PHOTO.mean()) / PHOTO.std(),
    "minus one to one": PHOTO / 127.5 - 1,
    "percent": PHOTO / 2.55,
    "tiny": PHOTO * 1e-6,
    "just over 255": PHOTO * 1.02,
    "kelvins": PHOTO / 10 + 290,
    "no data": padded(PHOTO / 255, -3e38),
    "not a number": padded(PHOTO / 255, np.nan),
    "hot pixels": with_hot_pixels(PHOTO.astype("u2") * 16),
    "burnt-in margin": padded(PHOTO.astype("u2") * 16, 65535),
    "13 bits": PHOTO.astype("u2") * 32,
    "hounsfield": padded(PHOTO.astype("i4") * 8 - 1024, -3024),
}


@pytest.mark.parametrize("form", DEEP_FORMS)
def test_deep_grey_gives_the_picture(form):
    found = decoded(Image.fromarray(DEEP_FORMS[form]), "TIFF")[..., 0]
    assert np.abs(found - PHOTO)[:, 20:].max() <= 2


def test_flat_images_and_masks():
    assert (decoded(Image.fromarray(np.full((4, 4), 0.2, "f4")), "TIFF") == 51).all()
    assert (decoded(Image.fromarray(np.full((4, 4), np.nan, "f4")), "TIFF") == 0).all()
    assert (decoded(Image.fromarray(np.eye(4, dtype="u2")))[..., 0] == np.eye(4) * 255).all()


def deep_png(levels):
    """Pillow cannot write 16-bit colour."""
    height, width, bands = levels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    )


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
@pytest.mark.parametrize("opaque", [4095, 65535])
@pytest.mark.parametrize(("colours", "alphas"), [(3, 0), (3, 1), (1, 1)])
def test_deep_colour_gives_the_picture(bits, colours, alphas, opaque):
    levels = np.rint(PIXELS[..., :colours] / 255 * (2**bits - 1))
    data = deep_png(np.dstack([levels, np.full((*GREY.shape, alphas), opaque)]))
    assert (decode(data, np.asarray) == PIXELS[..., :colours]).all()


def test_deep_colour_in_a_ppm_file():
    data = b"P6 30 20 65535\n" + (PIXELS.astype(int) * 16).astype(">u2").tobytes()
    assert (decode(data, np.asarray) == PIXELS).all()


@pytest.mark.parametrize("kind", [">f4", ">i4", ">i2"])
def test_a_compressed_tiff_in_big_endian_order(kind):
    levels = np.dtype(kind)
    strip = zlib.compress(GREY.astype(levels).tobytes())
    # Width, height, bits, Deflate, black is zero, the strip's place and length, float or signed.
    tags = {256: 30, 257: 20, 258: 8 * levels.itemsize, 259: 8, 262: 1, 273: 8, 279: len(strip)}
    tags[339] = 3 if levels.kind == "f" else 2
    entries = b"".join(struct.pack(">HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    head = b"MM\0*" + struct.pack(">I", 8 + len(strip))
    data = head + strip + struct.pack(">H", len(tags)) + entries + bytes(4)
    assert (decode(data, np.asarray) == GREY[..., None]).all()


def test_grey_where_white_is_zero():
    negative = Image.fromarray((255 - GREY).astype("u2") * 257)
    assert (decoded(negative, "TIFF", tiffinfo={262: 0}) == GREY[..., None]).all()


def test_importing_leaves_pillows_warning_on():
    spec = find_spec("lightning_clip.data.decoding")
    with warnings.catch_warnings():
        warnings.resetwarnings()
        spec.loader.exec_module(module_from_spec(spec))
        assert not warnings.filters


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "known format"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 5 5\n", "known format"),
        (saved(Image.fromarray(PIXELS), "JPEG")[:-100], "truncated"),
        (saved(Image.new("1", (14000, 14000))), "exceeds limit"),
        (saved(Image.new("L", (60000, 2))), "500 times"),
    ],
    ids=["empty", "postscript", "cut", "huge", "thin"],
)
def test_unreadable_images_give_their_reason(data, reason):
    with pytest.raises(UnreadableImageError, match=reason):
        decode(data, np.asarray)


def test_a_huge_image_is_shrunk_before_the_next_is_decoded(monkeypatch):
    monkeypatch.setattr("lightning_clip.data.decoding.HUGE_PIXELS", 100)
    events = []

    def shrink(image):
        events.append(image.size)
        time.sleep(0.02)
        events.append("shrunk")

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(decode, [saved(Image.fromarray(PIXELS))] * 3, [shrink] * 3))
    assert events == [(30, 20), "shrunk"] * 3
