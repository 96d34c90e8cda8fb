"""A DataFrame in place of a table's file. It is stored in the cache, and then read as any table.

So a config holds only paths, and the one that a run saves can repeat it.
"""

import os
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.api.types import is_scalar

from lightning_clip.config.load import Options, load_config
from lightning_clip.config.run import Config, DataConfig
from lightning_clip.data.listing import file_columns
from lightning_clip.data.tables import FRAME, as_text, find_column, first_column, key_column
from lightning_clip.utils.console import log
from lightning_clip.utils.digests import digest, note_beside, write_note
from lightning_clip.utils.errors import UserError
from lightning_clip.utils.files import check_writable, replacing
from lightning_clip.utils.versions import part_folder

SOURCE = "DataFrame"


def load_with_frames(source: str | Path | None, options: Options) -> Config:
    """As `load_config`, where data.root or data.metadata may be a DataFrame."""
    data = options.get("data")
    data = data if isinstance(data, dict) else {}
    given = [name for name in ("root", "metadata") if isinstance(data.get(name), pd.DataFrame)]
    for name in ("root", "metadata", "embeddings"):
        if name not in given and hasattr(data.get(name), "shape"):
            fix = (
                "a file from numpy.save" if name == "embeddings" else "a pandas DataFrame or a path"
            )
            raise UserError(f"data.{name}: got {type(data[name]).__name__}; expected {fix}.")
    if not given:
        return load_config(source, options)
    if given[0] == "root" and data.get("metadata") is not None:
        raise UserError("data.root is a table, and so is data.metadata. Give only one of them.")
    config = load_config(source, options | {"data": data | {given[0]: None}})
    cells = _cells(data[given[0]], config.data)
    changes = {"metadata": str(_stored(cells, config.cache_dir))}
    if not (config.data.root or config.data.dataset):
        changes["root"] = _folder_of(cells, config.data)
    return config.model_copy(update={"data": config.data.model_copy(update=changes)})


def stored_frame(frame: pd.DataFrame, config: Config) -> Path:
    """Only its files, for those who ask for no labels."""
    data = config.data
    cells = _cells(frame.drop(columns=[*data.columns.values()], errors="ignore"), data)
    return _stored(cells[[key_column(cells, file_columns(data), SOURCE)]], config.cache_dir)


def _cells(frame: pd.DataFrame, data: DataConfig) -> pd.DataFrame:
    """As text, numbered from 0. Columns of arrays, images and the like are left out."""
    index, names = frame.index, file_columns(data)
    columns = [" ".join(map(str, n)) if isinstance(n, tuple) else str(n) for n in frame.columns]
    table = frame.set_axis([name.strip() for name in columns], axis=1).reset_index(drop=True)
    for level, name in enumerate(index.names):
        if name is not None and str(name) not in table:
            table[str(name)] = index.get_level_values(level)
    is_plain = [_is_plain(cells) for _, cells in table.items()]
    plain = table.loc[:, is_plain]
    unread = table.columns.difference(plain.columns)
    if column := first_column(unread, [*data.columns.values(), *data.attribute_parts.values()]):
        raise UserError(
            f"{SOURCE}: the column {column!r} holds {type(table[column].dropna().iloc[0]).__name__}"
            " objects. Write one name or number in each cell."
        )
    if not first_column(plain.columns, names):
        if data.embeddings:
            keys = index if index.is_unique and index.nlevels == 1 else plain.index
            plain = plain if find_column(plain.columns, "key") else plain.assign(key=keys)
        elif pictures := first_column(table.columns, names):
            raise UserError(
                f"{SOURCE}: the column {pictures!r} holds no paths. Save the images as files, or "
                "give them to a Predictor."
            )
        elif index.names == [None] and len(index) and isinstance(index[0], str | os.PathLike):
            plain = plain.assign(**{names[0]: index})
    is_shuffled = index.inferred_type == "integer" and not index.is_monotonic_increasing
    if data.embeddings and not data.row_column and is_shuffled and index.is_unique:
        log.warning(
            f"{SOURCE}: the index is not in order, and its rows are paired with those of "
            f"{data.embeddings} by position. If it was shuffled since, call sort_index first."
        )
    try:
        return as_text(plain, SOURCE)
    except UnicodeError as error:
        raise UserError(f"{SOURCE} has {error.args[1]!a:.80}, which is not UTF-8.") from error


def _is_plain(cells: pd.Series) -> bool:
    """By its first value. A list of names is kept, so that as a label it can be refused."""
    if (row := cells.first_valid_index()) is None:
        return True
    value: Any = cells[row]
    if isinstance(value, list | tuple):
        return all(isinstance(item, str | int) for item in value)
    return isinstance(value, os.PathLike) or (is_scalar(value) and not isinstance(value, bytes))


def _stored(cells: pd.DataFrame, cache_dir: Path) -> Path:
    content = cells.to_parquet()
    path = part_folder(cache_dir, "tables") / digest(content) / FRAME
    check_writable(path.parent, "cache_dir")
    write_note(note_beside(path), "ours")  # by which `cache --clear` knows it
    with replacing(path) as temporary:
        temporary.write_bytes(content)
    return path


def _folder_of(cells: pd.DataFrame, data: DataConfig) -> str:
    """Relative paths start where Python's do. Absolute ones need a folder only as their name."""
    column = first_column(cells.columns, file_columns(data))
    if column and len(cells) and cells[column].str.startswith("/").all():
        shared = Path(os.path.commonpath([cells[column].min(), cells[column].max()]))
        return str(next(path for path in (shared, *shared.parents) if os.path.isdir(path)))  # noqa: PTH112
    return str(Path.cwd())
