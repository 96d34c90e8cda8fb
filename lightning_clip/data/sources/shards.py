"""WebDataset shards, labelled by their samples' own fields or by a table."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_clip.config.run import DataConfig
from lightning_clip.data.archives import is_archive
from lightning_clip.data.labels import is_blank
from lightning_clip.data.listing import (
    Listing,
    file_columns,
    refuse_repeats,
    splits_or,
    unreserved,
    with_keys,
    with_roles,
)
from lightning_clip.data.locations import (
    Files,
    is_image,
    is_shard,
    is_url,
    shards_in,
    split_in_name,
)
from lightning_clip.data.shards import sidecars
from lightning_clip.data.shards.index import ADDRESS_COLUMNS, index_shard
from lightning_clip.data.shards.sidecars import Pack
from lightning_clip.data.sources.root import Root, tables_in, warn_unread
from lightning_clip.data.tables import as_cell, find_column, key_column, read_table
from lightning_clip.utils.console import log, progress
from lightning_clip.utils.errors import UserError, some


def read_named(files: Files, root: Root) -> Listing | None:
    """The shards that a file name, a pattern or a URL stands for."""
    if not (shards := shards_among(files)).paths:
        return None
    if not is_url(root.location):
        warn_unread(shards.folder, tables_in(shards.folder), [root.given_table])
    return _listing(shards, root.given_table, root)


def read_packed(root: Root) -> Listing | None:
    """What `pack` wrote. A published dataset's table is in its authors' form, and is not joined."""
    if not (root.folder / sidecars.PACK_FILE).is_file():
        return None
    shards = find_shards(root.folder)
    return _folder_listing(shards, None if root.is_published else root.given_table, root)


def read_in_folder(root: Root) -> Listing | None:
    shards, table = find_shards(root.folder), root.main_table
    is_lone = len(shards.paths) == 1 and not table
    if is_lone and is_archive(shards.paths[0], root.config.cache_dir, root.data.label_column):
        return None
    return _folder_listing(shards, table, root) if shards.paths else None


def find_shards(folder: Path) -> Files:
    if missing := [path for path in sidecars.expected_shards(folder) if not path.is_file()]:
        raise UserError(f"{folder} lacks the shards {some(missing)}. Copy them there.")
    return Files(str(folder), folder, shards_in(folder), is_chosen=False)


def shards_among(files: Files) -> Files:
    return replace(files, paths=[path for path in files.paths if is_shard(path.name)])


def _pack_of(shards: Files) -> Pack | None:
    return sidecars.read_pack(sidecars.top_folder(shards.folder))


def read_samples(shards: Files, cache_dir: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each sample's key, address and `shard` (the user's own file); then its fields, as text."""
    paths = progress("Indexing", len(shards.paths), "shard", iterable=shards.paths, delay=2)
    indexes = {path: index_shard(path, cache_dir) for path in paths}
    sidecars.check_counts({path: len(index) for path, index in indexes.items()}, shards.folder)
    filled = [index.assign(shard=path.as_posix()) for path, index in indexes.items() if len(index)]
    if not filled:
        raise UserError(f"{shards.name}: the shards hold no samples. Check the location.")
    index = pd.concat(filled, ignore_index=True)
    # Beside the JSON, which has everything, `pack` writes a cls for other programs.
    fields = _fields(index, members=() if _pack_of(shards) else ("cls", "txt"))
    if "key" in fields:  # a packed sample's real name, which may hold dots
        index["key"] = fields["key"].where(fields["key"] != "", index["key"])
    index["key"] = _distinct_keys(index, shards.folder)
    return index[["key", *ADDRESS_COLUMNS, "shard"]], fields.drop(columns="key", errors="ignore")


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


def _folder_listing(shards: Files, metadata: Path | None, root: Root) -> Listing:
    contents = root.contents
    warn_unread(root.folder, contents.tables, [metadata])
    listing = _listing(shards, metadata, root)
    loose = {"beside the shards, and not in one": contents.images + contents.unsupported}
    return replace(listing, left_out=listing.left_out | loose)


