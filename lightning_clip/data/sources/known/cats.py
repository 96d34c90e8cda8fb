"""ImageNet's small and big cats.

The paper scores ImageNet's train images. Here they are the test split and ImageNet's val images the
train split, so that no method can be fitted on what it is scored on.
"""

from pathlib import Path

import pandas as pd

from lightning_clip.data.listing import Listing, paths_under
from lightning_clip.data.sources.known.base import KnownDataset, columns_of
from lightning_clip.data.sources.root import contents_of
from lightning_clip.data.tables import read_table

SMALL = {
    "n02123045": "tabby",
    "n02123159": "tiger cat",
    "n02123394": "Persian cat",
    "n02123597": "Siamese cat",
    "n02124075": "Egyptian cat",
    "n02125311": "cougar",
    "n02127052": "lynx",
    "n02130308": "cheetah",
}
BIG = {
    "n02128385": "leopard",
    "n02128757": "snow leopard",
    "n02128925": "jaguar",
    "n02129165": "lion",
    "n02129604": "tiger",
}
KAGGLE_IMAGES = "ILSVRC/Data/CLS-LOC"


def read(marker: Path, _: Path) -> Listing:
    folder = marker.parent.parent
    rows = [
        (f"{part}/{wnid}/{name}", wnid, split)
        for part, split in (("train", "test"), ("val", "train"))
        for wnid in SMALL | BIG
        if (folder / part / wnid).is_dir()
        for name in contents_of(folder / part / wnid).all_images()
    ]
    if not any(split == "train" for _, _, split in rows):
        rows += _kaggle_val(folder)
    table = pd.DataFrame(rows, columns=["key", "wnid", "split"], dtype="str")
    table = table.assign(
        label=table["wnid"].isin(BIG).astype("int64"),
        subclass=table["wnid"].map(SMALL | BIG),
        _path=paths_under(folder, table["key"]),
    )
    return Listing(table, folder, ["small cat", "big cat"])


def _kaggle_val(folder: Path) -> list[tuple[str, str, str]]:
    """Kaggle's copy keeps the val images in one folder and their classes in a table."""
    path = Path(folder.as_posix().removesuffix(KAGGLE_IMAGES)) / "LOC_val_solution.csv"
    if not path.is_file():
        return []
    images, boxes = columns_of(read_table(path, "ImageId"), path, "ImageId", "PredictionString")
    pairs = zip(images, boxes.str.partition(" ")[0], strict=True)
    return [(f"val/{image}.JPEG", wnid, "train") for image, wnid in pairs if wnid in SMALL | BIG]


CATS = KnownDataset(
    title="ImageNet cats",
    layout="ImageNet's train/<wnid>/ folders, such as train/n02123045",
    how_to_get="Pass your copy of ILSVRC2012 with --data.root FOLDER.",
    markers=("train/n02123045", f"{KAGGLE_IMAGES}/train/n02123045", "val/n02123045"),
    read=read,
    is_recognised=False,  # an ImageNet folder may be meant for any other task
    counts={"test": [10400, 6500], "train": [400, 250]},
)
