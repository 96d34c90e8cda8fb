"""The lists that name images: those left out of a run, and the copies of one picture."""

from pathlib import Path

import pandas as pd

from lightning_clip.encoded import Encoded
from lightning_clip.report.formats import save_csv


def write_lists(data: Encoded, folder: Path) -> None:
    """Each only if it has a row."""
    left_out = [(key, reason) for reason, keys in data.left_out.items() for key in keys]
    if left_out:
        save_csv(folder / "left_out.csv", pd.DataFrame(left_out, columns=["key", "reason"]))
    copies = [(number, *image) for number, images in enumerate(data.copies, 1) for image in images]
    if copies:
        save_csv(folder / "copies.csv", pd.DataFrame(copies, columns=["picture", "key", "split"]))
