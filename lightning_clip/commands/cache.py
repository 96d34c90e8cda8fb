"""Show the cache's size, or clear it."""

import shutil
from pathlib import Path

from tqdm import tqdm

from lightning_clip.config.run import Config
from lightning_clip.errors import UserError, suggest

PARTS = ("embeddings", "texts", "captions", "shards", "indexes", "digests", "datasets", "remote")
"""The folders that runs make. Nothing else in cache_dir is ours to remove."""


def run(config: Config, clear: list[str] | None) -> None:
    for part in clear or []:
        if part not in PARTS:
            raise UserError(f"The cache has no part {part!r}. {suggest(part, PARTS)}")
    if clear is not None:
        for part in clear or PARTS:
            for folder in _versions(config.cache_dir / part):
                shutil.rmtree(folder)
    sizes = {part: sum(map(_size, _versions(config.cache_dir / part))) for part in PARTS}
    print(config.cache_dir)
    for part, size in (sizes | {"total": sum(sizes.values())}).items():
        print(f"  {part:<11}{tqdm.format_sizeof(size, 'B'):>8}")


def _versions(part: Path) -> list[Path]:
    """A part keeps everything under v1, v2 and so on; a user's own `datasets` folder does not."""
    return [folder for folder in part.glob("v[0-9]") if folder.is_dir()]


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
