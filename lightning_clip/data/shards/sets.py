"""Finding the shards of a location, and listing their samples under keys that differ."""

import json
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from lightning_clip.console import progress
from lightning_clip.data.locations import expand, is_shard, shards_in
from lightning_clip.data.remote.urls import is_url, public
from lightning_clip.data.shards import sidecars
from lightning_clip.data.shards.addresses import ADDRESS_COLUMNS
from lightning_clip.data.shards.index import index_shard
from lightning_clip.data.tables import as_cell
from lightning_clip.errors import UserError, some


@dataclass(frozen=True)
class ShardSet:
    name: str  # the location, fit to be shown
    folder: Path
    paths: list[Path]

    def pack(self) -> sidecars.Pack | None:
        return sidecars.read_pack(sidecars.top_folder(self.folder))


@dataclass(frozen=True)
class Samples:
    table: pd.DataFrame  # key, ADDRESS_COLUMNS, and `shard`: the path of the user's own file
    fields: pd.DataFrame  # the same rows: cls, txt and each field of the JSON, as text


def find_shards(location: str, cache_dir: Path) -> ShardSet:
    """The shards of a folder, file, pattern or URL. Remote ones are copied to the cache."""
    if is_url(location):
        from lightning_clip.data.remote.mirror import Mirror  # its HTTP client is slow to import

        return ShardSet(public(location), *Mirror(location, cache_dir).shards())
    folder = Path(location)
    if folder.is_dir():
        if missing := [path for path in sidecars.expected_shards(folder) if not path.is_file()]:
            raise UserError(f"{folder} lacks the shards {some(missing)}. Copy them there.")
        return ShardSet(location, folder, shards_in(folder))
    folder, files = expand(folder)
    if not (paths := [path for path in files if is_shard(path.name)]):
        raise UserError(
            f"{location} is neither a folder nor .tar shards. "
            "Give the images' folder as data.root, and a table as data.metadata."
        )
    return ShardSet(location, folder, paths)


def read_samples(shards: ShardSet, cache_dir: Path) -> Samples:
    paths = progress("Indexing", len(shards.paths), "shard", iterable=shards.paths, delay=2)
    indexes = {path: index_shard(path, cache_dir) for path in paths}
    sidecars.check_counts({path: len(index) for path, index in indexes.items()}, shards.folder)
    filled = [index.assign(shard=path.as_posix()) for path, index in indexes.items() if len(index)]
    if not filled:
        raise UserError(f"{shards.name}: the shards hold no samples. Check the location.")
    index = pd.concat(filled, ignore_index=True)
    # Beside the JSON, which has everything, `pack` writes a cls for other programs.
    fields = _fields(index, members=() if shards.pack() else ("cls", "txt"))
    if "key" in fields:  # a packed sample's real name, which may hold dots
        index["key"] = fields["key"].where(fields["key"] != "", index["key"])
    table = index[["key", *ADDRESS_COLUMNS, "shard"]].assign(
        key=_distinct_keys(index, shards.folder)
    )
    return Samples(table, fields.drop(columns="key", errors="ignore"))


def _distinct_keys(index: pd.DataFrame, folder: Path) -> pd.Series:
    """A key that several shards use gets its shard's name in front."""
    twice = index[index.duplicated(["shard", "key"])]
    if len(twice):
        shard, key = twice.iloc[0][["shard", "key"]]
        raise UserError(f"{shard} holds the key {key!r} twice. Give each sample its own key.")
    qualified = index["shard"].str.removeprefix(f"{folder.as_posix()}/") + "/" + index["key"]
    return index["key"].mask(index["key"].duplicated(keep=False), qualified)


def _fields(index: pd.DataFrame, members: tuple[str, ...]) -> pd.DataFrame:
    columns = (index[name].tolist() for name in ("json", "shard", "key"))
    records = [_record(text, shard, key) for text, shard, key in zip(*columns, strict=True)]
    texts = {name: index[name].str.strip() for name in members}
    fields = pd.DataFrame(records, index=index.index, dtype="str").fillna("")
    return fields.assign(**{name: text for name, text in texts.items() if (text != "").any()})


def _record(text: str, shard: str, key: str) -> dict[str, str]:
    try:
        record = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise UserError(f"{shard}: the JSON of sample {key!r} is invalid ({error}).") from error
    return {k: as_cell(v) for k, v in record.items()} if isinstance(record, dict) else {}
