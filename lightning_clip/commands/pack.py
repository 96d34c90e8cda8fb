"""Copy a dataset into WebDataset shards."""

from pathlib import Path

from lightning_clip.config.run import Config
from lightning_clip.data.load import load_listing
from lightning_clip.data.shards.export import export
from lightning_clip.digests import source_lock
from lightning_clip.files import check_writable


def run(config: Config, output: Path) -> None:
    check_writable(output.resolve().parent, "--output")
    with source_lock(config.data.source, config.cache_dir):
        listing = load_listing(config)
    counts = export(listing, output.resolve(), config.data)
    megabytes = sum((output / name).stat().st_size for name in counts) / 1e6
    print(
        f"Packed {sum(counts.values()):,} images into {len(counts):,} shards "
        f"({megabytes:,.1f} MB) in {output}"
    )
