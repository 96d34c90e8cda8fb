"""One image through Predictor, its tower alone, and open_clip with a scikit-learn head."""

import argparse
import copy
import io
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import open_clip
import torch
from measure import publish
from PIL import Image
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression

import lightning_clip
from lightning_clip import Predictor
from lightning_clip.config.run import TrainerConfig
from lightning_clip.embedding import hardware

IMAGES = 10
CLASSES = ["landbird", "waterbird"]
TINY = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 16, "layers": 1},
    "text_cfg": {"context_length": 20, "width": 16, "heads": 2, "layers": 1},
}
OURS, TOWER = "Predictor, from a file's bytes", "its image tower alone"

Contender = tuple[Callable[[Any], Any], list[Any]]
"""A function of one image, and the images in the form that it takes."""


def fitted(root: Path, **options: Any) -> Predictor:
    """As a run saves it: with probabilities and the unfamiliar flag, in the default precision."""
    with TemporaryDirectory() as folder:
        data = {"root": str(root), "max_per_group": 200}
        lightning_clip.predict(
            "waterbirds.yaml", data=data, methods=["linear_probe"], output_dir=folder, **options
        )
        return Predictor.load(Path(folder, "classifiers/linear_probe"))


def same_head(probe: Any) -> LogisticRegression:
    """The probe's own weights, so that both sides must give the same probabilities."""
    weight = (probe.weight / probe.spread).T.double()  # [D, 2]
    bias = probe.bias - probe.centre.double() @ weight
    head = LogisticRegression()
    head.classes_ = np.array(CLASSES)
    head.coef_, head.intercept_ = weight.diff().T.numpy(force=True), bias.diff().numpy(force=True)
    return head


def contenders(predictor: Predictor, files: list[bytes]) -> dict[str, Contender]:
    encoder, device = predictor.encoder, predictor.device
    dtype = torch.bfloat16 if hardware.is_native("bf16-true", TrainerConfig()) else torch.float32
    model, _, transform = open_clip.create_model_and_transforms("ViT-B-32-quickgelu", "openai")
    towers = {torch.float32: model.visual.eval().to(device)}
    towers.setdefault(dtype, copy.deepcopy(model.visual).to(dtype))  # quicker than autocast
    head = same_head(predictor.classifier.method)

    def stock(dtype: torch.dtype, file: bytes) -> np.ndarray:
        features = towers[dtype](transform(Image.open(io.BytesIO(file)))[None].to(device, dtype))
        return head.predict_proba(torch.nn.functional.normalize(features.float()).cpu().numpy())

    ours = torch.tensor(predictor(files).filter(like="score:").to_numpy()).softmax(1).numpy()
    for kind in towers:
        theirs = np.concatenate([stock(kind, file) for file in files])
        assert (ours.argmax(1) == theirs.argmax(1)).all(), kind
        assert np.abs(ours - theirs).mean() < 0.03, kind

    pictures = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
    pixels = [transform(picture)[None].to(device, dtype) for picture in pictures]
    if predictor.precision == "int8":  # which is quickest on bytes
        own_pixels = [encoder.preprocess(picture)[None] for picture in pictures]
    else:
        own_pixels = [x.to(next(encoder.tower.parameters()).dtype) for x in pixels]
    found: dict[str, Contender] = {
        OURS: (predictor, files),
        "Predictor, from a decoded image": (predictor, pictures),
        TOWER: (lambda x: encoder.tower(x).cpu(), own_pixels),
        f"open_clip's tower alone, {_name(dtype)}": (lambda x: towers[dtype](x).cpu(), pixels),
    }
    for kind in towers:
        found[f"open_clip and scikit-learn, {_name(kind)}"] = partial(stock, kind), files
    return found


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@torch.no_grad()
def speed(
    predictor: Predictor, paths: list[Path], rounds: int, clock: Callable[[], float]
) -> list[dict[str, object]]:
    found = contenders(predictor, [path.read_bytes() for path in paths])
    times: dict[str, list[float]] = {name: [] for name in found}
    for at in [*range(len(paths))] * rounds:
        for name, (call, images) in found.items():
            call(images[at - 1])  # as in a server, the processor's caches hold its own work
            start = clock()
            call(images[at])
            times[name].append(1000 * (clock() - start))
    ms = {name: float(np.median(taken)) for name, taken in times.items()}
    return [
        {
            "one image": name,
            "ms": f"{taken:.1f}",
            "times our tower": f"{taken / ms[TOWER]:.2f}",
            "times Predictor": f"{taken / ms[OURS]:.2f}",
        }
        for name, taken in ms.items()
    ]


def resident_mb() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) / 1024


def memory(root: Path, paths: list[Path]) -> list[dict[str, object]]:
    """With a tiny random model, so that 10,000 calls take seconds."""
    with TemporaryDirectory() as folder:
        Path(folder, "open_clip_config.json").write_text(json.dumps({"model_cfg": TINY}))
        model = open_clip.create_model(f"local-dir:{folder}", pretrained_text=False)
        save_file(model.state_dict(), Path(folder, "open_clip_model.safetensors"))
        predictor = fitted(root, model={"name": f"local-dir:{folder}"}, cache_dir=folder)
    Image.open(paths[0]).resize((48, 40)).save(file := io.BytesIO(), "JPEG")
    rows: list[dict[str, object]] = []
    for call in range(1, 10_001):
        predictor(file.getvalue())
        if call in (100, 1000, 5000, 10_000):
            rows.append({"after": f"{call:,} calls", "resident MB": f"{resident_mb():.1f}"})
    predictor([file.getvalue()] * 10_000)
    return [*rows, {"after": "a list of 10,000", "resident MB": f"{resident_mb():.1f}"}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="images in the Waterbirds layout")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    parser.add_argument("--memory", action="store_true", help="measure that instead, on Linux")
    options = parser.parse_args()
    paths = sorted(options.root.rglob("*.jpg"))
    paths = paths[:: max(len(paths) // IMAGES, 1)][:IMAGES]
    if options.memory:
        publish(
            "predictor-memory", "One process that serves a tiny model.", memory(options.root, paths)
        )
        return
    clock, kind = (time.process_time, "CPU") if options.cpu_time else (time.perf_counter, "Wall")
    predictor = fitted(options.root)
    note = (
        f"{kind} time for one image with ViT-B/32 in {predictor.precision}, "
        f"on {torch.get_num_threads()} thread(s). "
        f"Interleaved image by image, the median of {options.rounds * len(paths)} calls."
    )
    publish("predictor", note, speed(predictor, paths, options.rounds, clock))


if __name__ == "__main__":
    main()
