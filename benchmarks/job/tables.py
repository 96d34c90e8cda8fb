"""What it costs to read each kind of table, and given embeddings, as the data grows.

    python benchmarks/job/tables.py

Each form is listed and checked in a process of its own. The images are empty files, since a
table's form has no bearing on how they are decoded.
"""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from lightning_clip.data.frames import load_with_frames
from lightning_clip.data.load import list_dataset

SIZES = (50_000, 200_000)
CLASSES, WIDTH = 10, 512
FORMS = {  # the options, and how the library alone reads the same files
    "class folders": ({"root": "images"}, lambda: list(Path("images").glob("*/*/*"))),
    "CSV": ({"root": "plain.csv"}, lambda: pd.read_csv("plain.csv")),
    "one-hot CSV": ({"root": "hot.csv"}, lambda: pd.read_csv("hot.csv")),
    "JSON Lines": ({"root": "t.jsonl"}, lambda: pd.read_json("t.jsonl", lines=True)),
    "Excel": ({"root": "t.xlsx"}, lambda: pd.read_excel("t.xlsx", engine="calamine")),
    "DataFrame": ({}, lambda: None),
    "CSV and embeddings": (
        {"root": "plain.csv", "embeddings": "t.npy"},
        lambda: (pd.read_csv("plain.csv"), np.load("t.npy").astype(np.float32)),
    ),
}


def write(folder: Path, size: int) -> None:
    labels = [f"kind {chr(97 + row % CLASSES)}" for row in range(size)]
    splits = ["test" if row % 7 < 2 else "train" for row in range(size)]
    files = [f"images/{s}/{y}/{n}.jpg" for n, (s, y) in enumerate(zip(splits, labels, strict=True))]
    for parent in {Path(file).parent for file in files}:
        (folder / parent).mkdir(parents=True)
    for file in files:
        (folder / file).touch()
    table = pd.DataFrame({"file": files, "label": labels, "split": splits})
    table.to_csv(folder / "plain.csv", index=False)
    pd.get_dummies(table, columns=["label"], dtype=int).to_csv(folder / "hot.csv", index=False)
    table.to_json(folder / "t.jsonl", orient="records", lines=True)
    table.to_excel(folder / "t.xlsx", index=False)
    vectors = np.random.default_rng(0).standard_normal((size, WIDTH), np.float32)
    np.save(folder / "t.npy", vectors.astype(np.float16))


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def cost(form: str, folder: Path) -> tuple[float, float, float]:
    """Our CPU seconds and added peak memory, and then the library's seconds."""
    with chdir(folder):
        data, read_alone = FORMS[form]
        options = {"data": data or {"root": pd.read_csv("plain.csv")}, "cache_dir": "cache"}
        before, start = megabytes("VmRSS"), time.process_time()
        list_dataset(load_with_frames(None, options))
        ours, peak = time.process_time() - start, megabytes("VmHWM") - before
        read_alone()
        return ours, peak, time.process_time() - start - ours


def main() -> None:
    from measure import publish  # imports torch, which the measured processes do without

    rows: list[dict[str, object]] = []
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for size in SIZES:
            with TemporaryDirectory() as scratch:
                write(Path(scratch), size)
                for form in FORMS:
                    ours, peak, alone = pool.submit(cost, form, Path(scratch)).result()
                    rows.append(
                        {"form": form, "images": f"{size:,}", "CPU s": f"{ours:.2f}"}
                        | {"library alone, s": f"{alone:.2f}", "added peak MB": f"{peak:.0f}"}
                    )
    publish("tables", "Listing and checking a dataset: `python benchmarks/job/tables.py`.", rows)


if __name__ == "__main__":
    main()
