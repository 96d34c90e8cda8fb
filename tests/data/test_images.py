import io

import numpy as np
import pytest
from PIL import Image

from lightning_clip.data.images import UnreadableImageError, decode

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), dtype=np.uint8)
GREY = PIXELS[..., 0]


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def decoded(image, kind="PNG", **options):
    return np.asarray(decode(saved(image, kind, **options), 224)).astype(int)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "BMP"])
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


def test_a_large_jpeg_is_decoded_small_but_not_below_twice_the_resolution():
    assert decode(saved(Image.new("RGB", (4000, 3000)), "JPEG"), 224).size == (1000, 750)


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
        decode(data, 224)


@pytest.mark.parametrize(("resolution", "size"), [(1, (6, 4)), (224, (30, 20))])
def test_a_huge_image_is_shrunk_before_the_next_is_decoded(monkeypatch, resolution, size):
    monkeypatch.setattr("lightning_clip.data.images.HUGE_PIXELS", 100)
    image = decode(saved(Image.new("RGB", (30, 20), (1, 2, 3))), resolution)
    assert (image.size, image.getpixel((0, 0))) == (size, (1, 2, 3))
