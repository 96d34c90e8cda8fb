import io
import sys

import numpy as np
import pandas as pd
import pillow_heif
import pytest
from PIL import Image, ImageCms

from lightning_clip.config.run import DataConfig
from lightning_clip.data.copies import picture_names
from lightning_clip.data.decoding import AsStored, UnreadableImageError, decode
from lightning_clip.data.pixels.colours import matrix_profile
from lightning_clip.data.pixels.resizing import Crop
from lightning_clip.data.sources.unlabelled import list_unlabelled
from lightning_clip.utils.errors import UserError

SHAPES = np.random.default_rng(0).integers(40, 216, (4, 6, 3), np.uint8)
PHOTO = Image.fromarray(SHAPES).resize((96, 64))
PIXELS = np.asarray(PHOTO).astype(int)
SIGNAL = np.linspace(0, 1, 256)


def linear(signal):
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def encoded(light):
    light = light.clip(0, 1)
    return 255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


# The colorants in Apple's and Adobe's profiles, and the published matrices to linear sRGB.
P3 = matrix_profile(
    np.array([[0.5151, 0.2920, 0.1571], [0.2412, 0.6922, 0.0666], [-0.0011, 0.0419, 0.7841]]),
    linear(SIGNAL),
)
ADOBE = matrix_profile(
    np.array([[0.6097, 0.2053, 0.1492], [0.3111, 0.6257, 0.0632], [0.0195, 0.0609, 0.7446]]),
    SIGNAL**2.2,
)
FROM_P3 = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]])
FROM_ADOBE = np.array([[1.3984, -0.3984, 0], [0, 1, 0], [0, -0.0429, 1.0429]])
AS_P3 = encoded(linear(PIXELS / 255) @ FROM_P3.T)
AS_ADOBE = encoded((PIXELS / 255) ** 2.2 @ FROM_ADOBE.T)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def profile(kind, tag, content):
    """One of a single tag, with the header of an RGB profile."""
    entry = b"\0\0\0\1" + tag + (144).to_bytes(4) + len(content).to_bytes(4)
    return (144 + len(content)).to_bytes(4) + P3[4:12] + kind + P3[24:128] + entry + content


LINEAR_GREY = profile(b"mntrGRAYXYZ ", b"kTRC", b"curv" + bytes(8))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def heic(image=PHOTO, **options):
    made = image if isinstance(image, pillow_heif.HeifFile) else pillow_heif.from_pillow(image)
    made.save(file := io.BytesIO(), **{"quality": -1, "chroma": 444} | options)
    return file.getvalue()


def deep_heic(levels, **options):
    mode, size = "RGB;16" if levels.ndim == 3 else "L;16", levels.shape[1::-1]
    data = np.rint(levels * 257).astype("<u2").tobytes()
    return heic(pillow_heif.from_bytes(mode, size, data), **options)


def gap(data, wanted):
    return np.abs(decode(data, np.asarray).astype(float) - wanted).max()


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@pytest.mark.parametrize(("icc", "wanted"), [(P3, AS_P3), (ADOBE, AS_ADOBE)], ids=["p3", "adobe"])
def test_wide_colours_become_srgb(kind, mode, icc, wanted):
    assert np.abs(wanted - PIXELS).max() > 20
    assert gap(saved(PHOTO.convert(mode), kind, icc_profile=icc, lossless=True), wanted) <= 2.5


def test_a_crop_converts_once_and_by_every_route():
    data, crop = saved(PHOTO, icc_profile=P3), Crop(32)
    row, opened = decode(data, crop), Image.open(io.BytesIO(data))
    wanted = crop(Image.fromarray(np.rint(AS_P3).astype(np.uint8)))
    assert (row.float() - wanted).abs().mean() < 0.5
    assert row.equal(crop(opened)) and row.equal(decode(opened, crop))
    assert row.equal(crop(opened.convert("RGBA")))
    assert opened.info["icc_profile"] == P3 and np.array_equal(opened, PHOTO)
    assert (decode(data, lambda image: crop(image)).float() - wanted).abs().max() <= 2


@pytest.mark.parametrize(
    "icc",
    [SRGB, b"", b"junk", P3[:200], P3[:300] + bytes(len(P3) - 300), LINEAR_GREY],
    ids=["srgb", "empty", "junk", "cut", "zeroed", "for grey"],
)
def test_other_profiles_change_no_pixel(icc):
    data = saved(PHOTO, icc_profile=icc)
    assert gap(data, PIXELS) == 0
    assert decode(data, Crop(32)).equal(Crop(32)(PHOTO))


