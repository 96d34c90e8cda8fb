"""Images per second from JPEG bytes to embeddings: our path, open_clip's, and OpenVINO's.

OpenVINO is measured if it is installed: pip install --no-deps openvino
"""

import argparse
import io
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import open_clip
import torch
from measure import publish
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from lightning_clip.config.run import ModelConfig, TrainerConfig
from lightning_clip.data.decoding import decode
from lightning_clip.embedding import hardware
from lightning_clip.models.backbone import Backbone, load_backbone
from lightning_clip.models.clip import ClipEncoder
from lightning_clip.models.int8_products import int8_works

BATCHES = {"ViT-B-32": 32, "RN50": 16, "ViT-L-14": 4}
PHOTO = 4000, 3000  # for the first model only
DEVICE = hardware.device_type(TrainerConfig())
IS_BF16 = hardware.is_native("bf16-true", TrainerConfig())
FLOATS = "bf16-true" if IS_BF16 else "32-true"  # of the peers
THREADS = ThreadPoolExecutor(torch.get_num_threads())

Encode = Callable[[list[bytes]], Tensor]


def enlarged(path: Path) -> bytes:
    """With grain, as a camera's JPEG has: a smooth one would be unfairly quick to decode."""
    grain = Image.effect_noise(PHOTO, 60).convert("RGB")
    photo = Image.blend(Image.open(path).convert("RGB").resize(PHOTO), grain, 0.06)
    photo.save(file := io.BytesIO(), "JPEG", quality=92)
    return file.getvalue()


def decoded(encoder: ClipEncoder, files: list[bytes]) -> Tensor:
    return torch.stack(list(THREADS.map(lambda file: decode(file, encoder.preprocess), files)))


def our_path(backbone: Backbone, precision: str) -> Encode:
    encoder = ClipEncoder(backbone, int8=precision == "int8")
    encoder.to(DEVICE, torch.bfloat16 if precision == "bf16-true" else torch.float32)
    return lambda files: encoder(decoded(encoder, files).to(DEVICE)).cpu()


def stock_path(name: str) -> Encode:
    model, _, transform = open_clip.create_model_and_transforms(f"{name}-quickgelu", "openai")
    model.eval().to(DEVICE)

    def encode(files: list[bytes]) -> Tensor:
        pixels = THREADS.map(lambda file: transform(Image.open(io.BytesIO(file))), files)
        with torch.autocast(DEVICE, torch.bfloat16, IS_BF16):
            features = model.encode_image(torch.stack(list(pixels)).to(DEVICE))
        return normalize(features.float().cpu(), dim=1)

    return encode


def openvino_path(backbone: Backbone, batch: int) -> Encode:
    """open_clip's tower, compiled for one batch size, behind our decoding."""
    # Importing OpenVINO reports to Intel, unless this package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    encoder = ClipEncoder(backbone, fast_path=False)
    example = torch.zeros(batch, *encoder.preprocess(Image.new("RGB", (64, 64))).shape)
    traced = torch.jit.trace(encoder.tower, example, check_trace=False)
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if IS_BF16 else "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    model = openvino.convert_model(traced, example_input=example, input=[*example.shape])
    compiled = openvino.compile_model(model, "CPU", settings)

    def encode(files: list[bytes]) -> Tensor:
        pixels = encoder.normalise(decoded(encoder, files))
        return normalize(torch.from_numpy(compiled(pixels.numpy())[0]), dim=1)

    return encode


def seconds(clock: Callable[[], float], encode: Encode, files: list[bytes]) -> float:
    start = clock()
    encode(files)
    return clock() - start


@torch.no_grad()
def compare(name: str, paths: list[Path], clock: Callable[[], float]) -> Iterator[dict[str, Any]]:
    backbone = load_backbone(ModelConfig(name=name), None)
    has_int8 = backbone.has_int8 and DEVICE == "cpu" and int8_works()
    ours = {
        precision: our_path(backbone, precision) for precision in [FLOATS, *["int8"] * has_int8]
    }
    peers = {"open_clip": stock_path(name)}
    if DEVICE == "cpu" and find_spec("openvino"):
        peers["OpenVINO"] = openvino_path(backbone, len(paths))
    default, contenders = hardware.precision(TrainerConfig(), backbone), ours | peers

    readers = {"as given": Path.read_bytes}
    if name == next(iter(BATCHES)):
        readers["12 megapixels"] = enlarged
    for images, read in readers.items():
        files = list(map(read, paths))
        found = {who: encode(files) for who, encode in contenders.items()}
        cosines = {who: (found[who] * found["open_clip"]).sum(1).min() for who in found}
        assert min(cosines.values()) > 0.99, cosines
        rounds = [
            [*map(partial(seconds, clock, files=files), contenders.values())] for _ in range(5)
        ]
        rates = dict(zip(contenders, len(files) / torch.tensor(rounds).amin(0), strict=True))
        for precision in ours:
            row = {"model": name, "images": images, "batch": len(files)}
            row["our precision"] = precision + " (default)" * (precision == default)
            row["lightning_clip"] = f"{rates[precision]:.2f}"
            for peer in peers:
                row[peer] = f"{rates[peer]:.2f} ({rates[precision] / rates[peer]:.2f}x)"
            yield row | {"lowest cosine": f"{cosines[precision]:.5f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="a folder with JPEG files, at any depth")
    parser.add_argument("--models", nargs="+", choices=BATCHES, default=list(BATCHES))
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1"
    )
    options = parser.parse_args()
    paths, rows = sorted(options.root.rglob("*.jpg")), []
    clock = time.process_time if options.cpu_time else time.perf_counter
    for name in options.models:
        rows += compare(name, paths[:: len(paths) // BATCHES[name]][: BATCHES[name]], clock)
    note = (
        f"Images per second{' of CPU time' * options.cpu_time}, decoding included, and in brackets "
        f"how many times as fast ours is. The peers run in {FLOATS}. Interleaved, best of 5."
    )
    publish("encoders", note, rows)


if __name__ == "__main__":
    main()
