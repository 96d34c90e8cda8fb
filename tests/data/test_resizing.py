import io

import numpy as np
import pytest
from PIL import Image
from torchvision import transforms

from lightning_clip.data.decoding import decode
from lightning_clip.data.pixels.resizing import Crop


def photo(width, height, seed=0):
    """Smooth shapes with grain."""
    random = np.random.default_rng(seed)
    shapes = Image.fromarray(random.integers(0, 256, (9, 12, 3), np.uint8)).resize((width, height))
    grain = Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
    return Image.blend(shapes, grain, 0.1)


def jpeg(image):
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def by_torchvision(image, side, interpolation="bicubic", squashes=False):
    mode = transforms.InterpolationMode(interpolation)
    resized = transforms.Resize((side, side) if squashes else side, mode)(image)
    return transforms.PILToTensor()(transforms.CenterCrop(side)(resized))


@pytest.mark.parametrize("squashes", [False, True])
@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
def test_any_size_gives_torchvisions_pixels_up_to_rounding(interpolation, squashes):
    random = np.random.default_rng(0)
    sizes = [(1, 1), (1, 40), (33, 33), (33, 34), (36, 33), *random.integers(2, 300, (60, 2))]
    changed = []
    for seed, size in enumerate(sizes):
        image = photo(*map(int, size), seed)
        found = Crop(33, interpolation, squashes)(image)
        assert found.shape == (3, 33, 33) and found.is_contiguous()
        gap = (found.int() - by_torchvision(image, 33, interpolation, squashes)).abs()
        assert gap.max() <= 3
        changed.append(gap.bool().float().mean())
    assert np.mean(changed) < 0.06


def test_a_processor_without_avx2_gives_torchvisions_very_pixels(pillows_filter):
    assert Crop(33)(photo(91, 50)).equal(by_torchvision(photo(91, 50), 33))


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("size", [(91, 50), (33, 200), (1100, 7), (20, 51)])
def test_strips_change_no_pixel(monkeypatch, mode, size):
    whole = Crop(33)(image := photo(*size).convert(mode))
    monkeypatch.setattr("lightning_clip.data.pixels.resizing.STRIP_PIXELS", 1000)
    assert Crop(33)(image).equal(whole)


def test_an_image_in_several_blocks_of_memory():
    whole, before = Crop(33)(photo(91, 50)), Image.core.get_block_size()
    Image.core.set_block_size(4096)
    try:
        assert Crop(33)(photo(91, 50)).equal(whole)
    finally:
        Image.core.set_block_size(before)


@pytest.mark.parametrize("mode", ["L", "P", "CMYK", "1"])
def test_other_modes_are_converted_first(mode):
    image = photo(60, 40).convert(mode)
    assert Crop(32)(image).equal(Crop(32)(image.convert("RGB")))


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_a_large_jpeg_gives_one_row_as_a_file_and_as_pixels(mode):
    data = jpeg(photo(808, 536).convert(mode))
    pixels = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
    assert decode(data, Crop(32)).equal(decode(Image.fromarray(pixels), Crop(32)))
