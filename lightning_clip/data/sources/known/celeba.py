"""CelebA (Liu et al. 2015), as its authors, torchvision, Kaggle and WILDS lay it out."""

from pathlib import Path

import pandas as pd

from lightning_clip.data.listing import Listing, paths_under
from lightning_clip.data.sources.known.base import (
    RESTORE,
    SPLIT_CODES,
    KnownDataset,
    columns_of,
    meanings_of,
    read_large,
)
from lightning_clip.utils.errors import UserError, some

URL = (
    "https://worksheets.codalab.org/rest/bundles/0xfe55077f5cd541f985ebf9ec50473293/contents/blob/"
)
IMAGE_FOLDERS = ("img_align_celeba/img_align_celeba", "Img/img_align_celeba", "img_align_celeba")


def read(marker: Path, path: Path) -> Listing:
    folder = marker.parent.parent if marker.parent.name == "Anno" else marker.parent
    text_form = {"sep": r"\s+", "skiprows": 1} if path.suffix == ".txt" else {}
    marks = read_large(path, index_col=0, **text_form)
    if len(odd := marks.index[~marks.isin([-1, 0, 1]).all(axis=1)]):
        raise UserError(f"{path}: the attributes of {some(odd)} are not all 1 or -1. {RESTORE}")
    present = (marks.reset_index(drop=True) == 1).astype("int64")
    blond, male = columns_of(present, path, "Blond_Hair", "Male")
    images = next((name for name in IMAGE_FOLDERS if (folder / name).is_dir()), IMAGE_FOLDERS[-1])
    keys = f"{images}/" + pd.Series(marks.index, dtype="str")
    digits = pd.array(["0", "1"], dtype="str")
    table = pd.DataFrame({name: digits[present[name].to_numpy()] for name in present}).assign(
        key=keys,
        label=blond,
        attribute=male,
        split=_splits(folder, marker.suffix, marks.index),
        _path=paths_under(folder, keys),
    )
    return Listing(table, path, ["not blond", "blond"], ["female", "male"])


def _splits(folder: Path, suffix: str, images: pd.Index) -> pd.Series:
    name = f"list_eval_partition{suffix}"
    path = folder / "Eval" / name if (folder / "Eval" / name).is_file() else folder / name
    form = {"sep": r"\s+"} if suffix == ".txt" else {"header": 0}
    rows = read_large(path, names=["image", "partition"], dtype="str", **form)
    rows.index += 1 if suffix == ".txt" else 2
    splits = meanings_of(rows["partition"], SPLIT_CODES, path).set_axis(rows["image"])
    if len(
        faulty := images.difference(splits.index).union(splits.index[splits.index.duplicated()])
    ):
        raise UserError(f"{path} does not give one split for {some(faulty)}. {RESTORE}")
    return splits.reindex(images).reset_index(drop=True)


CELEBA = KnownDataset(
    title="CelebA",
    layout="CelebA's list_attr_celeba.csv or .txt",
    how_to_get="Pass any of these copies, unpacked, with --data.root FOLDER: Kaggle's "
    "jessicali9530/celeba-dataset, the celeba folder that torchvision.datasets.CelebA downloads, "
    "the authors' Anno/, Eval/ and Img/ from mmlab.ie.cuhk.edu.hk/projects/CelebA.html, or WILDS' "
    "celebA_v1.0.",
    markers=("list_attr_celeba.csv", "list_attr_celeba.txt", "Anno/list_attr_celeba.txt"),
    read=read,
    columns={"label": "Blond_Hair", "attribute": "Male"},
    url=URL,
    counts={
        "train": [71629, 66874, 22880, 1387],
        "val": [8535, 8276, 2874, 182],
        "test": [9767, 7535, 2480, 180],
    },
)