def test_a_profile_can_be_left_aside():
    assert np.array_equal(decode(saved(PHOTO, icc_profile=P3), AsStored(np.asarray)), PHOTO)


@pytest.mark.parametrize("mode", ["L", "LA"])
def test_grey_follows_its_curve(mode):
    grey = PHOTO.convert("L")
    data = saved(grey.convert(mode), icc_profile=LINEAR_GREY)
    assert gap(data, encoded(np.asarray(grey)[..., None] / 255)) <= 2
    whole = decode(data, lambda image: image)
    assert (decode(data, Crop(32)).int() - Crop(32)(whole)).abs().max() <= 2


def test_cmyk_follows_its_table():
    """In this table, no ink but black darkens the paper, and none tints it."""
    corners = bytes([255, 128, 128, 0, 128, 128]) * 8  # L, a and b; black varies fastest
    same, curve = (np.eye(3) * 2**16).astype(">i4").tobytes(), bytes(range(256))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + same + curve * 4 + corners + curve * 3
    inks = Image.frombytes("CMYK", (2, 1), bytes([255, 0, 0, 0, 0, 0, 0, 255]))
    data = saved(inks, "TIFF", icc_profile=profile(b"prtrCMYKLab ", b"A2B0", table))
    assert gap(data, [[[255], [0]]]) <= 2
    assert gap(saved(inks, "TIFF"), [[[0, 255, 255], [0, 0, 0]]]) == 0


def test_heic_is_read_without_a_change_to_pillow():
    Image.init()
    before = dict(Image.OPEN), dict(Image.EXTENSION)
    assert gap(heic(), PIXELS) <= 2
    assert before == (Image.OPEN, Image.EXTENSION)


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_heic_is_turned_upright_once(orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    sideways = Image.fromarray(np.rot90(np.asarray(PHOTO), turns))
    assert gap(heic(sideways, exif=exif.tobytes()), PIXELS) <= 2


def test_heic_of_10_bits():
    assert gap(deep_heic(PIXELS), PIXELS) <= 2
    dark = PIXELS[..., 0] // 4  # its depth is known, so it is not brightened
    assert gap(deep_heic(dark), dark[..., None]) <= 1


def test_heic_in_display_p3():
    assert gap(heic(icc_profile=P3, matrix_coefficients=0), AS_P3) <= 2.5
    assert gap(heic(color_primaries=12, matrix_coefficients=0), AS_P3) <= 2.5


@pytest.mark.parametrize(("curve", "signal"), [(16, 0.38), (18, 0.38)], ids=["PQ", "HLG"])
def test_hdr_shows_a_grey_card_as_grey(curve, signal):
    """ITU-R BT.2408 puts the card at 38% of either signal, and at 26 of 203 cd/m²."""
    card = np.full((64, 64, 3), 255 * signal)
    data = deep_heic(card, color_primaries=9, transfer_characteristics=curve)
    assert gap(data, encoded(np.array(26 / 203))) <= 2


def test_avif_is_left_to_pillow(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    data = saved(PHOTO, "AVIF", quality=100, subsampling="4:4:4")
    assert gap(data, PIXELS) <= 3 and gap(data[:8] + b"mif1" + data[12:], PIXELS) <= 3


@pytest.mark.parametrize("kept", [20, 300, -200])
def test_a_cut_heic_gives_one_line(kept):
    with pytest.raises(UnreadableImageError, match=r"\A.+\Z"):
        decode(heic()[:kept], np.asarray)


def test_a_missing_library_is_named_before_any_work(tmp_path, monkeypatch):
    (tmp_path / "IMG_1.HEIC").write_bytes(data := heic())
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UserError, match=r"'IMG_1.HEIC'.*pip install pillow-heif$"):
        list_unlabelled([str(tmp_path)], tmp_path / ".cache")
    skipping = DataConfig(skip_unreadable=True)
    assert len(list_unlabelled([str(tmp_path)], tmp_path / ".cache", skipping)) == 1
    with pytest.raises(UnreadableImageError, match="pip install pillow-heif"):
        decode(data, np.asarray)


def test_a_heic_and_its_jpeg_are_one_picture(tmp_path):
    large = Image.fromarray(np.tile(SHAPES, (3, 3, 1))).resize((480, 320))
    files = {
        "a.heic": heic(large, quality=80, icc_profile=P3, thumbnails=[160]),
        "no_suffix": saved(large, "JPEG", quality=90),
        "other.heic": heic(large.rotate(180), quality=80),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    table = pd.DataFrame({"_path": [str(tmp_path / name) for name in files]})
    first, second, third = picture_names(table, tmp_path / "cache")
    assert first == second != third != ""
