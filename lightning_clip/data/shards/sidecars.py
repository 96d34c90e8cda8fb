"""The small files that `pack`, CLIP_benchmark and img2dataset write beside their shards."""

import re
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt, TypeAdapter, ValidationError

from lightning_clip.config.section import SPLITS
from lightning_clip.data.listing import Listing, distinct_names
from lightning_clip.data.locations import MAX_EXPANSIONS, SPLIT_NAMES
from lightning_clip.data.tables import read_text
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.versions import PACK_VERSION

PACK_FILE = "pack.json"
CLASS_NAMES = "classnames.txt"
TEMPLATES = "zeroshot_classification_templates.txt"
DATASET_TYPE = "dataset_type.txt"
SHARD_COUNT = "nshards.txt"
FOLDER_FILES = [PACK_FILE, CLASS_NAMES, TEMPLATES, DATASET_TYPE]
FOLDER_FILES += [f"{split}/{SHARD_COUNT}" for split in SPLITS]

Parsed = TypeVar("Parsed")


def _inside(name: str) -> str:
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise ValueError(f"{name!r} is outside the folder")
    return name


class Versioned(BaseModel):
    version: int


class Pack(Versioned):
    classes: list[str] = []
    attributes: list[str] = []
    bins: dict[str, list[float]] = {}
    columns: dict[str, str] = {}  # the column that label, attribute and split each came from
    shards: dict[Annotated[str, AfterValidator(_inside)], NonNegativeInt]


class DownloadStats(BaseModel):
    successes: NonNegativeInt


def is_split_folder(folder: Path) -> bool:
    return folder.name.lower() in SPLIT_NAMES


def top_folder(folder: Path) -> Path:
    """Where the sidecars of a folder's shards lie."""
    has_own = any((folder / name).exists() for name in FOLDER_FILES)
    return folder.parent if is_split_folder(folder) and not has_own else folder


def read_pack(folder: Path) -> Pack | None:
    path = folder / PACK_FILE
    if not path.is_file():
        return None
    if (found := _parse(path, TypeAdapter(Versioned)).version) != PACK_VERSION:
        raise UserError(
            f"{path} has version {found}, and this release reads version {PACK_VERSION}. "
            "Upgrade lightning_clip, or pack the images again."
        )
    return _parse(path, TypeAdapter(Pack))


def expected_shards(folder: Path) -> list[Path]:
    """The shards that the sidecars promise in a folder."""
    top = top_folder(folder)
    if pack := read_pack(top):
        named = [top / name for name in pack.shards]
    else:
        count: TypeAdapter[int] = TypeAdapter(Annotated[int, Field(ge=0, le=MAX_EXPANSIONS)])
        files = sorted({*top.glob(f"*/{SHARD_COUNT}"), *top.glob(SHARD_COUNT)})
        named = [file.with_name(f"{i}.tar") for file in files for i in range(_parse(file, count))]
        stats = [*folder.glob("*_stats.json"), *folder.glob("*/*_stats.json")]
        beside = [file.with_name(file.name.replace("_stats.json", ".tar")) for file in stats]
        named += sorted(shard for shard in beside if stats_name(shard.name))
    return [path for path in named if path.is_relative_to(folder)]


def stats_name(shard_name: str) -> str | None:
    """The name of the file in which img2dataset counts a shard's downloads."""
    match = re.fullmatch(r"(\d{5,})\.tar", shard_name)
    return f"{match[1]}_stats.json" if match else None


def check_counts(counts: dict[Path, int], folder: Path) -> None:
    """Compare the samples found in each shard with those that its writer recorded."""
    top = top_folder(folder)
    pack = read_pack(top)
    packed = {top / name: count for name, count in pack.shards.items()} if pack else {}
    for shard, found in counts.items():
        stats = stats_name(shard.name)
        if pack:
            record, expected = PACK_FILE, packed.get(shard, 0)
        elif stats and shard.with_name(stats).is_file():
            record = stats
            expected = _parse(shard.with_name(stats), TypeAdapter(DownloadStats)).successes
        else:
            continue
        if found != expected:
            raise UserError(
                f"{shard} holds {found:,} samples, and {record} says {expected:,}. "
                "Restore the shard, or write the shards again."
            )


def with_declared_names(listing: Listing, folder: Path) -> Listing:
    """The listing with the names and templates that lie beside its shards."""
    top = top_folder(folder)
    if pack := read_pack(top):
        return replace(listing, classes=pack.classes, attributes=pack.attributes, bins=pack.bins)
    kind = "".join(_lines(top / DATASET_TYPE)).lower()
    if kind not in ("", "classification"):
        raise UserError(
            f"{top / DATASET_TYPE} says {kind!r}, and only data with one class per image can be "
            "scored. Use classify to label its images."
        )
    classes, phrases = distinct_names(_lines(top / CLASS_NAMES))
    return replace(listing, classes=classes, phrases=phrases, class_prompts=_lines(top / TEMPLATES))


def _lines(path: Path) -> list[str]:
    lines = read_text(path).split("\n") if path.is_file() else []
    return [line.strip() for line in lines if line.strip()]


def _parse(path: Path, schema: TypeAdapter[Parsed]) -> Parsed:
    try:
        return schema.validate_json(read_text(path))
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join([*map(str, first["loc"][:1]), first["msg"]])
        raise UserError(f"{path} is damaged ({cause}). Restore it or write it again.") from error
