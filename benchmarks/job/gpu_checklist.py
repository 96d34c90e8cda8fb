"""The whole job on a GPU: whether it gives the CPU's results, how fast it is, and how busy the GPU.

It draws its own images. With --rehearse the same steps run on a CPU, on few of them.
"""

import argparse
import subprocess
import sys
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import open_clip
import pandas as pd
import torch
from measure import ours, publish
from peer import PROMPTS, run_ours, run_peer, write_test_split
from PIL import Image

import lightning_clip

PHOTO = (500, 375)
METHODS = ["zero_shot", "dat", "balanced"]
ON_CPU = {"accelerator": "cpu", "precision": "32-true"}
FLOAT32_COSINE, ANY_COSINE, AGREEMENT = 0.99999, 0.98, 0.99

Row = dict[str, object]


@dataclass(frozen=True)
class Checklist:
    folder: Path
    model: dict[str, str]
    accelerator: str
    ranks: int
    peer: Path | None

    @property
    def few(self) -> Path:
        return self.folder / "few"

    def options(self, cache: str, **trainer: object) -> dict[str, Any]:
        trainer = {"accelerator": self.accelerator} | trainer
        return {"model": self.model, "cache_dir": self.folder / cache, "trainer": trainer}

    def embeddings(self) -> Iterator[Row]:
        """Each case has a cache of its own, or it would only read the CPU's results."""
        _, wanted = lightning_clip.embed(self.few, **self.options("cpu", **ON_CPU))
        cases = {
            "in float32": ({"precision": "32-true"}, FLOAT32_COSINE),
            "at the default precision": ({}, ANY_COSINE),
            f"on {self.ranks} ranks": (
                {"precision": "32-true", "devices": self.ranks},
                FLOAT32_COSINE,
            ),
        }
        for number, (case, (trainer, floor)) in enumerate(cases.items()):
            _, found = lightning_clip.embed(self.few, **self.options(f"case {number}", **trainer))
            cosine = float(torch.cosine_similarity(found.double(), wanted.double()).min())
            yield row(
                f"lowest cosine to the CPU's embeddings, {case}", f"{cosine:.6f}", cosine >= floor
            )

    def predictions(self) -> Iterator[Row]:
        """Both runs read the same embeddings, so only the methods' own arithmetic can differ."""
        runs = [
            lightning_clip.predict(
                "waterbirds.yaml",
                data={"root": str(self.few)},
                methods=METHODS,
                settings={"dat": {"n": 6, "k": 3}},
                output_dir=self.folder / f"run {number}",
                **self.options("cpu", **trainer),
            )
            for number, trainer in enumerate((ON_CPU, {"precision": "32-true"}))
        ]
        for name in METHODS:
            wanted, found = (results.run.scores[name].argmax(1) for results in runs)
            share = float((found == wanted).float().mean())
            yield row(f"`{name}` predicts as on the CPU", f"{share:.1%}", share >= AGREEMENT)

        classifier = runs[0].classifiers["balanced"]
        table = lightning_clip.classify(classifier, self.few, **self.options("cpu", **ON_CPU))
        predictor = lightning_clip.Predictor(classifier, trainer={"accelerator": self.accelerator})
        found = predictor(sorted(self.few.rglob("*.jpg")))["prediction"]
        share = float((found == table.sort_values("key")["prediction"].to_numpy()).mean())
        yield row("`Predictor` predicts as on the CPU", f"{share:.1%}", share >= AGREEMENT)

    def speed(self) -> Iterator[Row]:
        """Whole processes, with an empty cache."""
        count = write_test_split(self.folder / "many", None, self.folder / "shards")
        flags = [word for key, value in self.model.items() for word in (f"--model.{key}", value)]
        flags += ["--trainer.accelerator", self.accelerator, "--trainer.devices", 1]
        with gpu_load(self.accelerator) as load:
            cost, _ = run_ours(self.folder, PROMPTS[0], *flags)
        yield row(f"seconds for zero-shot on {count:,} images", f"{cost.seconds:.1f}")
        if busy := np.trim_zeros(load):
            yield row("GPU busy, from its first work to its last", f"{np.mean(busy):.0f}%")
        if self.peer:
            theirs, _ = run_peer(self.peer, self.folder, weights=self.model["pretrained"])
            yield row("speed-up over CLIP_benchmark", f"{theirs.seconds / cost.seconds:.2f}x")

        if self.accelerator == "cpu":  # a GPU has workers unasked
            flags += ["--data.num_workers", 2, "--data.batch_size", 4]
        files = ("--config", "waterbirds.yaml", "--data.root", "many", "--methods", "zero_shot")
        cost = ours("predict", *files, "--cache_dir", "files", *flags, folder=self.folder)
        yield row("seconds for the same as loose files, which it packs", f"{cost.seconds:.1f}")


