"""Hugging Face datasets: Parquet and Arrow files that hold a column of images."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from lightning_clip.config.run import DataConfig
from lightning_clip.data.columnar import ColumnarFile
from lightning_clip.data.layouts import (
    NUMBERED,
    SPLIT_WORDS,
    check_one_dataset,
    is_columnar,
    place_of,
)
from lightning_clip.data.listing import (
    FILES_PROBED,
    Listing,
    distinct_names,
    is_file,
    paths_under,
    unreserved,
)
from lightning_clip.data.locations import SPLIT_NAMES, Files, is_url, shards_in
from lightning_clip.data.shards.in_place import OnRead, addressed_in_place
from lightning_clip.data.shards.index import ADDRESS_COLUMNS
from lightning_clip.data.shards.packing import tell_copied
from lightning_clip.data.sources.root import Contents, Root, warn_unread
from lightning_clip.data.sources.shards import labelled
from lightning_clip.data.sources.table_of_files import unlisted
from lightning_clip.data.tables import find_column, need_column
from lightning_clip.utils.console import log, progress
from lightning_clip.utils.digests import digest
from lightning_clip.utils.errors import UserError, some

NO_BYTES = digest(b"")

Declared = dict[str, dict[str, str]]
"""For each ClassLabel column, its distinct names in order, each with the dataset's own."""


class Parts:
    """The files of one dataset, each with its column of images."""

    def __init__(self, files: Files, data: DataConfig) -> None:
        self.files, self.data = files, data
        opened = {
            name: ColumnarFile(files.folder / name) for name in files.names() if is_columnar(name)
        }
        columns = {name: _image_column(file, data) for name, file in opened.items()}
        self.parts = {name: (opened[name], column) for name, column in columns.items() if column}

    def read(self) -> tuple[pd.DataFrame, pd.DataFrame, Declared]:
        """Each image's `key`, `part` and the `path` in its cell; then its other columns, as text.

        A ClassLabel is given by its name. Last come the names of each such column.
        """
        samples, fields, declared = [], [], Declared()
        for name, (file, column) in self.parts.items():
            paths, cells = file.cells(column)
            rows = f"{name}/" + pd.Series(range(len(cells))).astype("str")
            samples.append(pd.DataFrame({"key": rows, "part": name, "path": paths.array}))
            for label, names in file.class_names.items():
                distinct, _ = distinct_names(names)
                cells[label] = _named(cells[label], distinct, file.path)
                declared.setdefault(label, {}).update(zip(distinct, names, strict=True))
            fields.append(cells)
        table, cells = pd.concat(samples, ignore_index=True), pd.concat(fields, ignore_index=True)
        names = cells[own].fillna("") if (own := self._key_column(cells)) else table["path"]
        # datasets keeps a file's name without its folders, so two classes may each have a 1.jpg.
        is_telling = (names != "") & ~names.duplicated(keep=False)
        return table.assign(key=names.where(is_telling, table["key"])), cells.fillna(""), declared

    @property
    def is_image_column_chosen(self) -> bool:
        return bool(
            find_column([column for _, column in self.parts.values()], self.data.file_column)
        )

    def _key_column(self, cells: pd.DataFrame) -> str | None:
        """data.file_column may name the images' column, one of their names, or data.metadata's."""
        name = self.data.file_column
        if name == "file" or self.is_image_column_chosen or self.data.metadata:
            return find_column(cells.columns, name)
        return need_column(cells, name, self.files.name, "Set data.file_column.")

    def locations(self, samples: pd.DataFrame, cache_dir: Path) -> pd.DataFrame:
        """For whole parts of the samples: `_path` if all cells name files, or else addresses."""
        sizes = []

        def count(_: str, data: bytes, __: str) -> None:
            sizes.append(len(data))
            bar.update()

        with progress("Packing", len(samples), delay=1) as bar:
            found = pd.concat(self._locations(samples, cache_dir, count))
        tell_copied(list(filter(None, sizes)), cache_dir)
        if found["_path"].notna().all():
            return found[["_path"]]
        return addressed_in_place(found, cache_dir)[ADDRESS_COLUMNS]

    def _locations(
        self, samples: pd.DataFrame, cache_dir: Path, on_read: OnRead
    ) -> Iterator[pd.DataFrame]:
        for name, rows in samples.groupby("part", sort=False):
            file, column = self.parts[name]
            found = file.addresses(column, len(rows), cache_dir, on_read).set_axis(rows.index)
            paths = rows["path"][(found["_digest"] == NO_BYTES) & (rows["path"] != "")]
            if len(paths) and (is_url(self.files.name) or is_url(paths.iloc[0])):
                raise UserError(
                    f"{file.path} holds no images, only links such as {some(paths[:1])}. Save "
                    "the dataset with its images, as save_to_disk does."
                )
            yield found.assign(_path=_resolved(paths, [file.path.parent, self.files.folder]))


def read_evident(root: Root) -> Listing | None:
    """A folder that holds nothing else to read, or whose files `datasets` has numbered."""
    is_around_table = root.data.root is None or (root.given_table and not root.data.metadata)
    if is_around_table or root.folder == root.folder.parent:  # it may be a whole disk
        return None
    return read_in_folder(root) if is_evident(root.contents) else None


def is_evident(contents: Contents) -> bool:
    names = list(filter(is_columnar, contents.tables))
    return any(map(NUMBERED.search, names)) or not (contents.images or shards_in(contents.folder))


def images_in(files: Files, data: DataConfig, cache_dir: Path) -> pd.DataFrame | None:
    """`key` and the location columns of every row, whatever its config, split or label."""
    if not (dataset := Parts(files, data)).parts:
        return None
    samples, *_ = dataset.read()
    return samples[["key"]].assign(**dataset.locations(samples, cache_dir))


