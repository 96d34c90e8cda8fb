"""Images per second from JPEG bytes to embeddings: our path, and open_clip used directly."""

import argparse
import io
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import open_clip
import torch
from measure import publish
from PIL import Image
from torch import Tensor

from lightning_clip.config.run import TrainerConfig
from lightning_clip.data.decoding import decode
from lightning_clip.embedding import hardware
from lightning_clip.models.clip import ClipEncoder

CASES = [("ViT-B-32", 16, None), ("RN50", 16, None), ("ViT-L-14", 4, None)]
CASES += [("ViT-B-32", 16, (4000, 3000))]  # type: ignore[list-item]
DEVICE = hardware.device_type(TrainerConfig())
IS_BF16 = hardware.precision(TrainerConfig()) == "bf16-true"

Encode = Callable[[list[bytes]], Tensor]


def enlarged(path: Path, size: tuple[int, int]) -> bytes:
    """With grain, as a camera's JPEG has: a smooth one would be unfairly quick to decode."""
    grain = Image.effect_noise(size, 60).convert("RGB")
    photo = Image.blend(Image.open(path).convert("RGB").resize(size), grain, 0.06)
    photo.save(file := io.BytesIO(), "JPEG", quality=92)
    return file.getvalue()


def our_path(name: str, threads: ThreadPoolExecutor) -> Encode:
    encoder = ClipEncoder.from_pretrained(name)
    encoder.to(DEVICE, torch.bfloat16 if IS_BF16 else torch.float32)

    def encode(files: list[bytes]) -> Tensor:
        pixels = threads.map(lambda f: decode(f, encoder.preprocess), files)
        return encoder(torch.stack(list(pixels)).to(DEVICE)).cpu()

    return encode


def stock_path(name: str, threads: ThreadPoolExecutor) -> Encode:
    model, _, transform = open_clip.create_model_and_transforms(f"{name}-quickgelu", "openai")
    model.eval().to(DEVICE)

    def encode(files: list[bytes]) -> Tensor:
        pixels = threads.map(lambda file: transform(Image.open(io.BytesIO(file))), files)
        with torch.autocast(DEVICE, torch.bfloat16, IS_BF16):
            return model.encode_image(torch.stack(list(pixels)).to(DEVICE), True).float().cpu()

    return encode


def seconds(encode: Encode, files: list[bytes]) -> float:
    start = time.perf_counter()
    encode(files)
    return time.perf_counter() - start


@torch.no_grad()
def compare(name: str, files: list[bytes]) -> dict[str, object]:
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        paths = our_path(name, threads), stock_path(name, threads)
        cosine = torch.cosine_similarity(*(encode(files) for encode in paths)).min()
        assert cosine > 0.99, cosine
        rounds = [[seconds(encode, files) for encode in paths] for _ in range(3)]
    fast, stock = map(min, zip(*rounds, strict=True))
    return {
        "lightning_clip": f"{len(files) / fast:.2f}",
        "open_clip": f"{len(files) / stock:.2f}",
        "ratio": f"{stock / fast:.2f}x",
        "lowest cosine": f"{cosine:.5f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="a folder with JPEG files, at any depth")
    paths = sorted(parser.parse_args().root.rglob("*.jpg"))
    rows = []
    for name, batch, size in CASES:
        chosen = paths[:: len(paths) // batch][:batch]
        files = [enlarged(path, size) if size else path.read_bytes() for path in chosen]
        case = {"model": name, "images": "12 megapixels" if size else "as given", "batch": batch}
        rows.append(case | compare(name, files))
    publish("encoders", "Images per second, decoding included. Interleaved, best of 3.", rows)


if __name__ == "__main__":
    main()