def row(check: str, figure: str, passed: bool | None = None) -> Row:
    verdict = {None: "", True: "passed", False: "failed"}[passed]
    return {"check": check, "figure": figure, "verdict": verdict}


@contextmanager
def gpu_load(accelerator: str) -> Iterator[list[int]]:
    """Afterwards the list holds the first GPU's use in percent, ten times a second."""
    load: list[int] = []
    if accelerator == "cpu":
        yield load
        return
    card = f"--id=GPU-{torch.cuda.get_device_properties(0).uuid}"
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
    with subprocess.Popen(["nvidia-smi", card, *query], stdout=subprocess.PIPE, text=True) as smi:
        try:
            yield load
        finally:
            smi.terminate()
        load += [int(word) for word in smi.communicate()[0].split() if word.isdigit()]


def draw(folder: Path, count: int, splits: list[int]) -> None:
    """In the layout of Waterbirds. The class tints a picture red, and the attribute blue."""
    rows = np.arange(count)
    table = pd.DataFrame({"img_id": rows, "y": rows % 2, "place": rows // 2 % 2})
    table["split"] = np.take(splits, rows // 4 % len(splits))
    table["img_filename"] = [f"{row:06}.jpg" for row in rows]
    table["place_filename"] = np.take(
        ["/f/forest/broadleaf/0.jpg", "/o/ocean/0.jpg"], table["place"]
    )
    grain = Image.effect_noise(PHOTO, 60).convert("RGB")  # else a JPEG is unfairly quick to decode
    folder.mkdir()
    with ThreadPoolExecutor() as threads:
        list(threads.map(partial(_draw_one, folder, grain), table.itertuples()))
    table.to_csv(folder / "metadata.csv", index=False)


def _draw_one(folder: Path, grain: Image.Image, image: Any) -> None:
    blots = np.random.default_rng(image.img_id).integers(0, 128, (12, 16, 3))
    blots += [127 * image.y, 0, 127 * image.place]
    smooth = Image.fromarray(blots.astype(np.uint8)).resize(PHOTO)
    Image.blend(smooth, grain, 0.1).save(folder / image.img_filename, quality=90)


def model_in(folder: Path, is_random: bool) -> dict[str, str]:
    if not is_random:
        return {"name": "ViT-B-32", "pretrained": "openai"}
    torch.manual_seed(0)  # as a file, so that the peer reads the same weights
    torch.save(open_clip.create_model("ViT-B-32-quickgelu").state_dict(), folder / "random.pt")
    return {"name": "ViT-B-32", "pretrained": str(folder / "random.pt"), "trained_like": "openai"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu_checklist"), help="folder")
    parser.add_argument("--peer", type=Path, help="the clip_benchmark executable")
    parser.add_argument("--images", type=int, default=50_000, help="for the timing")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit("No CUDA GPU was found. Pass --rehearse to try the steps on the CPU.")
    options.output.mkdir(parents=True, exist_ok=True)
    weights = "random" if options.random_weights else "OpenAI's"
    note = f"ViT-B/32 with {weights} weights, on drawn JPEGs of {PHOTO[0]} x {PHOTO[1]} pixels."

    rows: list[Row] = []
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        draw(folder / "few", 72 if options.rehearse else 1200, [0, 0, 2])
        draw(folder / "many", 32 if options.rehearse else options.images, [2])
        checks = Checklist(
            folder,
            model_in(folder, options.random_weights),
            "cpu" if options.rehearse else "cuda",
            2 if options.rehearse else torch.cuda.device_count(),
            options.peer and options.peer.absolute(),
        )
        for step in (checks.embeddings, checks.predictions, checks.speed):
            try:
                rows.extend(step())
            except (Exception, SystemExit):  # the other steps may still tell something
                traceback.print_exc()
                rows.append(row(step.__name__, "stopped by an error", passed=False))
            publish("job", note, rows, options.output)
    sys.exit(any(row["verdict"] == "failed" for row in rows))


if __name__ == "__main__":
    main()