def labelled(
    samples: Listing,
    fields: pd.DataFrame,
    metadata: Path | None,
    data: DataConfig,
    choose_columns: Callable[[pd.DataFrame], DataConfig],
) -> tuple[Listing, DataConfig]:
    """Samples with their own `fields`, over which a table's hold; then the columns that were used.

    The `split` of `samples` is the one that their files' names tell.
    """
    own, source = samples.table, metadata or samples.source
    rows, unmatched = pd.Series(0, index=fields.index), list[str]()
    own_splits = splits_or(fields, own["split"])
    if metadata:
        joined, rows, unmatched = _join(own["key"], metadata, data)
        replaced = [found for name in joined if (found := find_column(fields.columns, name))]
        fields = pd.concat([fields.drop(columns=replaced), joined], axis=1)
    data = choose_columns(fields)
    table = with_roles(fields, data, source)
    splits, is_listed = splits_or(table, own_splits), rows > 0
    if (splits[is_listed] != "").any():  # images that the table leaves out are there to be scored
        splits = splits.mask((splits == "") & ~is_listed, "test")
    table = table.assign(split=splits, **own.drop(columns="split"), _row=rows)
    return Listing(table, source, left_out={"a row that matches no sample": unmatched}), data


def _listing(shards: Files, metadata: Path | None, root: Root) -> Listing:
    samples, fields = read_samples(shards, root.config.cache_dir)
    paths = samples.pop("shard")
    samples["split"] = paths.map({path: _split_of(Path(path)) for path in paths.unique()})
    choose = partial(_with_shard_columns, root.data, pack=_pack_of(shards))
    listing, data = labelled(Listing(samples, shards.name), fields, metadata, root.data, choose)
    listing = sidecars.with_declared_names(listing, shards.folder)
    if data.attribute_column != "attribute":  # the packed names are of another column
        used = [*root.data.columns.values(), *root.data.attribute_parts.values()]
        bins = {name: edges for name, edges in listing.bins.items() if name in used}
        listing = replace(listing, attributes=[], bins=bins)
    if data.label_column == "cls" and (names := listing.classes or root.config.task.classes):
        table = listing.table
        is_name = table["label"].isin(set(names) - {"-1"})
        indices = table["label"].mask(is_blank(table["label"]) & ~is_name, "-1")
        if indices.str.fullmatch(r"[0-9]{1,9}|-1").all():
            return replace(listing, table=table.assign(label=indices.astype("int64")))
    return listing


def _with_shard_columns(data: DataConfig, fields: pd.DataFrame, pack: Pack | None) -> DataConfig:
    """`cls` stands in for a label. `pack` renames columns, and the same config must still work."""
    changes: dict[str, object] = {}
    if pack:
        for role, name in data.columns.items():
            further = find_column(fields.columns, unreserved(name)) or name
            changes[f"{role}_column"] = role if name in (role, pack.columns.get(role)) else further
        if data.attribute_parts:
            roles = {name: role for role, name in pack.columns.items()}
            changes["attribute_column"] = [
                find_column(fields.columns, unreserved(name)) or roles.get(name, name)
                for name in data.attribute_column
            ]
    elif data.label_column == "label" and "cls" in fields and not find_column(fields, "label"):
        changes["label_column"] = "cls"
    return data.model_copy(update=changes)


def _split_of(shard: Path) -> str:
    """The split that a shard's folder is named for, or else the one word in its own name."""
    if sidecars.is_split_folder(shard.parent):
        return shard.parent.name
    return split_in_name(shard.name)


def _join(
    keys: pd.Series, path: Path, data: DataConfig
) -> tuple[pd.DataFrame, pd.Series, list[str]]:
    """For each sample, its row of the table and that row's number; blank and 0 without one.

    Then the keys of the rows that match no sample.
    """
    names = file_columns(data)
    if data.file_column == "file":
        names = ("file", "key", *names[1:])
    table = read_table(path, *names)
    column = key_column(table, names, path)
    rows = with_keys(table[[]], table[column], path)
    rows["sample"] = _positions(keys, rows["key"])
    matched = rows[rows["sample"] >= 0]
    refuse_repeats(matched, "sample", path)
    if matched.empty:
        raise UserError(
            f"{path}: no {column!r} matches a sample. The table has {some(rows['key'], 2)}, and "
            f"the samples are {some(keys, 2)}. Set data.file_column, and keep leading zeros."
        )
    if len(matched) < len(keys):
        log.info(f"{path} has no row for {len(keys) - len(matched):,} of {len(keys):,} samples.")
    joined = table.drop(columns=column).loc[matched.index].set_axis(matched["sample"])
    numbers = matched.set_index("sample")["_row"]
    return (
        joined.reindex(keys.index, fill_value=""),
        numbers.reindex(keys.index, fill_value=0),
        rows["key"][rows["sample"] < 0].tolist(),
    )


def _positions(keys: pd.Series, wanted: pd.Series) -> np.ndarray:
    """Where each wanted key is, or -1. "a.jpg" also finds the sample "a"."""
    index = pd.Index(keys)
    exact = index.get_indexer(wanted)
    stems = [key.rpartition(".")[0] if is_image(key) else key for key in wanted.tolist()]
    return np.where(exact >= 0, exact, index.get_indexer(stems))
