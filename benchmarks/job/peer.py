"""Zero-shot accuracy on the same shards, as whole processes: lightning_clip and CLIP_benchmark.

CLIP_benchmark 1.6.2 needs numpy below 2.3, so it lives in an environment of its own.
"""

import argparse
import json
import shutil
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from measure import Cost, measure, ours, publish

from lightning_clip.config.load import load_config
from lightning_clip.data.load import list_dataset
from lightning_clip.data.shards.write import image_member, write_shards

PROMPTS = ("a photo of a {c}.", "This is the image of a {c}.")
EXACT, WARM = "CLIP_benchmark --no_amp", "lightning_clip, warm cache, other prompt"


def write_test_split(root: Path, images: int | None, folder: Path) -> int:
    """The test split in CLIP_benchmark's layout, with a shard for each of its workers."""
    dataset = list_dataset(load_config("waterbirds.yaml", {"data": {"root": str(root)}}))
    rows = dataset.table[dataset.table["split"] == "test"]
    rows = rows.sample(images, random_state=0) if images else rows
    samples = [
        {"__key__": str(row), "cls": str(label).encode(), **image_member(Path(path))}
        for row, label, path in rows[["label", "_path"]].itertuples()
    ]
    for shard in range(4):
        write_shards(samples[shard::4], iter([folder / f"test/{shard}.tar"]))
    (folder / "test/nshards.txt").write_text("4")
    (folder / "classnames.txt").write_text("\n".join(dataset.task.classes))
    return len(rows)


def set_prompt(folder: Path, prompt: str) -> None:
    (folder / "shards/zeroshot_classification_templates.txt").write_text(prompt)


def run_ours(folder: Path, prompt: str, *flags: object) -> tuple[Cost, float]:
    set_prompt(folder, prompt)
    cost = ours("predict", "--data.root", "shards", "--cache_dir", "cache", *flags, folder=folder)
    metrics = json.loads((folder / "runs/run/metrics.json").read_text())
    return cost, metrics["methods"]["zero_shot"]["mean"]


def run_peer(peer: Path, folder: Path, *flags: str, weights: str = "openai") -> tuple[Cost, float]:
    set_prompt(folder, PROMPTS[0])
    data = (
        "--dataset",
        "wds/birds",
        "--dataset_root",
        "shards",
        "--task",
        "zeroshot_classification",
    )
    model = ("--model", "ViT-B-32-quickgelu", "--pretrained", weights)
    cost = measure(peer, "eval", *data, *model, "--output", "peer.json", *flags, folder=folder)
    return cost, json.loads((folder / "peer.json").read_text())["metrics"]["acc1"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="images in the Waterbirds layout")
    parser.add_argument("peer", type=Path, help="the clip_benchmark executable")
    parser.add_argument("--images", type=int, help="a sample of the test split")
    parser.add_argument("--float32-only", action="store_true", help="leave out the peer's autocast")
    parser.add_argument("--rounds", type=int, default=3, help="of all but the peer's --no_amp")
    options = parser.parse_args()
    peer = options.peer.absolute()
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        count = write_test_split(options.root, options.images, folder / "shards")
        results = defaultdict(list, {EXACT: [run_peer(peer, folder, "--no_amp")]})
        for _ in range(options.rounds):
            shutil.rmtree(folder / "cache", ignore_errors=True)
            results["lightning_clip, empty cache"].append(run_ours(folder, PROMPTS[0]))
            if not options.float32_only:
                results["CLIP_benchmark, defaults"].append(run_peer(peer, folder))
            results[WARM].append(run_ours(folder, PROMPTS[1]))
    found = [accuracy for name, runs in results.items() if name != WARM for _, accuracy in runs]
    assert all(abs(one - results[EXACT][0][1]) <= 0.01 + 2 / count for one in found), results
    seconds = {name: [cost.seconds for cost, _ in runs] for name, runs in results.items()}
    peers = {name: median(taken) for name, taken in seconds.items() if name.startswith("CLIP")}
    rows: list[dict[str, object]] = [
        {"run": name, "seconds": ", ".join(f"{one:.1f}" for one in taken)}
        | {"accuracy": f"{results[name][0][1]:.1%}"}
        | {f"speed-up over {peer}": f"{t / median(taken):.2f}x" for peer, t in peers.items()}
        for name, taken in seconds.items()
    ]
    note = f"Zero-shot on {count:,} images, ViT-B/32. Runs take turns, and ratios are of medians."
    publish(f"peer-{count}", note, rows)


if __name__ == "__main__":
    main()