def files_in(contents: Contents) -> Files:
    paths = [contents.folder / name for name in contents.tables]
    return Files(str(contents.folder), contents.folder, paths, is_chosen=False)


def read_in_folder(root: Root) -> Listing | None:
    listing = read_named(files_in(root.contents), root)
    if listing is None:
        return None
    for state in root.folder.glob("*/state.json"):  # where save_to_disk lists a split's files
        for name in re.findall(r"data-\d+-of-\d+\.arrow", state.read_text("latin-1")):
            if not state.with_name(name).exists():
                raise UserError(f"{state.parent} lacks {name}. Copy it there.")
    used = listing.table.rename(columns={"_shard": "_path"})
    return replace(listing, left_out=listing.left_out | unlisted(used, root.contents))


def read_named(files: Files, root: Root) -> Listing | None:
    dataset, data = Parts(files, root.data), root.data
    if not dataset.parts:
        return None
    if not files.is_chosen:
        check_one_dataset(list(dataset.parts), files.name)
        unread = [name for name in files.names() if name not in dataset.parts]
        unread = [name for name in unread if is_columnar(name) or not name.endswith(".arrow")]
        warn_unread(files.folder, unread, [root.given_table])
    samples, fields, declared = dataset.read()
    splits = samples["part"].map({name: _split_of(name, files) for name in dataset.parts})
    is_other = (splits == "") & (splits != "").any() & (not files.is_chosen)
    others = {"in a split that is not train, val or test": samples["key"][is_other].tolist()}
    samples, fields, splits = (
        t[~is_other].reset_index(drop=True) for t in (samples, fields, splits)
    )
    if samples.empty:
        raise UserError(f"{files.name} has no rows. Check data.root.")
    if set(splits) <= {"", "train"}:  # where datasets puts all that has no split
        splits = pd.Series("", splits.index, dtype="str")
    elif data.split_column == "split" and (own := find_column(fields.columns, "split")):
        is_code = not fields[own].str.lower().isin(["", *SPLIT_NAMES]).all()  # such as 0, 1, 2
        fields = fields.rename(columns={own: unreserved("split")} if is_code else {})

    if dataset.is_image_column_chosen:
        data = data.model_copy(update={"file_column": "file"})  # that of data.metadata
    listing, data = labelled(
        Listing(samples[["key"]].assign(split=splits), files.name),
        fields,
        root.given_table,
        data,
        partial(_with_label_column, data, list(declared), files.name),
    )
    listing = _with_declared_names(listing, declared, data)
    table = listing.table.assign(**dataset.locations(samples, root.config.cache_dir))
    return replace(listing, table=table, left_out=listing.left_out | others)


def _image_column(file: ColumnarFile, data: DataConfig) -> str | None:
    columns = file.image_columns(data.file_column)
    if len(columns) < 2:
        return next(iter(columns), None)
    if chosen := find_column(columns, data.file_column):
        return chosen
    raise UserError(
        f"{file.path} has images in the columns {some(columns)}. Set data.file_column to one."
    )


def _named(indices: pd.Series, names: list[str], path: Path) -> pd.Series:
    """-1 is how `datasets` says that a label is not known."""
    named = indices.map({"": "", "-1": ""} | {str(at): name for at, name in enumerate(names)})
    if named.isna().any():
        row = named.isna().argmax()
        raise UserError(
            f"{path}: row {row} has the {indices.name} {indices.iloc[row]}, and the dataset has "
            f"only {len(names)} names for it. Correct its features, and save it again."
        )
    return named.astype("str")


def _split_of(name: str, files: Files) -> str:
    """data.root may itself be the folder of one split."""
    return place_of(name).split or SPLIT_WORDS.get(files.folder.name.lower(), "")


def _resolved(paths: pd.Series, starts: list[Path]) -> pd.Series:
    """`datasets` does not record where relative paths start."""
    probed = paths.head(FILES_PROBED)
    found = {
        start: sum(map(is_file, paths_under(start, probed)))
        for start in (*starts, starts[0].parent)
    }
    return paths_under(max(found, key=found.__getitem__), paths)


def _with_label_column(
    data: DataConfig, class_labels: list[str], source: str, fields: pd.DataFrame
) -> DataConfig:
    """Where no column is called label, the one ClassLabel that has no other job stands in."""
    if data.label_column != "label" or find_column(fields.columns, "label"):
        return data
    taken = [*data.columns.values(), *data.attribute_parts.values(), *data.prediction_columns]
    free = [name for name in class_labels if not find_column([*taken, data.unit or ""], name)]
    if len(free) > 1:
        raise UserError(
            f"{source} has labels in the columns {some(free)}. Set data.label_column to one."
        )
    if not free:
        return data
    log.info(f"{source}: the labels are read from the column {free[0]!r}.")
    return data.model_copy(update={"label_column": free[0]})


def _with_declared_names(listing: Listing, declared: Declared, data: DataConfig) -> Listing:
    """A ClassLabel's names are the classes or attributes, unless data.metadata brings others."""
    for role in ("label", "attribute"):
        if column := role in listing.table and find_column(declared, data.columns.get(role, "")):
            names = list(declared[column])
            phrases = {name: own for name, own in declared[column].items() if name != own}
            indices = pd.Index(names).get_indexer(listing.table[role])
            if ((indices >= 0) | (listing.table[role] == "")).all():
                listing = replace(
                    listing,
                    table=listing.table.assign(**{role: indices}),
                    classes=names if role == "label" else listing.classes,
                    attributes=names if role == "attribute" else listing.attributes,
                    phrases=listing.phrases | phrases,
                )
    return listing
