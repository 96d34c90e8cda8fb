import gc
import io
import random
import re
import struct
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from weakref import ref
from wsgiref.simple_server import make_server

import numpy as np
import open_clip
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from PIL import Image, ImageSequence

import lightning_clip
from lightning_clip import Predictor, UserError
from lightning_clip.serving.inputs import pixels_of

RGBA = np.random.default_rng(0).integers(0, 256, (20, 30, 4), dtype=np.uint8)
RGB, GREY = RGBA[..., :3], RGBA[..., 0]


@pytest.fixture
def load(pets, tiny_clip, monkeypatch):
    """A predictor from the folder that a fit on the pets' embeddings was saved to."""
    monkeypatch.syspath_prepend(Path(__file__).parent)  # for the plug-ins
    monkeypatch.setattr("lightning_clip.serving.predictor.own_cores", lambda: 2)
    options = {"model": {"name": tiny_clip}, "trainer": {"precision": "32-true"}}
    keys, embeddings = lightning_clip.embed("pets", **options)
    rows = pets.set_index("file").loc[keys]

    def load(method="balanced", **options):
        given = (embeddings, rows.label, rows.attribute)
        lightning_clip.fit(method, *given, config="pets.yaml").save(method)
        return Predictor.load(method, **options)

    return load


@pytest.fixture
def files(pets):
    return [f"pets/{name}" for name in pets.file]


