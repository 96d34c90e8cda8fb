"""The captioner beside Transformers' stock float32 `generate`, on the CPU.

    python benchmarks/blip/speed.py FOLDER_OF_JPEGS

Both sides decode greedily, to the same length. They take turns on each batch and are measured in
CPU time, so other load on the machine does not favour either.
"""

import argparse
import copy
import json
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from PIL import Image

from lightning_clip.config.run import BlipConfig
from lightning_clip.models.blip import BlipCaptioner, BlipFiles, squash

PREAMBLES = [
    "this is a picture of the bird called a",
    "this is an image of the bird called a",
    "this is an picture of the bird known as a",
    "this is an image of the bird known as a",
]
CASES = [(1, None), (4, None), (1, 224)]  # preambles, and a resolution other than the model's
DTYPES = {"32-true": torch.float32, "bf16-true": torch.bfloat16}
BATCH_SIZE = 8
WARM_UP_SIZE = 224

Contender = Callable[[list[Image.Image]], list[str]]
"""Pictures -> captions, preamble after preamble."""


class Stock:
    def __init__(self, files: BlipFiles, config: BlipConfig) -> None:
        self.model = transformers.BlipForConditionalGeneration.from_pretrained(files.folder)
        self.processor = transformers.BlipProcessor.from_pretrained(files.folder)
        self.tokens = config.max_new_tokens

    def __call__(self, preamble: str, pictures: list[Image.Image]) -> list[str]:
        inputs = self.processor(pictures, [preamble] * len(pictures), return_tensors="pt")
        output = self.model.generate(**inputs, max_new_tokens=self.tokens)
        return self.processor.batch_decode(output, skip_special_tokens=True)

    def warm_up(self) -> None:
        pixels = torch.zeros(1, 3, WARM_UP_SIZE, WARM_UP_SIZE)
        self.model.generate(pixels, interpolate_pos_encoding=True, max_new_tokens=2)


def ours(captioner: BlipCaptioner, count: int, size: int, pictures: list[Image.Image]) -> list[str]:
    variant = copy.copy(captioner)  # it shares the weights
    variant.prefixes = captioner.prefixes[:count]
    columns = variant.complete(torch.stack([squash(picture, size) for picture in pictures]))
    return [p + text for p, column in zip(PREAMBLES, columns, strict=False) for text in column]


def race(
    contenders: dict[object, Contender], pictures: list[Image.Image]
) -> tuple[dict[object, float], dict[object, list[list[str]]]]:
    """Each contender's CPU seconds per image, and its captions for each batch."""
    seconds, captions = Counter(), defaultdict(list)
    for start in range(0, len(pictures), BATCH_SIZE):
        for name in random.Random(start).sample(list(contenders), len(contenders)):
            before = time.process_time()
            captions[name].append(contenders[name](pictures[start : start + BATCH_SIZE]))
            seconds[name] += (time.process_time() - before) / len(pictures)
    return seconds, captions


@torch.inference_mode()
def measure(config: BlipConfig, pictures: list[Image.Image], dtype: torch.dtype) -> list[dict]:
    files = BlipFiles(config.model)
    stock, captioner = Stock(files, config), BlipCaptioner(files, config, PREAMBLES).to(dtype)
    stock.warm_up()
    ours(captioner, 1, WARM_UP_SIZE, pictures[:1])
    cases = [(count, size or files.resolution) for count, size in CASES]
    contenders = {preamble: partial(stock, preamble) for preamble in PREAMBLES}
    contenders |= {case: partial(ours, captioner, *case) for case in cases}
    seconds, captions = race(contenders, pictures)

    rows = []
    for case in cases:
        preambles = PREAMBLES[: case[0]]
        batches = zip(*(captions[preamble] for preamble in preambles), strict=True)
        expected = [text for batch in batches for column in batch for text in column]
        found = [text for batch in captions[case] for text in batch]
        stock_seconds = sum(seconds[preamble] for preamble in preambles)
        rows.append(
            {
                "preambles": case[0],
                "resolution": case[1],
                "stock_cpu_seconds": round(stock_seconds, 2),
                "our_cpu_seconds": round(seconds[case], 2),
                "speedup": round(stock_seconds / seconds[case], 2),
                "unchanged": sum(a == b for a, b in zip(expected, found, strict=True)),
                "captions": len(found),
            }
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=8)
    parser.add_argument("--precision", choices=DTYPES, default="32-true", help="of our side")
    parser.add_argument("--model", default=BlipConfig().model)
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    options = parser.parse_args()

    paths = sorted(options.folder.rglob("*.jpg"))
    if not 0 < options.images <= len(paths):
        parser.error(f"--images is {options.images}; {options.folder} has {len(paths)} .jpg files")
    pictures = [
        Image.open(p).convert("RGB") for p in random.Random(0).sample(paths, options.images)
    ]
    results = {
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "our_precision": options.precision,
        "images": len(pictures),
        "per_image": measure(BlipConfig(model=options.model), pictures, DTYPES[options.precision]),
    }
    text = json.dumps(results, indent=1)
    if options.output:
        options.output.write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    main()
