"""CPU time from a file's bytes to a batch's row, and what our resizing changes in the result."""

import argparse
import io
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import open_clip
import pillow_heif
import pydicom
import torch
from measure import publish
from PIL import Image
from sklearn.datasets import load_sample_image
from torch import Tensor
from torchvision.transforms import Compose, PILToTensor

from lightning_clip.data.decoding import AsStored, decode
from lightning_clip.data.pixels.colours import profile_for
from lightning_clip.data.pixels.resizing import Crop
from lightning_clip.models.clip import ClipEncoder

STOCK = open_clip.image_transform(224, is_train=False)
OURS = Crop(224)
EARLIER = AsStored(Compose([*STOCK.transforms[:-2], PILToTensor()]))  # as up to 0.4.0
SECONDS, ROUNDS = 0.15, 5  # of each timing
CHOICES = ["landbird", "waterbird"], ["man", "woman"], ["working solar cell", "broken solar cell"]
CHOICES += (["dog", "elephant", "giraffe", "guitar", "horse", "house", "person"],)


def photo(width: int, height: int) -> Image.Image:
    """scikit-learn's two photos side by side, and repeated, so that any size has real detail."""
    pair = np.hstack([load_sample_image(name) for name in ("china.jpg", "flower.jpg")])
    return Image.fromarray(np.tile(pair, (8, 5, 1))[:height, 390 : 390 + width])


def saved(image: Image.Image, kind: str, **options: object) -> bytes:
    file = io.BytesIO()
    if kind == "HEIF":
        pillow_heif.from_pillow(image).save(file, enc_params={"preset": "ultrafast"}, **options)
    else:
        image.save(file, kind, **options)
    return file.getvalue()


def scan(image: Image.Image, is_compressed: bool = False) -> bytes:
    """12 bits, with a window."""
    levels = np.asarray(image.convert("L"), np.uint16) * 16
    dataset = pydicom.Dataset()
    dataset.set_pixel_data(levels, "MONOCHROME1", 12)
    dataset.SOPClassUID = pydicom.uid.ComputedRadiographyImageStorage
    dataset.WindowCenter, dataset.WindowWidth = 2000, 3000
    if is_compressed:
        stream = saved(Image.fromarray(levels), "JPEG2000", no_jp2=True)
        dataset.PixelData, dataset.BitsStored = pydicom.encaps.encapsulate([stream]), 16
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEG2000Lossless
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def cases() -> Iterator[tuple[str, bytes]]:
    small, large, p3 = photo(500, 375), photo(4032, 3024), profile_for(12, 13)
    yield "JPEG, 298 x 224", saved(photo(298, 224), "JPEG", quality=75)
    for quality in (75, 95):
        yield f"JPEG, 500 x 375, quality {quality}", saved(small, "JPEG", quality=quality)
    yield "JPEG, 500 x 375, Display P3", saved(small, "JPEG", quality=75, icc_profile=p3)
    yield "JPEG, 1920 x 1080", saved(photo(1920, 1080), "JPEG", quality=85)
    yield "JPEG, 4032 x 3024", saved(large, "JPEG", quality=90)
    yield "JPEG, 4032 x 3024, Display P3", saved(large, "JPEG", quality=90, icc_profile=p3)
    yield "PNG, 500 x 375", saved(small, "PNG")
    yield "WebP, 500 x 375", saved(small, "WEBP")
    yield "HEIC, 4032 x 3024, Display P3", saved(large, "HEIF", quality=50, icc_profile=p3)
    yield "DICOM, 512 x 512", scan(photo(512, 512))
    yield "DICOM, 2500 x 3000", scan(photo(2500, 3000))
    yield "DICOM, 1024 x 1024, JPEG 2000", scan(photo(1024, 1024), is_compressed=True)


def by_codec(name: str, data: bytes) -> object:
    """The whole image, as its own library gives it."""
    if name.startswith("DICOM"):
        return pydicom.dcmread(io.BytesIO(data)).pixel_array
    if name.startswith("HEIC"):
        return pillow_heif.open_heif(data).to_pillow()
    (image := Image.open(io.BytesIO(data))).load()
    return image