def saved(pixels, kind="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def loaded(data):
    (image := opened(data)).load()
    return image


def seen(image):
    return pixels_of(0, image, np.asarray)


def deep_png(levels):
    """uint16 [H, W, C], which Pillow cannot write in colour."""

    def chunk(kind, data):
        return struct.pack(f">I4s{len(data)}sI", len(data), kind, data, zlib.crc32(kind + data))

    height, width, channels = levels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("method", ["zero_shot", "balanced", "dat", "plug_ins.Mlp"])
def test_it_gives_what_classify_gives(load, method):
    predictor = load(method)
    expected = lightning_clip.classify(method, "pets")
    found = predictor("pets/" + expected.pop("key"))
    assert_frame_equal(found, expected, rtol=1e-3, atol=1e-5)
    assert predictor([]).columns.tolist() == expected.columns.tolist()
    assert predictor.classes == ["cat", "dog"]


def test_it_gives_what_open_clip_gives(load, files, tiny_clip):
    model, _, transform = open_clip.create_model_and_transforms(tiny_clip)
    prompts = open_clip.get_tokenizer(tiny_clip)(["a photo of a cat.", "a photo of a dog."])
    with torch.no_grad():
        images = model.encode_image(torch.stack([transform(Image.open(f)) for f in files]), True)
        expected = images @ model.encode_text(prompts, True).T
    assert_allclose(load("zero_shot")(files).iloc[:, 1:], expected, atol=3e-4)


def test_it_runs_in_the_precision_that_classify_would(load):
    trainer = {"precision": "bf16-true"}
    predictor = load("zero_shot", trainer=trainer)
    found = predictor("pets/test.0.png")
    expected = lightning_clip.classify("zero_shot", "pets/test.0.png", trainer=trainer)
    assert_frame_equal(found, expected.drop(columns="key"), atol=1e-6)
    assert not np.allclose(found.iloc[:, 1:], load("zero_shot")("pets/test.0.png").iloc[:, 1:])


def test_every_form_of_an_image_gives_one_answer_alone_or_among_others(load, files):
    predictor, path = load(), Path(files[0])
    data, array = path.read_bytes(), np.array(Image.open(path))

    def forms():
        raw = [data, bytearray(data), memoryview(data), io.BytesIO(data)]
        pictures = [opened(data), loaded(data), array, torch.from_numpy(array).permute(2, 0, 1)]
        return [path, str(path), *raw, *pictures]

    expected = predictor(path)
    assert [predictor(form).equals(expected) for form in forms()] == [True] * 10
    together = pd.concat([expected] * 10, ignore_index=True)
    stack = np.stack([array] * 10)
    tensors = torch.from_numpy(stack).permute(0, 3, 1, 2)
    for many in (forms(), iter(forms()), stack, tensors, np.array([str(path)] * 10)):
        assert_frame_equal(predictor(many), together, rtol=1e-3, atol=1e-5)


def test_an_iterator_may_reuse_its_image(load, files):
    predictor, frames = load(), [Image.open(file) for file in files[:4]]
    pages = opened(saved(frames[0], "TIFF", save_all=True, append_images=frames[1:]))
    assert_frame_equal(predictor(ImageSequence.Iterator(pages)), predictor(files[:4]))


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("form", [bytes, opened, loaded])
def test_exif_turns_an_image_once_and_leaves_the_callers_alone(kind, form):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = saved(np.rot90(RGB), kind, exif=exif, lossless=True)
    image = form(data)
    assert [np.array_equal(seen(image), RGB) for _ in range(2)] == [True, True]
    assert form is bytes or np.array_equal(image, opened(data))


def test_grey_and_alpha():
    alpha = RGBA[..., 3:] / 255
    for grey in (GREY, GREY[..., None], torch.tensor(GREY)[None], Image.fromarray(GREY)):
        assert np.array_equal(seen(grey), np.dstack([GREY] * 3))
    assert_allclose(seen(RGBA), RGB * alpha + 255 * (1 - alpha), atol=1)
    assert np.array_equal(seen(RGBA[..., ::3]), seen(RGBA[..., [0, 0, 0, 3]]))
    assert np.array_equal(seen(RGB[..., ::-1]), RGB[..., ::-1])  # as from OpenCV
    assert (seen(loaded(saved(Image.new("P", (4, 4)), transparency=0))) == 255).all()


@pytest.mark.parametrize("channels", [[0], [0, 3], [0, 1, 2], [0, 1, 2, 3]])
@pytest.mark.parametrize("bits", [12, 16])
def test_deep_pixels_keep_their_brightness_in_every_form(channels, bits):
    shallow = RGBA[..., channels]
    levels = np.rint(shallow / 255 * (2**bits - 1)).astype(np.uint16)
    data = deep_png(levels)
    assert_allclose(seen(data), seen(shallow), atol=16 if len(channels) % 2 == 0 else 0)
    for form in (levels, levels.astype(">u2"), opened(data)):
        assert np.array_equal(seen(form), seen(data))


def test_a_huge_image_of_the_callers_stays_open(monkeypatch):
    monkeypatch.setattr("lightning_clip.data.decoding.HUGE_PIXELS", 100)
    image = Image.fromarray(RGB)
    assert np.array_equal(seen(image), image)


def closed():
    with opened(saved(RGB)) as image:
        return image


def test_a_bad_image_is_named_by_its_position(load, files):
    predictor = load()
    bad = [
        (b"no picture", "not an image"),
        (b"", "not an image"),
        (saved(RGB)[:200], "truncated"),
        ("absent.png", "'absent.png', cannot be read: No such file"),
        ("pets", "not a file"),
        ("x" * 10**5, "too long"),
        ("a\0b", "null"),
        ("http://127.0.0.1:1/a.png?token=secret", "none is ever fetched"),
        (RGB / 255, "float64"),
        (torch.rand(3, 20, 30), "float32"),
        (RGB.astype(int), "int64"),
        (RGB.transpose(2, 0, 1), "an array as"),
        (torch.tensor(RGB), "a tensor as"),
        (RGB[:0, :0], "no pixels"),
        (closed(), "closed"),
        (None, "NoneType"),
        ([files[0]], "list"),
    ]
    for position, (image, cause) in enumerate(bad, 8):
        with pytest.raises(UserError, match=rf"position {position}\b.*{cause}") as raised:
            predictor([*files[:position], image, b"a later one", *files[:2]])
        assert re.fullmatch(r"(?!.*secret).{,320}", str(raised.value))
    with pytest.raises(UserError, match="as a list"):
        predictor(set(files))
    assert len(predictor(files)) == 48


def test_what_it_cannot_serve_is_refused_at_load(load, save_clip):
    with pytest.raises(UserError, match="true attribute"):
        load("tie")
    for options, cause in [
        ({"model": {"name": save_clip(seed=1)}}, "fitted on"),
        ({"trainer": {"devices": 2}}, "one device"),
        ({"data": {"skip_unreadable": True}}, "no use for data.skip_unreadable"),
        ({"modle": {}}, "Did you mean 'model'"),
    ]:
        with pytest.raises(UserError, match=cause):
            load("zero_shot", **options)


def test_it_writes_nothing(load, files, monkeypatch):
    load()
    Path("blocked").touch()  # no folder can be made in a file, even by root
    monkeypatch.setenv("LIGHTNING_CLIP_CACHE", "blocked/cache")

    def listing():
        return {path: path.stat().st_mtime_ns for path in Path().rglob("*")}

    before = listing()
    assert len(Predictor.load("balanced")(files)) == 48
    assert listing() == before


@contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


def test_the_callers_torch_settings_change_nothing(load, files):
    expected = load("dat")(files[:3])
    for caller in (
        partial(torch.autocast, "cpu", torch.bfloat16),
        partial(setting, torch.set_default_dtype, torch.float64, torch.float32),
        partial(setting, torch.set_default_device, "meta", None),
        partial(setting, torch.set_float32_matmul_precision, "medium", "highest"),
        torch.inference_mode,
    ):
        with caller():
            predictor = Predictor.load("dat")
            assert predictor(iter(files[:3])).equals(expected)
        assert predictor(files[:3]).equals(expected)


@pytest.mark.parametrize("method", ["dat", "plug_ins.Dice"])
def test_threads_share_one_predictor_and_its_images(load, files, method):
    images = [opened(Path(file).read_bytes()) for file in files[:4]]
    expected = [*map(load(method), files[:4])]
    predictor = Predictor.load(method)
    with (
        setting(sys.setswitchinterval, 1e-5, sys.getswitchinterval()),
        setting(torch.set_default_dtype, torch.float64, torch.float32),
        ThreadPoolExecutor(8) as threads,
    ):
        found = list(threads.map(predictor, images * 15))
        assert torch.get_default_dtype() == torch.float64
    assert all(table.equals(expected[at % 4]) for at, table in enumerate(found))


def test_a_call_does_not_rewind_the_random_numbers_of_other_threads(load, files):
    predictor, drawn = load(), []
    predictor.encoder.register_forward_hook(lambda *_: drawn.append(random.random()))
    predictor(files[0])
    assert random.random() not in drawn


def test_calls_leave_no_objects_behind(load, files):
    predictor, data = load(), Path(files[0]).read_bytes()

    def objects_after(calls):
        for _ in range(calls):
            predictor(data)
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(20)
    assert objects_after(200) - before < 100


def test_a_long_list_is_held_one_batch_at_a_time(load, draw):
    predictor, stacked, alive = load(data={"batch_size": 4}), [], []
    crop = predictor.encoder.preprocess

    def watched(image):
        stacked.append(ref(pixels := crop(image)))
        alive.append(sum(earlier() is not None for earlier in stacked))
        return pixels

    predictor.encoder.preprocess = watched
    assert len(predictor([draw(0)] * 50)) == 50
    assert max(alive) <= 8


def test_the_manuals_web_handler(load, files):
    predictor = load()
    Path("runs/pets/classifiers").mkdir(parents=True)
    Path("balanced").rename("runs/pets/classifiers/balanced")
    page = (Path(__file__).parents[2] / "docs/shipping.md").read_text("utf-8")
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        if "Predictor" in block:
            exec(block.replace("new_photos/rex.jpg", files[0]), namespace)

    def post(body):
        threading.Thread(target=server.handle_request).start()
        connection = HTTPConnection(*server.server_address, timeout=30)
        connection.request("POST", "/", body)
        with connection.getresponse() as answer:
            return answer.status, answer.read().decode()

    with make_server("127.0.0.1", 0, namespace["app"]) as server:
        for file in (files[0], files[2]):
            status, text = post(Path(file).read_bytes())
            assert status == 200
            assert_frame_equal(pd.read_json(io.StringIO(text)), predictor(file), check_dtype=False)
        assert [post(body)[0] for body in (files[0].encode(), b"")] == [400, 400]
