"""Hugging Face datasets and archives against the same images in a plain folder."""

import argparse
import io
import logging
import sys
import tarfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from measure import measure, publish
from PIL import Image

import lightning_clip
from lightning_clip.config.run import Config
from lightning_clip.data.decoding import decode
from lightning_clip.data.load import list_dataset
from lightning_clip.data.shards.index import addresses, read_image
from lightning_clip.data.shards.packing import with_addresses
from lightning_clip.utils.errors import UserError

FORMS = {
    "folder": "folder",
    "Parquet": "parquet",
    "`save_to_disk`": "arrow",
    ".zip": "images.zip",
    ".tar.gz": "images.tar.gz",
}
METHODS = ["zero_shot", "dat", "dfr", "class_weighted", "balanced"]
Files = dict[str, bytes]  # split/class/name -> the image


def write_forms(files: Files, folder: Path) -> None:
    import datasets  # here, so that its memory is not counted in `memory`

    for name, data in files.items():
        (path := folder / "folder" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    with (
        zipfile.ZipFile(
            folder / "images.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1
        ) as zipped,
        tarfile.open(folder / "images.tar.gz", "w:gz", compresslevel=1) as tar,
    ):
        for name, data in files.items():
            zipped.writestr(f"images/{name}", data)
            (header := tarfile.TarInfo(f"images/{name}")).size = len(data)
            tar.addfile(header, io.BytesIO(data))
    rows = pd.DataFrame([name.split("/") for name in files], columns=["split", "label", "name"])
    rows["image"] = [{"bytes": data, "path": Path(name).name} for name, data in files.items()]
    label = datasets.ClassLabel(names=sorted(set(rows["label"])))
    features = datasets.Features(image=datasets.Image(), label=label)
    datasets.disable_progress_bars()
    parts = datasets.DatasetDict()
    (folder / "parquet").mkdir()
    for split, part in rows.groupby("split"):
        parts[split] = datasets.Dataset.from_dict(part[[*features]].to_dict("list"), features)
        parts[split].to_parquet(folder / f"parquet/{split}-00000-of-00001.parquet")
    parts.save_to_disk(folder / "arrow")


def by_us(root: Path, cache_dir: Path) -> Iterator[bytes]:
    """All that a run does to get at the images' bytes: it lists, copies, hashes and reads them."""
    dataset = list_dataset(Config(data={"root": str(root)}, cache_dir=cache_dir))
    return map(read_image, addresses(with_addresses(dataset.table, str(root), cache_dir)))


def by_library(root: Path) -> Iterator[bytes]:
    """One plain pass with the form's own library."""
    if root.suffix == ".zip":
        with zipfile.ZipFile(root) as zipped:
            yield from map(zipped.read, zipped.infolist())
    elif root.suffix == ".gz":
        with tarfile.open(root) as tar:
            yield from (tar.extractfile(member).read() for member in tar)
    for path in root.rglob("*.*"):
        if path.suffix == ".jpg":
            yield path.read_bytes()
        elif path.suffix != ".json":
            is_arrow = path.suffix == ".arrow"
            for batch in (
                pa.ipc.open_stream(path) if is_arrow else pq.ParquetFile(path).iter_batches()
            ):
                yield from batch["image"].field("bytes").to_pylist()


def cpu_seconds(images: Iterator[bytes], start: float, decodes: bool = False) -> float:
    for data in images:
        if decodes:
            decode(data, Image.Image.load)
    return time.process_time() - start


def predictions(root: Path, output: Path) -> pd.DataFrame:
    options = {"methods": METHODS, "trainer": {"precision": "32-true"}}
    lightning_clip.predict(data={"root": root}, output_dir=output, **options)
    table = pd.read_parquet(output / "predictions.parquet")
    return table.set_index(table["key"].str.rpartition("/")[2])[METHODS].sort_index()


def damage(root: Path, cache_dir: Path) -> str:
    """What is said once the form's last file is cut in half."""
    path = root if root.is_file() else max(root.rglob("*-of-*"))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    try:
        by_us(root, cache_dir)
    except UserError as error:
        return str(error).replace(f"{root.parent}/", "")
    sys.exit(f"{path} was read though it is cut short.")


def real(root: Path, count: int, folder: Path) -> None:
    dataset = list_dataset(Config(data={"root": str(root)}))
    rows = dataset.table.sample(count, random_state=0)[["split", "label", "_path"]]
    files = {
        f"{split}/{dataset.task.classes[label]}/{Path(path).name}": Path(path).read_bytes()
        for split, label, path in rows.to_numpy()
    }
    write_forms(files, folder)
    expected, table = predictions(folder / "folder", folder / "runs/folder"), []
    decoding = cpu_seconds(iter(files.values()), time.process_time(), decodes=True)
    for name, place in FORMS.items():
        same = (predictions(folder / place, folder / "runs" / place) == expected).all(axis=1)
        times = {"the library": [], "our first run": [], "a later run": []}
        for attempt in range(3):
            times["the library"].append(
                cpu_seconds(by_library(folder / place), time.process_time())
            )
            for run in ("our first run", "a later run"):
                start = time.process_time()
                times[run].append(
                    cpu_seconds(by_us(folder / place, folder / f"{place}-{attempt}"), start)
                )
        row = {"form": name, "same predictions": f"{same.sum():,} of {len(expected):,}"}
        row |= {run: f"{1000 * min(seconds) / count:.3f}" for run, seconds in times.items()}
        said = damage(folder / place, folder / "cache") if place != "folder" else ""
        table.append(row | {"a file cut in half": said})
    kilobytes = sum(map(len, files.values())) / count / 1000
    note = (
        f"{count:,} JPEGs of {kilobytes:.0f} kB, ViT-B-32, and {', '.join(METHODS)}. Times are "
        "CPU milliseconds an image to get at its bytes, the best of three. Decoding it takes a "
        f"further {1000 * decoding / count:.2f}."
    )
    publish("forms", note, table)


def memory(sizes: list[int], folder: Path) -> None:
    random, table = np.random.default_rng(0), {name: {"form": name} for name in FORMS}
    for size in sizes:
        files = {}
        for number in range(size):
            pixels = random.integers(0, 256, (24, 24, 3), np.uint8)
            Image.fromarray(pixels).save(file := io.BytesIO(), "BMP")
            files[f"{('test', 'train')[number % 2]}/{'ab'[number % 3 % 2]}/{number}.bmp"] = (
                file.getvalue()
            )
        with TemporaryDirectory(dir=folder) as scratch:
            write_forms(files, Path(scratch))
            for name, place in FORMS.items():
                cost = measure(sys.executable, __file__, "--read", place, folder=Path(scratch))
                table[name][f"{size:,} images"] = f"{cost.peak_mb:,.0f}"
    note = (
        "Peak MB of a process that lists, copies and reads every image, from an empty cache. "
        "Its libraries, torch among them, take most of that. "
        f"The {size:,} images are {sum(map(len, files.values())) / 2**20:,.0f} MB."
    )
    publish("forms-memory", note, list(table.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, help="labelled JPEGs with a split, such as Waterbirds")
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--sizes", type=int, nargs="*", default=[20_000, 200_000])
    parser.add_argument("--read", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    logging.getLogger("lightning_clip").setLevel(logging.ERROR)
    if options.read:
        print(sum(map(len, by_us(options.read, Path("cache")))))
        return
    with TemporaryDirectory() as scratch:
        if options.root:
            real(options.root, options.images, Path(scratch))
        if options.sizes:
            memory(options.sizes, Path(scratch))


if __name__ == "__main__":
    main()