def by_libraries(name: str, data: bytes) -> Tensor:
    if not name.startswith("DICOM"):
        return STOCK(by_codec(name, data))
    dataset = pydicom.dcmread(io.BytesIO(data))
    shown = pydicom.pixels.apply_voi_lut(dataset.pixel_array, dataset)
    return STOCK(Image.fromarray(~(shown * (255 / (2**dataset.BitsStored - 1))).astype(np.uint8)))


def milliseconds(work: Callable[[], object]) -> float:
    """For each image of a batch, with the stacking of its rows."""
    start, rows = time.process_time(), []
    while time.process_time() - start < SECONDS and len(rows) < 16:
        rows.append(row if isinstance(row := work(), Tensor) else None)
    if rows[0] is not None:
        torch.stack(rows)
    return 1e3 * (time.process_time() - start) / len(rows)


def speed(name: str, data: bytes) -> dict[str, object]:
    paths = [
        partial(decode, data, OURS),
        partial(by_codec, name, data),
        partial(by_libraries, name, data),
        partial(decode, data, EARLIER),
    ]
    assert (paths[0]().float() - paths[3]()).abs().mean() < (5 if "P3" in name else 1)
    ours, codec, stock, earlier = np.min([[*map(milliseconds, paths)] for _ in range(ROUNDS)], 0)
    return {
        "file": name,
        "kB": f"{len(data) / 1e3:,.0f}",
        "lightning_clip": f"{ours:.2f}",
        "its codec alone": f"{codec:.2f}",
        "codec and open_clip": f"{stock:.2f}",
        "ratio": f"{stock / ours:.1f}x",
        "ratio to 0.4.0": "" if name.startswith(("HEIC", "DICOM")) else f"{earlier / ours:.1f}x",
    }


def enlarged(data: bytes, size: tuple[int, int]) -> bytes:
    """With other photos mixed in, since an enlarged picture has no fine detail."""
    picture = Image.open(io.BytesIO(data)).convert("RGB").resize(size)
    return saved(Image.blend(picture, photo(*size), 0.1), "JPEG", quality=90)


@torch.no_grad()
def changes(folders: list[Path], count: int) -> Iterator[dict[str, object]]:
    """Each image is classified among every list of `CHOICES`, so that some decisions are close."""
    paths = [sorted(p for p in f.rglob("*") if p.suffix in (".jpg", ".png")) for f in folders]
    each = count // len(folders)
    files = [path.read_bytes() for own in paths for path in own[:: len(own) // each][:each]]
    model = open_clip.create_model("ViT-B-32-quickgelu", "openai").eval()
    prompts = [open_clip.tokenize([f"a photo of a {name}." for name in names]) for names in CHOICES]
    texts = [model.encode_text(tokens, normalize=True) for tokens in prompts]
    encoder = ClipEncoder.from_pretrained()  # in float32
    for size, step in ((None, 1), ((500, 375), 3), ((2000, 1500), 9)):
        chosen = (enlarged(data, size) if size else data for data in files[::step])
        pairs = [(decode(data, OURS), decode(data, EARLIER)) for data in chosen]
        ours, stock = map(torch.stack, zip(*pairs, strict=True))
        gaps = (ours.short() - stock).abs()
        found, wanted = (torch.cat([*map(encoder, rows.split(16))]) for rows in (ours, stock))
        cosines = (found * wanted).sum(1)
        changed = torch.cat([(found @ t.T).argmax(1) != (wanted @ t.T).argmax(1) for t in texts])
        yield {
            "images": "as JPEG of {} x {}".format(*size) if size else "as given",
            "count": len(pairs),
            "values that differ": f"{gaps.bool().float().mean():.1%}",
            "by at most": int(gaps.max()),
            "mean cosine": f"{cosines.mean():.6f}",
            "lowest cosine": f"{cosines.min():.5f}",
            "decisions changed": f"{changed.sum()} of {len(changed):,}",
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="*", help="of images: measure the changes")
    parser.add_argument("--images", type=int, default=300)
    options = parser.parse_args()
    if options.folders:
        note = "Our pixels against open_clip's, and zero-shot with ViT-B-32 in float32."
        publish("decoding-changes", note, list(changes(options.folders, options.images)))
        return
    torch.set_num_threads(1)
    note = f"CPU milliseconds from bytes to a row of 224 x 224. Interleaved, best of {ROUNDS}."
    publish("decoding", note, [speed(*case) for case in cases()])


if __name__ == "__main__":
    main()
