"""Where things lie in cache_dir."""

from pathlib import Path
from typing import Literal, get_args

Part = Literal[
    "embeddings",
    "texts",
    "captions",
    "copies",
    "shards",
    "indexes",
    "digests",
    "datasets",
    "remote",
]
PARTS: tuple[Part, ...] = get_args(Part)
VERSIONS: dict[Part, int] = dict.fromkeys(PARTS, 1) | {"digests": 2, "remote": 2}
"""Raise a part's version when its format changes. Runs then build it anew."""

PREFIX = "lightning_clip.v"  # tells our folders from a user's, should cache_dir hold both


def part_folder(cache_dir: Path, part: Part) -> Path:
    return cache_dir / part / f"{PREFIX}{VERSIONS[part]}"


def all_versions(cache_dir: Path, part: Part) -> list[Path]:
    found = (cache_dir / part).glob(f"{PREFIX}*/")
    return sorted(folder for folder in found if folder.name.removeprefix(PREFIX).isdigit())
