"""Show the cache's size, or clear it."""

import shutil
from pathlib import Path

from tqdm import tqdm

from lightning_clip.cache_layout import PARTS, all_versions
from lightning_clip.config.run import Config
from lightning_clip.errors import UserError, suggest


def run(config: Config, clear: list[str] | None) -> None:
    for part in clear or []:
        if part not in PARTS:
            raise UserError(f"The cache has no part {part!r}. {suggest(part, PARTS)}")
    sizes = {}
    for part in PARTS:
        if clear is not None and part in (clear or PARTS):
            for folder in all_versions(config.cache_dir, part):
                shutil.rmtree(folder)
        sizes[str(part)] = sum(map(_size, all_versions(config.cache_dir, part)))
    print(config.cache_dir)
    for name, size in (sizes | {"total": sum(sizes.values())}).items():
        print(f"  {name:<11}{tqdm.format_sizeof(size, 'B'):>8}")


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
