import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from lightning_clip.data import copies as search
from lightning_clip.data.copies import picture_names


def scene(seed, size=(160, 120)):
    """Coloured shapes with a little grain."""
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(30, 220, (5, 6, 3), "u1")).resize(size, Image.BICUBIC)
    for _ in range(6):
        centre, colour = rng.integers(0, size).tolist(), tuple(rng.integers(30, 220, 3))
        ImageDraw.Draw(image).circle(centre, int(rng.integers(5, 30)), colour)
    return grainy(image.filter(ImageFilter.GaussianBlur(1)), rng)


def grainy(image, rng, light=0):
    levels = np.asarray(image) + rng.normal(0, 2, (image.height, image.width, 1)) + light
    return Image.fromarray(levels.clip(0, 255).astype("u1"))


@pytest.fixture
def sets(root, tmp_path):
    """The files of `root` that show one picture, as sorted lists of their names."""

    def sets():
        files = pd.Series(sorted(path.name for path in root.iterdir()))
        names = picture_names(pd.DataFrame({"_path": f"{root}/" + files}), tmp_path / "cache")
        return sorted(files[names != ""].groupby(names).agg(list))

    return sets


@pytest.mark.parametrize("seed", range(3))
def test_copies_are_found_in_any_format_and_size(seed, root, sets, monkeypatch):
    monkeypatch.setattr(search, "LEAF", 16)  # so that the images are halved a few times
    rng = np.random.default_rng(seed)
    for number in range(12):
        image = scene([seed, number])
        image.save(root / f"{number:02}.png")
        for copy in range(number):
            size = (
                (np.array(image.size) * rng.uniform(0.4, 2, 2)).astype(int) if copy else image.size
            )
            file = root / f"{number:02}_{copy}.{rng.choice(['jpg', 'webp', 'png'])}"
            resized = image.resize(tuple(size), rng.choice([Image.BILINEAR, Image.LANCZOS]))
            resized.save(file, quality=int(rng.integers(40, 95)))
    assert [[name[:2] for name in names] for names in sets()] == [
        [f"{number:02}"] * (number + 1) for number in range(12)
    ]


def test_a_copy_is_found_whether_it_is_turned_by_exif_or_by_its_pixels(root, sets):
    image, exif = scene(0), Image.Exif()
    exif[0x0112] = 6
    image.save(root / "tagged.jpg", exif=exif)
    image.transpose(Image.ROTATE_270).save(root / "turned.png")
    assert sets() == [["tagged.jpg", "turned.png"]]


def test_a_copy_that_was_shrunk_and_enlarged_again_is_found(root, sets):
    image = scene(0)
    for x in range(10, 160, 20):
        ImageDraw.Draw(image).line((x, 0, x + 15, 120), "black")
    image.save(root / "a.png")
    image.resize((56, 42), Image.BILINEAR).resize(image.size, Image.BILINEAR).save(root / "b.png")
    assert sets() == [["a.png", "b.png"]]


def with_spot(image):
    ImageDraw.Draw(image).circle((80, 60), 3, "black")
    return image


def in_other_colours(image):
    brightness, blue, red = image.convert("YCbCr").split()
    return Image.merge("YCbCr", (brightness, red, blue)).convert("RGB")


@pytest.mark.parametrize("change", [with_spot, in_other_colours])
def test_a_changed_picture_is_another(change, root, sets):
    scene(0).save(root / "a.jpg", quality=90)
    change(scene(0)).save(root / "b.jpg", quality=90)
    assert sets() == [["a.jpg"], ["b.jpg"]]


def test_a_blurred_copy_does_not_link_two_exposures_of_one_part(root, sets):
    rng, part = np.random.default_rng(0), Image.new("RGB", (200, 200), (150, 150, 150))
    for y in (30, 100, 170):
        ImageDraw.Draw(part).line((0, y, 200, y), (60, 60, 60), 4)
    for name, light in (("a", 0), ("b", np.linspace(-1.5, 1.5, 200)[:, None])):
        image = grainy(part, rng, light)
        image.save(root / f"{name}.png")
        image.save(root / f"{name}_poor.jpg", quality=40)
    assert not any({"a.png", "b.png"} <= set(names) for names in sets())
    assert all(len(names) > 1 for names in sets())


def test_forms_that_differ_in_one_line_are_distinct(root, sets):
    for number in range(4):
        page = Image.new("L", (600, 800), "white")
        lines = ["Invoice for goods and services"] * 9 + [f"Total: {7919 * 13**number % 10**4}"]
        ImageDraw.Draw(page).text((40, 40), "\n".join(lines), font=ImageFont.load_default(20))
        page.save(root / f"{number}.png")
    assert len(sets()) == 4


def in_the_dark(seed):
    return scene(seed).point(lambda level: level // 64)


def as_grain(seed):
    return grainy(Image.new("RGB", (64, 64), "grey"), np.random.default_rng(seed))


def in_one_colour(seed):
    return Image.new("RGB", (32, 32), (200 + seed, 0, 0))


def as_small_print(seed):
    page = Image.new("L", (600, 800), "white")
    text = f"Total {7919 * seed % 10**4}"
    ImageDraw.Draw(page).text((50, 50), text, font=ImageFont.load_default(16))
    return page


@pytest.mark.parametrize("draw", [in_the_dark, as_grain, in_one_colour, as_small_print])
def test_images_that_show_little_are_not_all_one_picture(draw, root, sets):
    for seed in range(20):
        draw(seed).save(root / f"{seed}.png")
    assert len(sets()) == 20


def test_unreadable_files_are_no_copies_of_each_other(root, sets, touch):
    touch(root, "a.jpg", "b.jpg")
    Image.new("RGB", (1002, 2)).save(root / "too thin.jpg")
    assert sets() == []


def test_a_second_run_decodes_only_what_is_new(root, sets, monkeypatch):
    scene(0).save(root / "a.png")
    scene(0).save(root / "b.jpg")
    assert sets() == [["a.png", "b.jpg"]]
    read, original = [], search.read_source
    monkeypatch.setattr(
        search, "read_source", lambda path: read.append(path.name) or original(path)
    )
    assert sets() == [["a.png", "b.jpg"]] and not read
    scene(1).save(root / "b.jpg")
    assert sets() == [["a.png"], ["b.jpg"]] and read == ["b.jpg"]


def test_copies_and_their_patients_share_a_drawn_split_and_a_unit(root, load):
    rows = []
    for number in range(30):
        scene(number).save(root / f"{number}.png")
        scene(number).resize((240, 180)).save(root / f"{number}.jpg")
        scene(100 + number).save(root / f"{number}.later.jpg")
        label = "ab"[number % 2]
        rows += [(f"{number}.png", label, "")]
        rows += [(f"{number}.{end}", label, f"p{number}") for end in ("jpg", "later.jpg")]
    pd.DataFrame(rows, columns=["file", "label", "patient"]).to_csv(root / "metadata.csv")
    table = load(root, unit="patient").table
    by_number = table.groupby(table["key"].str.partition(".")[0])
    assert (by_number[["split", "unit"]].nunique() == 1).all(axis=None)
    assert table["unit"].nunique() == 30 and table["split"].nunique() == 3
